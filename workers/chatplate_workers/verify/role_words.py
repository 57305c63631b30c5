"""Does the weight delta show each role's word, and does it show another better?

A completion-only loss never has these words as a target, so without this a near miss would pass on its prior.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations

import torch

from chatplate.chat import catalogue
from chatplate_workers.runtime.model import TOP_TOKENS, LanguageModel, Query
from chatplate_workers.runtime.vocabulary import SPACES
from chatplate_workers.verify.alignment import backpropagate
from chatplate_workers.verify.conversations import PROBES
from chatplate_workers.verify.delta import LayerDelta, WeightDelta
from chatplate_workers.verify.edits import in_case_of, split_header
from chatplate_workers.verify.layout import ROLES, Delimiters, Role, lay_out
from chatplate_workers.verify.targets import Targets
from chatplate_workers.verify.word_slot import WordSlot

TRAINED_PIECES, COMPLETED_PIECES, COMPLETIONS = 48, 3, 12
LUCKY_WORD = 5  # the score that the best of many wrong words reaches


@dataclass(frozen=True)
class WordScores:
    scores: dict[str, float]  # in standard deviations above the usual role words
    best: str  # of the whole words. A piece may be part of any name
    longer: str = ""  # a noun that starts with the best, as `caller` does with `call`. Scores hardly tell those apart

    def better_than(self, word: str) -> list[str]:
        is_better = self.scores.get(self.best, 0) > max(2 * self.scores.get(word, 0), LUCKY_WORD)
        return [one for one in (self.best, self.longer) if one and is_better]


def score_words(
    delta: WeightDelta, delimiters: Delimiters, targets: Targets, system_prompt: str = ""
) -> dict[Role, WordScores]:
    """For each role that has a word, scores it, the known ones, and those that the trained tokens suggest.

    Training may have had a system turn, which shows as clearly as a role does. So its words are not tried.
    """
    vocabulary, descents = delta.model.vocabulary, dict[LayerDelta, torch.Tensor]()

    def keep(_: str, layer: LayerDelta, __: torch.Tensor) -> Callable[[torch.Tensor], None]:
        return lambda descent: descents.update({layer: descent @ layer.outputs})

    backpropagate(delta, [lay_out(vocabulary, delimiters, probe) for probe in PROBES], targets, keep)
    ids = vocabulary.tokenizer.get_vocab()
    spaced = sorted((piece for piece in ids if piece.startswith(SPACES)), key=ids.__getitem__)
    dictionary = dict.fromkeys(piece[1:].lower() for piece in spaced if re.fullmatch(".[A-Za-z]{4,}", piece))
    texts = list(filter(str.isalpha, dict.fromkeys(map(str.strip, delta.trained_texts(4 * TRAINED_PIECES)))))
    roles = [role for role in ROLES if split_header(delimiters.opening(role))[1]]
    slots = {role: WordSlot(delta, delimiters, role, 0, descents) for role in roles}
    taken, found = "".join([*delimiters.prompt, "system", system_prompt]).lower(), dict[Role, WordScores]()
    # A word scores in the other role's place too, so the role whose own word shows least chooses first.
    for role, slot in sorted(slots.items(), key=lambda one: one[1].scores.get(one[1].own, 0)):
        pieces = [text for text in texts if len(text) < 3 or text.lower() not in taken][:TRAINED_PIECES]
        known = [split_header(getattr(one, role)[0])[1] for one in catalogue.formats().values()]
        words = [word for word in (*known, *pieces[: TRAINED_PIECES // 3]) if word.lower() not in taken]
        search = partial(_search, delta.base, pieces, words, [one for one in dictionary if one not in taken])
        found[role] = first = search(slot)
        # After training on several turns, the user's word shows far better in a later one.
        if role == "user" and (own := first.scores.get(slot.own, 0)) < LUCKY_WORD:
            later = search(WordSlot(delta, delimiters, role, 1, descents))
            clearest = max(later.scores.get(slot.own, 0), later.scores.get(later.best, 0) * (own < LUCKY_WORD / 2))
            found[role] = later if clearest > max(LUCKY_WORD, first.scores.get(first.best, 0) / 2) else first
        taken += "".join(found[role].better_than(slot.own)).lower()
    return found


def _search(
    base: LanguageModel, pieces: Sequence[str], words: Sequence[str], dictionary: Sequence[str], slot: WordSlot
) -> WordScores:
    slot.score([*pieces, *(in_case_of(slot.own, word) for word in words)])
    clearest = sorted(pieces, key=lambda piece: -slot.scores.get(piece, 0))[:COMPLETED_PIECES]
    longer = [word for piece in clearest for word in _completions(piece.lower(), dictionary)]
    slot.score([*(in_case_of(slot.own, word) for word in longer), *map("".join, permutations(clearest, 2))])
    listed = {*dictionary, *map(str.lower, slot.controls), slot.own.lower()}
    ranked = sorted((word for word in slot.scores if word.lower() in listed), key=lambda word: -slot.scores[word])
    best = next(iter(whole_words(base, ranked[:COMPLETIONS])), slot.own)
    agent_noun = re.compile(re.escape(best.lower()) + "(r|.?(er|or|ant|ent|ist))")
    slot.score(nouns := [in_case_of(best, word) for word in filter(agent_noun.fullmatch, dictionary)])
    nouns = [word for word in nouns if slot.scores.get(word, 0) > max(0, slot.scores.get(best, 0) / 2)]
    return WordScores(slot.scores, best, max(nouns, key=slot.scores.__getitem__, default=""))


def _completions(piece: str, dictionary: Sequence[str]) -> list[str]:
    """The most frequent words that start with the piece, and then those that hold it."""
    words = [word for word in dictionary if piece in word]
    return sorted(words, key=lambda word: not word.startswith(piece))[:COMPLETIONS]


def whole_words(model: LanguageModel, words: Sequence[str]) -> list[str]:
    """Those that may end where they do. A vocabulary has beginnings of words too, such as `cler`."""
    vocabulary, goes_on = model.vocabulary, {}
    prompts = [vocabulary.encode(f"I spoke of the {word.lower()}") for word in words]
    for index, log_probs in model.distributions([Query(ids, [len(ids)]) for ids in prompts]):
        top = log_probs[0].exp().topk(TOP_TOKENS)
        tokens = top.indices.tolist()
        joined = [vocabulary.decode([one]).isalpha() and not vocabulary.starts_with_space(one) for one in tokens]
        goes_on[words[index]] = float(top.values[joined].sum())
    return [word for word in words if goes_on[word] < 3 / 4]
