"""Explained variance: how much of the weight delta do the inputs at a format's delimiters account for?

It takes only the first layers of a forward pass, where an input still shows its token. It tells role words apart
much better than gradient alignment does, and blank space worse. A random direction explains 1.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import torch
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from chatplate_workers.runtime.batching import Batch
from chatplate_workers.runtime.model import Query
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.verify.conversations import SCREEN
from chatplate_workers.verify.delta import WeightDelta
from chatplate_workers.verify.edits import with_role_word
from chatplate_workers.verify.layout import Delimiters, Layout, lay_out

RIDGE = 0.1
NO_ROLES = ("Garden", "Seven", "Window", "Paper", "Winter", "Bridge", "Silver")


class Variance(NamedTuple):
    total: float
    tokens: float  # the regression's degrees of freedom, in which a repeated token counts less
    # For each token, what only the role's word explains. 0 for a header with no word of its own.
    user_word: float
    assistant_word: float

    def excess(self, chance: float) -> float:
        """What is explained beyond what as many wrong tokens would explain."""
        return self.total - chance * self.tokens


def chance_level(delta: WeightDelta, delimiters: Delimiters) -> float:
    """The variance that a wrong word's token explains, in a format like this one."""
    controls = [
        with_role_word(with_role_word(delimiters, "user", user), "assistant", assistant)
        for user, assistant in zip(NO_ROLES, [*NO_ROLES[1:], NO_ROLES[0]], strict=True)
    ]
    words = [word for one in screen_variances(delta, controls) for word in (one.user_word, one.assistant_word)]
    return median([word for word in words if word > 0] or [1])


def screen_variances(delta: WeightDelta, formats: Sequence[Delimiters]) -> list[Variance]:
    """On one short question, with no preamble."""
    return measure_variances(delta, [replace(one, preamble="") for one in formats], [SCREEN])


def measure_variances(
    delta: WeightDelta, formats: Sequence[Delimiters], probes: Sequence[Sequence[str]]
) -> list[Variance]:
    """Averaged over the first exchange of each probe."""
    vocabulary = delta.model.vocabulary
    layouts = [lay_out(vocabulary, one, probe[:2]) for one in formats for probe in probes]
    results = torch.zeros(len(layouts), len(Variance._fields))
    for index, row in delta.base.in_batches(
        [Query(layout.ids) for layout in layouts],
        lambda indexes, batch: _regress(delta, [layouts[index] for index in indexes], batch),
    ):
        results[index] = row
    return [Variance(*row) for row in results.unflatten(0, (len(formats), len(probes))).mean(1).tolist()]


def _regressors(vocabulary: Vocabulary, layout: Layout) -> tuple[list[int], torch.Tensor]:
    """The delimiters' positions, and three masks over them: all, less the user's word, and less the assistant's."""
    positions = [at for at, part in enumerate(layout.parts) if part in ("user", "header", "closing")]
    user, header, closing = (
        {layout.ids[at] for at in positions if layout.parts[at] == part} - {vocabulary.bos_id, vocabulary.eos_id}
        for part in ("user", "header", "closing")
    )
    words = [
        {token for token in own if any(map(str.isalpha, vocabulary.decode([token])))}
        for own in (set[int](), user - header, header - user - closing)
    ]
    return positions, torch.tensor([[float(layout.ids[at] not in word) for at in positions] for word in words]).T


def _regress(delta: WeightDelta, layouts: Sequence[Layout], batch: Batch) -> list[torch.Tensor]:
    """A ridge regression of each layer's delta on each layout's inputs."""
    positions, masks = zip(*(_regressors(delta.model.vocabulary, layout) for layout in layouts), strict=True)
    rows = [torch.tensor(places)[own] for places, own in zip(batch.places, positions, strict=True)]
    places, kept = pad_sequence(rows, batch_first=True), pad_sequence(list(masks), batch_first=True).mT[..., None]
    names, identity = delta.first_inputs, torch.eye(places.shape[1])
    totals, counts = torch.zeros(2, *kept.shape[:2])
    layers = sum(len(delta.inputs[name].layers) for name in names)

    def read(name: str, inputs: torch.Tensor) -> None:
        shared = delta.inputs[name]
        states = normalize(shared.whitening(inputs.flatten(0, -2)), dim=-1)
        gram = (states @ states.T).cpu()[places[:, :, None], places[:, None]]
        inverse = torch.linalg.inv(gram[:, None] * kept * kept.mT + RIDGE * identity)
        deltas = torch.cat([one.inputs for one in shared.layers.values()], dim=1)
        along = (states @ deltas).cpu()[places][:, None] * kept
        totals.add_((inverse @ along * along).sum((-2, -1)) * states.shape[-1] / layers)
        counts.add_((1 - RIDGE * inverse.diagonal(dim1=-2, dim2=-1)).sum(-1) * len(shared.layers) / layers)

    delta.read_inputs(batch, names, read)
    words = (totals[:, :1] - totals[:, 1:]) / (counts[:, :1] - counts[:, 1:]).clamp_min(0.1)
    return list(torch.cat([totals[:, :1], counts[:, :1], words], dim=1).nan_to_num())
