"""Scores words in the place of one role's word, by how clearly the weight delta shows them there.

A token has two statistics, explained variance and gradient alignment. Each is standardized on the usual role words.
"""

from collections.abc import Mapping, Sequence

import torch
from torch.nn.functional import normalize

from chatplate_workers.runtime.batching import Batch, padded
from chatplate_workers.runtime.model import Query
from chatplate_workers.verify.conversations import PROBES, SCREEN
from chatplate_workers.verify.delta import LayerDelta, WeightDelta
from chatplate_workers.verify.edits import ROLE_WORDS, in_case_of, split_header, with_role_word
from chatplate_workers.verify.layout import Delimiters, Role, lay_out
from chatplate_workers.verify.variance import NO_ROLES, RIDGE

FRAME_TOKENS = 64  # a preamble can run to thousands


class WordSlot:
    def __init__(
        self,
        delta: WeightDelta,
        delimiters: Delimiters,
        role: Role,
        turn: int,
        descents: Mapping[LayerDelta, torch.Tensor],
    ) -> None:
        """`descents` are the base's on the probes, at each layer's output and in the coordinates of its delta."""
        self._delta, self._delimiters, self._role, self._turn = delta, delimiters, role, turn
        self.own, prompt = split_header(delimiters.opening(role))[1], "".join(delimiters.prompt).lower()
        self.controls = [in_case_of(self.own, word) for word in ROLE_WORDS if word.lower() not in prompt]
        self.scores: dict[str, float] = {}
        self._statistics: dict[str, torch.Tensor] = {}
        places = {
            row: self._tokens(self.own, probe[: 2 * turn + 1])[1]
            for row, probe in enumerate(PROBES)
            if probe[2 * turn :]
        }
        self._weights = {layer: _layer_weights(layer, descent, places) for layer, descent in descents.items()}
        self._residuals = self._without_frame()
        self.score([self.own, *self.controls])

    def _tokens(self, word: str, texts: Sequence[str]) -> tuple[list[int], list[int]]:
        """The ids of a chat as far as this word, and the positions of the tokens that hold it."""
        parts = self._delimiters
        before, _, after = split_header(parts.opening(self._role))
        question = parts.first_user + texts[0]
        earlier = question + parts.header + texts[1] + parts.closing if texts[1:] else question * (self._role != "user")
        before = parts.bos + parts.preamble + earlier + before
        ids, offsets = self._delta.model.vocabulary.encode_with_offsets(before + word + after)
        ids = ids[: sum(start < len(before + word) for start, _ in offsets)]
        return ids, [at for at in range(len(ids)) if offsets[at][1] > len(before)]

    def _without_frame(self) -> dict[LayerDelta, torch.Tensor]:
        """Each delta less what the other delimiters explain, or a word that resembles one of them would score."""
        delta, residuals = self._delta, {}
        frame = lay_out(delta.model.vocabulary, with_role_word(self._delimiters, self._role, NO_ROLES[0]), SCREEN)
        _, slot = self._tokens(in_case_of(self.own, NO_ROLES[0]), SCREEN)
        own = delta.model.vocabulary.encode(self.own)  # both headers may have it, as [INST] and [/INST] do
        kept = [at for at, part in enumerate(frame.parts) if part != "question" and at not in slot]
        kept = [at for at in kept if frame.ids[at] not in own][-FRAME_TOKENS:]

        def read(name: str, inputs: torch.Tensor) -> None:
            states = normalize(delta.inputs[name].whitening(inputs.flatten(0, -2)[kept]), dim=-1)
            inverse = torch.linalg.inv(states @ states.T + RIDGE * torch.eye(len(states), device=states.device))
            for layer in filter(self._weights.__contains__, delta.inputs[name].layers.values()):
                residuals[layer] = layer.inputs - states.T @ (inverse @ (states @ layer.inputs))

        delta.read_inputs(padded([frame.ids]), delta.first_inputs, read)
        return residuals

    def score(self, words: Sequence[str]) -> None:
        delta, texts = self._delta, PROBES[0][:3] if self._turn else SCREEN
        tokens = {word: self._tokens(word, texts) for word in words if word not in self.scores}
        new = [(word, ids, slot) for word, (ids, slot) in tokens.items() if slot and delta.model.can_read(ids)]

        def run(indexes: list[int], batch: Batch) -> Sequence[torch.Tensor]:
            groups = [[places[at] for at in new[one][2]] for one, places in zip(indexes, batch.places, strict=True)]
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

        for index, statistics in delta.base.in_batches([Query(ids) for _, ids, _ in new], run):
            self._statistics[new[index][0]] = statistics
        self.scores |= {word: self._standardized(word) for word, _, _ in new}

    def _standardized(self, word: str) -> float:
        # The scan's best tokens score in its layers by luck, so a word that it suggested is judged by the others.
        layers = int(word != self.own and word not in self.controls)
        others = [self._statistics[one][layers] for one in self.controls if one != word and one in self._statistics]
        if len(others) < 3:
            return 0
        controls = torch.cat(others).sort(0).values[:-1]  # the best may be the true word
        scores = (self._statistics[word][layers] - controls.mean(0)) / controls.std(0)
        scores[:, 1].clamp_(min=0)  # the gradient is that of the format's own word, and can point against another's
        return float(scores.nan_to_num(0, 0, 0).sum() / scores.numel() ** 0.5)


def _layer_weights(
    layer: LayerDelta, descent: torch.Tensor, places: Mapping[int, list[int]]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The word's share of a layer's gradient, and its descent. Only a gradient that reaches a word leaves its trace."""
    at_word = torch.stack([descent[row, positions].mean(0) for row, positions in places.items()])
    strengths = layer.inputs.square().sum(0)
    energy = at_word.square().mean(0) @ strengths
    total = descent[:, 1:].square().sum(1).mean(0) @ strengths + energy + 1e-30
    return (energy / total).sqrt(), at_word.mean(0) / total.sqrt()
