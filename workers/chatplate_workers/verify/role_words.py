"""Does the weight delta show a role's word? It is scored against other words in its place, which may do better.

A completion-only loss never has these words as a target, so without this a near miss would pass on its prior.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from statistics import median

import torch
from torch.nn.functional import normalize

from chatplate.chat import catalogue
from chatplate_workers.runtime.batching import Batch, padded
from chatplate_workers.runtime.model import LanguageModel, Query
from chatplate_workers.runtime.vocabulary import SPACES
from chatplate_workers.verify.alignment import backpropagate
from chatplate_workers.verify.conversations import PROBES, SCREEN
from chatplate_workers.verify.delta import LayerDelta, WeightDelta
from chatplate_workers.verify.edits import ROLE_WORDS, in_case_of, reword, split_header
from chatplate_workers.verify.layout import ROLES, Delimiters, Role, lay_out
from chatplate_workers.verify.targets import Targets
from chatplate_workers.verify.variance import RIDGE, screen_variances

NO_ROLES = ("Garden", "Seven", "Window", "Paper", "Winter", "Bridge", "Silver")
TRAINED_PIECES, COMPLETED_PIECES, COMPLETIONS = 48, 3, 12
LUCKY_WORD = 5  # the score that the best of many wrong words reaches
_AGENT_SUFFIX = "(r|.?(er|or|ant|ent|ist))"
FRAME_TOKENS = 64  # a preamble can run to thousands


@dataclass(frozen=True)
class WordScores:
    scores: dict[str, float]  # in standard deviations above the usual role words
    best: str  # of the whole words. A piece may be part of any name
    longer: str = ""  # one that starts with the best, as `caller` does with `call`. Scores hardly tell those apart

    def better_than(self, word: str) -> list[str]:
        is_better = self.scores.get(self.best, 0) > max(2 * self.scores.get(word, 0), LUCKY_WORD)
        return [one for one in (self.best, self.longer) if one and is_better]


def chance_level(delta: WeightDelta, delimiters: Delimiters) -> float:
    """The variance that a wrong word's token explains, in a format like this one."""
    controls = [
        _with_word(_with_word(delimiters, "user", user), "assistant", assistant)
        for user, assistant in zip(NO_ROLES, [*NO_ROLES[1:], NO_ROLES[0]], strict=True)
    ]
    words = [word for one in screen_variances(delta, controls) for word in (one.user_word, one.assistant_word)]
    return median([word for word in words if word > 0] or [1])


def score_words(delta: WeightDelta, delimiters: Delimiters, targets: Targets) -> dict[Role, WordScores]:
    """For each role that has a word, scores it, the usual ones, and those that the trained tokens suggest."""
    vocabulary, descents = delta.model.vocabulary, dict[LayerDelta, torch.Tensor]()

    def keep(_: str, layer: LayerDelta, __: torch.Tensor) -> Callable[[torch.Tensor], None]:
        return lambda descent: descents.update({layer: descent @ layer.outputs})

    backpropagate(delta, [lay_out(vocabulary, delimiters, probe) for probe in PROBES], targets, keep)
    ids = vocabulary.tokenizer.get_vocab()
    spaced = sorted((piece for piece in ids if piece.startswith(SPACES)), key=ids.__getitem__)
    dictionary = dict.fromkeys(piece[1:].lower() for piece in spaced if re.fullmatch(".[A-Za-z]{4,}", piece))
    texts = list(filter(str.isalpha, dict.fromkeys(map(str.strip, delta.trained_texts(4 * TRAINED_PIECES)))))
    taken, found = "".join(delimiters.prompt).lower(), dict[Role, WordScores]()
    slots = {
        role: _Slot(delta, delimiters, role, descents) for role in ROLES if split_header(delimiters.opening(role))[1]
    }
    # A word scores in the other role's place too, so the role whose own word shows least chooses first.
    for role, slot in sorted(slots.items(), key=lambda one: one[1].scores.get(one[1].own, 0)):
        pieces = [text for text in texts if len(text) < 3 or text.lower() not in taken][:TRAINED_PIECES]
        known = [split_header(getattr(one, role)[0])[1] for one in catalogue.formats().values()]
        recased = [word for word in (*known, *pieces[: TRAINED_PIECES // 3]) if word.lower() not in taken]
        slot.score([*pieces, *(in_case_of(slot.own, word) for word in recased)])
        best = sorted(pieces, key=lambda piece: -slot.scores.get(piece, 0))[:COMPLETED_PIECES]
        longer = [word for piece in best for word in _completions(piece.lower(), dictionary) if word not in taken]
        slot.score([*(in_case_of(slot.own, word) for word in longer), *map("".join, permutations(best, 2))])
        whole = [word for word in slot.scores if word.lower() in dictionary or word in slot.controls]
        whole = sorted(whole, key=lambda word: -slot.scores[word])[:COMPLETIONS]
        word = next(iter(_unbroken(delta.base, whole)), slot.own)
        stem = word.lower()
        nouns = [
            in_case_of(word, one)
            for one in dictionary
            if one.startswith(stem) and re.fullmatch(_AGENT_SUFFIX, one.removeprefix(stem))
        ]
        slot.score(nouns)
        nouns = [one for one in nouns if slot.scores.get(one, 0) > slot.scores.get(word, 0) / 2]
        found[role] = WordScores(slot.scores, word, max(nouns, key=slot.scores.__getitem__, default=""))
        taken += "".join(found[role].better_than(slot.own)).lower()
    return found


def _unbroken(model: LanguageModel, words: Sequence[str]) -> list[str]:
    """Those that the model takes for whole words. A vocabulary has beginnings of words too, such as `cler`."""
    vocabulary = model.vocabulary
    prompts = [vocabulary.encode(f"I spoke of the {word.lower()}") for word in words]
    rows = dict(model.distributions([Query(ids, [len(ids)]) for ids in prompts]))
    tokens = [int(rows[index].argmax()) for index in range(len(words))]
    return [
        word
        for word, token in zip(words, tokens, strict=True)
        if vocabulary.starts_with_space(token) or not vocabulary.decode([token]).isalpha()
    ]


def _completions(piece: str, dictionary: Iterable[str]) -> list[str]:
    return sorted((word for word in dictionary if piece in word), key=lambda word: not word.startswith(piece))[
        :COMPLETIONS
    ]


class _Slot:
    """The place of one role's word. A token there has two statistics: explained variance, and gradient alignment."""

    def __init__(
        self, delta: WeightDelta, delimiters: Delimiters, role: Role, descents: dict[LayerDelta, torch.Tensor]
    ) -> None:
        self._delta, self._delimiters, self._role, self.own = (
            delta,
            delimiters,
            role,
            split_header(delimiters.opening(role))[1],
        )
        self.controls = [
            in_case_of(self.own, one) for one in ROLE_WORDS if one.lower() not in "".join(delimiters.prompt).lower()
        ]
        self.scores: dict[str, float] = {}
        self._statistics: dict[str, torch.Tensor] = {}  # by word, for each of its tokens
        own = [self._tokens(self.own, probe[0])[1] for probe in PROBES]
        # Only a gradient that reaches the word leaves a trace of it, so each layer counts by its share of the gradient.
        self._weights: dict[LayerDelta, tuple[torch.Tensor, torch.Tensor]] = {}
        for layer, descent in descents.items():
            at_word = torch.stack([row[positions].mean(0) for row, positions in zip(descent, own, strict=True)])
            strengths = layer.inputs.square().sum(0)
            energy = at_word.square().mean(0) @ strengths
            total = descent[:, 1:].square().sum(1).mean(0) @ strengths + energy + 1e-30
            self._weights[layer] = (energy / total).sqrt(), at_word.mean(0) / total.sqrt()
        # What the other delimiters explain is taken out, or a word that resembles one of them would score.
        frame = lay_out(delta.model.vocabulary, _with_word(delimiters, role, NO_ROLES[0]), SCREEN)
        own_ids = delta.model.vocabulary.encode(self.own)  # as in [INST] and [/INST]
        skipped = self._tokens(in_case_of(self.own, NO_ROLES[0]), SCREEN[0])[1]
        positions = [at for at, part in enumerate(frame.parts) if part != "question" and at not in skipped]
        positions = [at for at in positions if frame.ids[at] not in own_ids][-FRAME_TOKENS:]
        self._residuals: dict[LayerDelta, torch.Tensor] = {}
        delta.read_inputs(padded([frame.ids]), delta.first_inputs, partial(self._take_out, positions))
        self.score([self.own, *self.controls])

    def _take_out(self, positions: list[int], name: str, inputs: torch.Tensor) -> None:
        shared = self._delta.inputs[name]
        states = normalize(shared.whitening(inputs.flatten(0, -2)[positions]), dim=-1)
        inverse = torch.linalg.inv(states @ states.T + RIDGE * torch.eye(len(states), device=states.device))
        for layer in self._weights.keys() & shared.layers.values():
            self._residuals[layer] = layer.inputs - states.T @ (inverse @ (states @ layer.inputs))

    def _tokens(self, word: str, question: str) -> tuple[list[int], list[int]]:
        """The ids of a chat as far as this word, and the word's positions."""
        parts = self._delimiters
        before = parts.bos + parts.preamble + (parts.first_user + question) * (self._role == "assistant")
        before += split_header(parts.opening(self._role))[0]
        ids, offsets = self._delta.model.vocabulary.encode_with_offsets(before + word)
        return ids, [at for at, (_, end) in enumerate(offsets) if end > len(before)]

    def score(self, words: Sequence[str]) -> None:
        delta, tokens = self._delta, {word: self._tokens(word, SCREEN[0]) for word in words}
        new = [word for word, (ids, _) in tokens.items() if word not in self.scores and delta.model.can_read(ids)]

        def run(indexes: list[int], batch: Batch) -> Sequence[torch.Tensor]:
            groups = [
                [places[at] for at in tokens[new[one]][1]] for one, places in zip(indexes, batch.places, strict=True)
            ]
            rows = [place for group in groups for place in group]
            totals = torch.zeros(2, len(rows), 2)  # over all of these layers, and over those that were not scanned

            def read(name: str, inputs: torch.Tensor) -> None:
                states = normalize(delta.inputs[name].whitening(inputs.flatten(0, -2)[rows]), dim=-1)
                for layer in filter(self._residuals.__contains__, delta.inputs[name].layers.values()):
                    along, (share, descent) = states @ self._residuals[layer], self._weights[layer]
                    statistics = torch.stack([share * along.square().sum(-1), along @ descent], dim=1).cpu()
                    totals[: 1 if name in delta.scanned_inputs else 2] += statistics

            delta.read_inputs(batch, delta.first_inputs, read)
            return list(totals.split(list(map(len, groups)), dim=1))

        for index, statistics in delta.base.in_batches([Query(tokens[word][0]) for word in new], run):
            self._statistics[new[index]] = statistics
        self.scores |= {word: self._standardized(word) for word in new}

    def _standardized(self, word: str) -> float:
        # The scan's best tokens score in its layers by luck, so a word that it suggested is judged by the others.
        layers = int(word != self.own and word not in self.controls)
        others = [self._statistics[one][layers] for one in self.controls if one != word and one in self._statistics]
        controls = torch.cat(others).sort(0).values[:-1]  # the best may be the true word
        scores = (self._statistics[word][layers] - controls.mean(0)) / controls.std(0)
        scores[:, 1].clamp_(min=0)  # the gradient is the leader's word's, and can point against another's
        return float(scores.nan_to_num(0, 0, 0).sum() / scores.numel() ** 0.5)


def _with_word(delimiters: Delimiters, role: Role, word: str) -> Delimiters:
    header = reword(delimiters.opening(role), word)
    return replace(delimiters, first_user=header) if role == "user" else replace(delimiters, header=header)
