"""The fit's examples: each collected case, and the same evidence as it would be had training gone otherwise."""

import pickle
import re
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace

from benchmarks.verdicts.checkpoints import UNCLEAR_BASES
from benchmarks.verdicts.collect import FOLDER, Case
from chatplate_workers.verify import features
from chatplate_workers.verify.decision import Features, NearMiss, Outcome
from chatplate_workers.verify.edits import ROLE_WORDS
from chatplate_workers.verify.layout import ROLES
from chatplate_workers.verify.likelihood import WRITES_STOP
from chatplate_workers.verify.role_words import WordScores

CARD_WEIGHTS = {"no card": 1, "truthful card": 0.5, "lying card": 0.25, "nearly true card": 0.5}
# There are few of these, and they are what users bring.
KIND_WEIGHTS = {"parent's": 4, "real base": 50, "real chat": 250, "real, hidden": 10, "real, renamed": 10}
MISSING_WEIGHT = {False: 0.08, True: 0.02}  # by whether the model learned its delimiters, which extraction then finds
NEAR_MISS_WEIGHT = 0.07
WRONG_WORD_WEIGHT = 0.5  # for each role. The generator changes a word less often, but a wrong verdict costs more


@dataclass
class Example:
    case: Case
    rows: dict[Outcome, Features]
    right: list[Outcome]
    weight: float
    is_simulated: bool = False


def is_right_near_miss(outcome: Outcome, case: Case) -> bool:
    """Whether it says that a slot is wrong, and training did have another text there, or left the stop unlearned."""
    if not isinstance(outcome, NearMiss):
        return False
    truth, candidate = case.checkpoint.format, outcome.candidate
    if not truth:
        return True
    if outcome.slot == "stop":
        is_other = candidate.format.assistant[1].rstrip() != truth.assistant[1].rstrip()
        return is_other or case.measured[candidate].likelihood.stop < WRITES_STOP
    return candidate.role_words[outcome.slot] not in getattr(truth, outcome.slot)[0]


def example_of(case: Case, weight: float, *, is_simulated: bool = False) -> Example:
    right = [one for one in case.measured if case.grades[one] == "exact"] or ["other"]
    if case.checkpoint.format and right != ["other"]:
        # After training on single turns several are exact. The fit is to prefer the one that made the training set.
        blank = re.search(r"\s*$", case.checkpoint.format.assistant[1])[0]
        right = [one for one in right if re.search(r"\s*$", one.delimiters.closing)[0] == blank] or right
        # A model that never learned to write its stop has not learned its format.
        is_unlearned = all(case.measured[one].likelihood.stop < WRITES_STOP for one in right)
        right += ["other"] * (is_unlearned and right[0].stop.is_artificial)
    if case.checkpoint.format is None:
        right = ["unchanged" if case.condition.has_base else "not_chat"]
        # Training on prose, or on very little, removes the signs of a base model. Abstaining is then as right.
        right += ["other"] * (
            not case.condition.has_base
            and (case.checkpoint.kind == "prose" or case.checkpoint.repo_id in UNCLEAR_BASES)
        )
    elif case.condition.has_base and case.checkpoint.kind in ("real chat", "parent's"):
        right = [*right, "unchanged"]  # which leaves the format to the evidence without a base
    elif case.checkpoint.kind == "parent's":
        right = [*right, "other"]  # with no base it looks like a short fine-tune in any other format
    rows = features.compute(case.measured)
    right += [one for one in rows if is_right_near_miss(one, case)] if "other" in right else []
    return Example(case, rows, right, weight, is_simulated)


def near_misses(case: Case) -> Iterator[Case]:
    """The case as it would be if the catalogue had a neighbour of the true format, and lacked the true one.

    A true format with another word is then not among the candidates. One with another edit is found by that edit.
    """
    exact = [one for one in case.measured if case.grades[one] == "exact"]
    truth = next((one for one in exact if one.comes_from("catalogue")), None)
    for neighbour in case.measured if truth and case.condition.claim is None else ():
        if len(neighbour.edits) == 1 and neighbour.rank is not None and neighbour not in exact:
            listed, edited = copy(neighbour), copy(truth)
            listed.origin, listed.rank, listed.edits = "catalogue", truth.rarity, ()
            edited.origin, edited.rank, edited.edits, edited.equivalents = "edited", truth.rarity, neighbour.edits, []
            swapped = {neighbour: listed, truth: edited}
            kept = [one for one in case.measured if not neighbour.reworded_roles or not same_words(one, truth)]
            if neighbour in kept:
                measured = {swapped.get(one, one): case.measured[one] for one in kept}
                yield replace(case, measured=measured, grades={swapped.get(one, one): case.grades[one] for one in kept})


def wrong_words(case: Case, role: str) -> Iterator[Case]:
    """The case as it would be if training had another word for this role, so that this one scored as wrong ones do."""
    truth = next((one for one in case.measured if case.grades[one] == "exact" and one.is_listed), None)
    its = None if case.condition.claim else case.measured.get(truth)
    if not its or its.is_learned or role not in its.word_scores or case.checkpoint.kind in ("real chat", "parent's"):
        return
    own, scores = truth.role_words.get(role), its.word_scores[role].scores
    usual = {word: score for word, score in scores.items() if word.title() in ROLE_WORDS and word != own}
    if own not in scores or truth.has_token_for(role):
        return
    kept = [one for one in case.measured if one.role_words.get(role) == own]
    for score in sorted(usual.values())[::-1][1::4]:
        table = its.word_scores | {role: WordScores(usual | {own: score}, own)}
        measured = {one: replace(case.measured[one], word_scores=table) for one in kept}
        yield replace(case, measured=measured, grades=dict.fromkeys(kept, "wrong"))


def same_words(first, second) -> bool:
    texts = [(one.delimiters.user + one.delimiters.header).lower() for one in (first, second)]
    return len({"".join(filter(str.isalpha, text)) for text in texts}) == 1


def without_truth(example: Example) -> Iterator[Example]:
    """As if the search had missed the true format, and its variants in blank space."""
    case = example.case
    rows = {
        one: row
        for one, row in example.rows.items()
        if case.grades.get(getattr(one, "candidate", one), "wrong") == "wrong"
    }
    if case.checkpoint.format and case.checkpoint.recipe and len(rows) < len(example.rows):
        is_learned = not case.condition.has_base or any(its.is_learned for its in case.measured.values())
        if is_learned:  # a wrong delimiter then has to show by itself, and not only beside the true one
            rows = features.compute({one: its for one, its in case.measured.items() if one in rows})
        right = ["other", *(one for one in rows if is_right_near_miss(one, case))]
        yield Example(case, rows, right, example.weight * MISSING_WEIGHT[is_learned], is_simulated=True)


def examples_of(case: Case) -> Iterator[Example]:
    weight = CARD_WEIGHTS[case.condition.card] * KIND_WEIGHTS.get(case.checkpoint.kind, 1)
    yield (example := example_of(case, weight))
    yield from without_truth(example)
    near = list(near_misses(case))
    yield from (example_of(one, weight * NEAR_MISS_WEIGHT / len(near), is_simulated=True) for one in near)
    for role in ROLES:
        reworded = list(wrong_words(case, role))
        for one in reworded:
            rows = features.compute(one.measured)
            right = [each for each in rows if isinstance(each, NearMiss) and each.slot == role]
            yield Example(one, rows, right, weight * WRONG_WORD_WEIGHT / len(reworded), is_simulated=True)


def load_examples(*, has_base: bool) -> list[Example]:
    cases = (case for file in sorted(FOLDER.glob("*.pickle")) for case in pickle.loads(file.read_bytes()))
    return [example for case in cases if case.condition.has_base == has_base for example in examples_of(case)]
