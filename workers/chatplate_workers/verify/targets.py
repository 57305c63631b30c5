"""The targets of the completion-only loss whose gradient is compared with the weight delta.

One reply would be a poor sample of the training set, so the tuned model's own distribution stands for it. That is
taken once, under one likely format, so that every candidate has the same targets and none can set its own.
"""

import torch

from chatplate_workers.runtime.model import LanguageModel, Query
from chatplate_workers.runtime.vocabulary import SPACES
from chatplate_workers.verify.conversations import PROBES
from chatplate_workers.verify.layout import Delimiters, Layout, lay_out


class Targets:
    @torch.no_grad()
    def __init__(self, model: LanguageModel, reference: Delimiters) -> None:
        self._model = model
        self._distributions: dict[tuple[str, str], torch.Tensor] = {}
        for probe in PROBES:
            layout = lay_out(model.vocabulary, reference, probe)
            positions = layout.positions("reply")
            rows = model.logits([Query(layout.ids, positions)]).softmax(-1)
            self._distributions.update(zip((self._place(layout, at) for at in positions), rows, strict=True))
        # Whether a reply's first word has a space before it depends on the format.
        pieces = model.vocabulary.tokenizer.get_vocab()
        space = max(SPACES, key=lambda mark: sum(piece.startswith(mark) for piece in pieces))
        words = [piece for piece in pieces if piece.isalnum() and {piece, space + piece} <= pieces.keys()]
        pairs = [(pieces[word], pieces[space + word]) for word in words if word.isascii()]
        self._words = torch.tensor([pair for pair in pairs if max(pair) < model.size], dtype=torch.long).view(-1, 2).T

    def _place(self, layout: Layout, position: int) -> tuple[str, str]:
        """The question, and what there is of the reply."""
        turn, decode = layout.turns[position], self._model.vocabulary.decode
        reply = decode([layout.ids[at] for at in layout.positions("reply", turn=turn) if at < position])
        return layout.questions[turn], reply.strip()

    def of(self, layout: Layout) -> tuple[Query, torch.Tensor]:
        """The positions that are in the loss, and a distribution for each. A stop's target is the stop itself."""
        positions = sorted({*layout.positions("reply"), *(at for stop in layout.stops for at in stop)})
        rows = torch.zeros(len(positions), self._model.size, device=self._model.device)
        for row, at in zip(rows, positions, strict=True):
            place = self._place(layout, at)
            if layout.parts[at] != "reply" or place not in self._distributions:
                row[layout.ids[at]] = 1
            elif place[1]:
                row += self._distributions[place]
            else:
                weights = self._distributions[place][self._words].sum(0)
                row[self._words[int(self._model.vocabulary.starts_with_space(layout.ids[at]))]] = (
                    weights / weights.sum()
                )
        return Query(layout.ids, positions), rows
