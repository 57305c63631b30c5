"""Gradient alignment: would training on a format have moved the base model's weights the way that they moved?

The cosine follows from each layer's inputs and output gradients. So it can be taken for any set of tokens, and no
weight's gradient is ever stored.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, get_args

import torch
from torch.nn.functional import cross_entropy

from chatplate_workers.runtime.batching import run_in_batches
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.conversations import PROBES
from chatplate_workers.verify.delta import LayerDelta, WeightDelta
from chatplate_workers.verify.layout import Layout, Part, lay_out
from chatplate_workers.verify.targets import Targets

_TOKEN_SETS: tuple[tuple[Part, ...], ...] = (("header",), get_args(Part))


class Alignment(NamedTuple):
    header: float  # the cosine at the delimiters before a reply, averaged over layers and probes
    chat: float  # at every token


def measure_alignments(delta: WeightDelta, candidates: Sequence[Candidate], targets: Targets) -> list[Alignment]:
    probes = [[lay_out(delta.model.vocabulary, one.delimiters, probe) for probe in PROBES] for one in candidates]
    distinct = {tuple(layout.ids): layout for layouts in probes for layout in layouts}
    longest_first = sorted(distinct.values(), key=lambda layout: -len(layout.ids))

    def size(waiting: Sequence[Layout]) -> int:
        width = len(waiting[0].ids)
        alike = sum(len(one.ids) >= 0.85 * width for one in waiting)
        return min(alike, delta.base.pass_tokens // 2 // width)  # a backward pass holds every layer's activations

    cosines = {
        tuple(layout.ids): row
        for batch, rows in run_in_batches(longest_first, lambda batch: _cosines(delta, batch, targets), size)
        for layout, row in zip(batch, rows, strict=True)
    }
    return [
        Alignment(*torch.stack([cosines[tuple(one.ids)] for one in layouts]).mean(0).tolist()) for layouts in probes
    ]


def _cosines(delta: WeightDelta, layouts: Sequence[Layout], targets: Targets) -> torch.Tensor:
    """By layout and token set."""
    shape = len(layouts), max(len(layout.ids) for layout in layouts)
    sets = torch.zeros(shape[0], len(_TOKEN_SETS), shape[1])
    for row, layout in enumerate(layouts):
        for column, parts in enumerate(_TOKEN_SETS):
            sets[row, column, layout.positions(*parts)] = 1
    cosines: list[torch.Tensor] = []
    whitened: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # the last input that was read, and its Gram matrix

    @torch.no_grad()
    def read(first: str, layer: LayerDelta, _: object, inputs: Sequence[torch.Tensor], outputs: object) -> None:
        nonlocal whitened
        # A router returns several tensors, and a sparse attention's indexer is not trained by the loss.
        if not (isinstance(outputs, torch.Tensor) and outputs.requires_grad):
            return
        if inputs[0].shape[:-1].numel() != shape[0] * shape[1]:  # an expert sees only some of the tokens
            return
        if first not in whitened:
            states = delta.inputs[first].whitening(inputs[0].reshape(*shape, -1))
            whitened = {first: (states, states @ states.mT)}
        along, gram = whitened[first][0] @ layer.inputs, whitened[first][1]

        def finish(gradient: torch.Tensor) -> None:
            descent, masks = -gradient.reshape(*shape, -1).float(), sets.to(gradient.device)
            products = masks @ (descent @ layer.outputs * along).sum(-1, keepdim=True)
            squares = (masks @ (descent @ descent.mT * gram) * masks).sum(-1)
            cosines.append((products[..., 0] / squares.clamp_min(1e-30).sqrt()).to(delta.model.device))

        outputs.register_hook(finish)

    queries, rows = zip(*map(targets.of, layouts), strict=True)
    with ExitStack() as hooks:
        for first, shared in delta.inputs.items():
            for name, layer in shared.layers.items():
                hooks.enter_context(delta.base_layers[name].register_forward_hook(partial(read, first, layer)))
        hooks.enter_context(delta.base.input_gradients())
        logits = delta.base.logits(queries)
        cross_entropy(logits[:, : delta.model.size], torch.cat(rows).to(logits.device), reduction="sum").backward()
    return torch.stack(cosines).mean(0).nan_to_num().cpu()
