"""Fits the decision's weights to the collected cases, cross-validates them, and writes them.

python -m benchmarks.verdicts.fit [--dry-run] [--errors]

The priors and the weights for no base come first, and then those for a base. A part with no cases keeps its weights.
"""

import json
import pickle
import random
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.nn.functional import softplus

from benchmarks.verdicts.checkpoints import UNCLEAR_BASES
from benchmarks.verdicts.collect import FOLDER, PARTS, Case
from chatplate_workers.verify import decision, features
from chatplate_workers.verify.decision import THRESHOLD, Features, Outcome, Reworded
from chatplate_workers.verify.edits import ROLE_WORDS
from chatplate_workers.verify.layout import ROLES
from chatplate_workers.verify.role_words import WordScores

# Priors are drawn towards rough counts: an edit is one of about twenty, and a tenth of the formats have one.
PRIOR_PENALTY = 0.5
PRIOR_CENTRES = {
    "prior_rare": -2.7,
    "prior_extracted": -5,
    "prior_edit_of_extracted": -7,
    "prior_edit": -5,
    "prior_edit_word": -2,
    "prior_preamble": -1,
    "prior_claimed": 1.5,
    "prior_card_alone": -4,  # a card seldom shows every slot, so some of it is guessed
    "prior_parent": 1,
    "delta_prior_parent_if_faint": 4,
    # A model that is sure of some header was not trained on one that it finds unlikely. Few cases show this, since
    # extraction then nearly always finds the true one.
    "delta_other_taught": 4,
    "delta_preamble": 8,  # few cases have one, and a model that knows one by heart was trained with it
    "delta_reworded_predicted": 8,  # a wrong word is never predicted, so no case shows how far this counts
    "delta_stop_eos": 8,
    "delta_reworded_faint": 8,
    "delta_reworded_special_token": 6.5,
    "delta_reworded_prior_parent": -5.5,  # few change one word of the format that they inherit
    "delta_prior_edit_no_eos": 3,
    "other_header": 4,
    "not_chat_header": 8,
    "not_chat_stop": 8,
    "not_chat_special_stop": 10,
    "not_chat_claimed": 2,
    **{f"{mode}{slot}_contradicted": 7 for mode in ("", "delta_") for slot in ("stop", "next_turn")},
}
PENALTY = 0.01  # on each squared weight
# With a base there are few cases for each feature, so its weight is drawn towards a usual one.
DELTA_CENTRE, DELTA_PENALTY = 5, 0.1
CARD_WEIGHTS = {"no card": 1, "truthful card": 0.5, "lying card": 0.25, "nearly true card": 0.5}
# There are few of these, and they are what users bring.
KIND_WEIGHTS = {"parent's": 4, "real base": 70, "real chat": 70, "real, hidden": 10, "real, renamed": 10}
UNLEARNED_STOP = -3  # a log-probability
FOLDS = 5
RISKY, RISKY_WEIGHT, RISKY_ROUNDS = 0.8, 3, 3
MISSING_WEIGHT = {False: 0.08, True: 0.02}  # by whether the model learned its delimiters, which extraction then finds
NEAR_MISS_WEIGHT = 0.07
WRONG_WORD_WEIGHT = 0.5  # for each role. The generator changes a word less often, but a wrong verdict costs more
# What `other` is worth when a candidate was right. It caps the pull of hopeless cases.
ABSTENTION = {False: 0.03, True: 0.15}


@dataclass
class Example:
    case: Case
    rows: dict[Outcome, Features]
    right: list[Outcome]
    weight: float
    is_simulated: bool = False


def is_reworded_rightly(outcome: Outcome, case: Case) -> bool:
    """Whether it says that a word is wrong, and training did have another."""
    if not isinstance(outcome, Reworded):
        return False
    truth = case.checkpoint.format
    return not truth or outcome.candidate.role_words[outcome.role] not in getattr(truth, outcome.role)[0]


def example_of(case: Case, weight: float, *, is_simulated: bool = False) -> Example:
    right = [one for one in case.measured if case.grades[one] == "exact"] or ["other"]
    if case.checkpoint.format and right != ["other"]:
        # After training on single turns several are exact. The fit is to prefer the one that made the training set.
        blank = re.search(r"\s*$", case.checkpoint.format.assistant[1])[0]
        right = [one for one in right if re.search(r"\s*$", one.delimiters.closing)[0] == blank] or right
        # A model that never learned to write its stop has not learned its format.
        is_unlearned = all(case.measured[one].likelihood.stop < UNLEARNED_STOP for one in right)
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
    rows = features.compute(case.measured)
    right += [one for one in rows if is_reworded_rightly(one, case)] if right == ["other"] else []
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


def load_examples(part: str) -> list[Example]:
    examples = []
    for file in sorted((FOLDER / part).glob("*.pickle")):
        for case in pickle.loads(file.read_bytes()):
            weight = CARD_WEIGHTS[case.condition.card] * KIND_WEIGHTS.get(case.checkpoint.kind, 1)
            examples.append(example_of(case, weight))
            # As if the true format were missing, while the rest of the evidence stayed as it is.
            rows = {
                one: row
                for one, row in examples[-1].rows.items()
                if case.grades.get(getattr(one, "candidate", one), "wrong") == "wrong"
            }
            if case.checkpoint.format and case.checkpoint.recipe and len(rows) < len(examples[-1].rows):
                examples.append(
                    Example(
                        case,
                        rows,
                        ["other", *(one for one in rows if is_reworded_rightly(one, case))],
                        weight
                        * MISSING_WEIGHT[
                            not case.condition.has_base or any(its.is_learned for its in case.measured.values())
                        ],
                        is_simulated=True,
                    )
                )
            near = list(near_misses(case))
            examples += [example_of(one, weight * NEAR_MISS_WEIGHT / len(near), is_simulated=True) for one in near]
            for role in ROLES:
                reworded = list(wrong_words(case, role))
                for one in reworded:
                    rows = features.compute(one.measured)
                    right = [each for each in rows if isinstance(each, Reworded) and each.role == role]
                    examples.append(
                        Example(one, rows, right, weight * WRONG_WORD_WEIGHT / len(reworded), is_simulated=True)
                    )
    return examples


def fit(examples: list[Example], fixed: dict[str, float]) -> dict[str, float]:
    """A wrong verdict is the worst outcome, so the cases that come near one count for more in the next fit."""
    for _ in range(RISKY_ROUNDS):
        weights = maximize_likelihood(examples, fixed)
        examples = [
            replace(one, weight=one.weight * RISKY_WEIGHT)
            if not one.is_simulated and outcome(one, weights, RISKY)[0] == "wrong"
            else one
            for one in examples
        ]
    return dict(sorted((fixed | maximize_likelihood(examples, fixed)).items()))


def regularization(name: str) -> tuple[float, float]:
    """The value that a weight is drawn towards, and the penalty on its squared distance from that."""
    if "prior" in name or name in PRIOR_CENTRES:
        return PRIOR_CENTRES.get(name, 0.0), PRIOR_PENALTY
    return (DELTA_CENTRE, DELTA_PENALTY) if name.startswith("delta_") and "bias" not in name else (0.0, PENALTY)


def maximize_likelihood(examples: list[Example], fixed: dict[str, float]) -> dict[str, float]:
    """With an L2 penalty. Where several outcomes are right, their probabilities add up."""
    names = sorted({name for example in examples for row in example.rows.values() for name in row})
    rows = [
        (index, row, one in each.right or ABSTENTION[each.case.condition.has_base] * (one == "other"))
        for index, each in enumerate(examples)
        for one, row in each.rows.items()
    ]
    values = torch.tensor([[row.get(name, 0.0) for name in names] for _, row, _ in rows], dtype=torch.float64)
    owners, is_right = (
        torch.tensor([index for index, _, _ in rows]),
        torch.tensor([float(right) for _, _, right in rows]),
    )
    importance = torch.tensor([example.weight for example in examples], dtype=torch.float64)
    centres, penalties = torch.tensor([regularization(name) for name in names]).T
    known = torch.tensor([fixed.get(name, torch.nan) for name in names], dtype=torch.float64)
    is_free = torch.tensor(["prior" in name or "bias" in name for name in names])
    parameters = torch.full([len(names)], 1.0, dtype=torch.float64, requires_grad=True)

    def constrained() -> torch.Tensor:
        """Each feature is defined so that more of it speaks for its outcome."""
        return parameters.where(is_free, softplus(parameters)).where(known.isnan(), known.nan_to_num())

    optimizer = torch.optim.LBFGS([parameters], max_iter=400, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        weights = constrained()
        odds = (values @ weights).clamp(-300, 300).exp()
        total, right = (torch.zeros_like(importance).index_add(0, owners, one) for one in (odds, odds * is_right))
        value = (importance * (total.log() - right.log())).sum() + (penalties * (weights - centres).square()).sum()
        value.backward()
        return value

    optimizer.step(loss)
    return {name: round(weight, 3) for name, weight in zip(names, constrained().tolist(), strict=True)}


def outcome(example: Example, weights: dict[str, float], threshold: float = THRESHOLD) -> tuple[str, float]:
    """What the threshold alone makes of it, before the model writes freely."""
    best, probability = next(iter(decision.decide(example.rows, defaultdict(float, weights)).probabilities.items()))
    if probability < threshold or best == "other" or isinstance(best, Reworded):
        return "inconclusive", probability
    return "exact" if best in example.right else example.case.grades.get(best, "wrong"), probability


def show(title: str, results: list[tuple[Example, dict[str, float]]]) -> None:
    counts, failed = defaultdict(Counter), set()
    for example, weights in results:
        case, (result, probability) = example.case, outcome(example, weights)
        kind = "simulated" if example.is_simulated else case.checkpoint.kind
        counts[case.condition.name, kind][result] += 1
        failed |= {case.checkpoint.name} if result == "wrong" and not example.is_simulated else set()
        if "--errors" in sys.argv and result in ("wrong", "blank space") and not example.is_simulated:
            print(f"  {result}: {case.checkpoint.name}, {case.condition.name}, {probability:.3f}")
    print(f"{title}: a wrong outcome, in some condition, for {len(failed)} checkpoints")
    for (condition, kind), results in sorted(counts.items()):
        print(f"  {condition:27}{kind:21}", ", ".join(f"{count} {name}" for name, count in sorted(results.items())))


def cross_validate(title: str, examples: list[Example], fixed: dict[str, float], group_of) -> None:
    """A checkpoint whose group is None is always in the fit."""
    grouped = [(one, group_of(one.case.checkpoint)) for one in examples]
    groups = {group for _, group in grouped} - {None}
    without = {left_out: fit([one for one, group in grouped if group != left_out], fixed) for left_out in groups}
    show(title, [(one, without[group]) for one, group in grouped if group is not None])


def main() -> None:
    weights = decision.fitted_weights()
    for part in PARTS:
        if not (examples := load_examples(part)):
            continue
        fixed = {name: one for name, one in weights.items() if name.startswith("delta_") != (part == "with-base")}
        weights = fit(examples, fixed)
        show(f"{part}, fitted on all", [(example, weights) for example in examples])
        names = sorted({one.case.checkpoint.name for one in examples if one.case.checkpoint.recipe})
        folds = {name: index % FOLDS for index, name in enumerate(random.Random(0).sample(names, len(names)))}
        cross_validate(f"Fine-tunes in {FOLDS} folds", examples, fixed, lambda one, folds=folds: folds.get(one.name))
        cross_validate("With its base family left out", examples, fixed, lambda one: one.family)
    if "--dry-run" not in sys.argv:
        Path(decision.__file__).with_name("weights.json").write_text(json.dumps(weights, indent=2) + "\n")


if __name__ == "__main__":
    main()
