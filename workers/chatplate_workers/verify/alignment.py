"""Gradient alignment: would training on a format have moved the base model's weights the way that they moved?

The cosine follows from each layer's inputs and output gradients. So it can be taken for any set of tokens, and no
weight's gradient is ever stored.
"""

from collections.abc import Callable, Sequence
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

PASS_STATES = 20_000  # layers times width, of a model that gets the usual tokens in a pass
_TOKEN_SETS: tuple[tuple[Part, ...], ...] = (("header",), get_args(Part))


class Alignment(NamedTuple):
    header: float  # the cosine at the delimiters before a reply, averaged over layers and probes
    chat: float  # at every token


def measure_alignments(delta: WeightDelta, candidates: Sequence[Candidate], targets: Targets) -> list[Alignment]:
    probes = [[lay_out(delta.model.vocabulary, one.delimiters, probe) for probe in PROBES] for one in candidates]
    distinct = {tuple(layout.ids): layout for layouts in probes for layout in layouts}
    longest_first = sorted(distinct.values(), key=lambda layout: -len(layout.ids))

    # A backward pass holds every layer's activations, so a larger model gets fewer tokens.
    depth = getattr(delta.base.network.config.get_text_config(), "num_hidden_layers", 1)
    tokens = int(delta.base.pass_tokens * min(max(PASS_STATES / depth / delta.width, 1 / 2), 2))

    def size(waiting: Sequence[Layout]) -> int:
        width = len(waiting[0].ids)
        alike = sum(len(one.ids) >= 0.85 * width for one in waiting)
        return min(alike, tokens // width)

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
    sets = torch.zeros(len(layouts), len(_TOKEN_SETS), max(len(layout.ids) for layout in layouts))
    for row, layout in enumerate(layouts):
        for column, parts in enumerate(_TOKEN_SETS):
            sets[row, column, layout.positions(*parts)] = 1
    cosines: list[torch.Tensor] = []
    whitened: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # the last input that was read, and its Gram matrix

    def read(first: str, layer: LayerDelta, inputs: torch.Tensor) -> Callable[[torch.Tensor], None]:
        nonlocal whitened
        if first not in whitened:
            states = delta.inputs[first].whitening(inputs)
            whitened = {first: (states, states @ states.mT)}
        along, gram = whitened[first][0] @ layer.inputs, whitened[first][1]

        def finish(descent: torch.Tensor) -> None:
            masks = sets.to(descent.device)
            products = masks @ (descent @ layer.outputs * along).sum(-1, keepdim=True)
            squares = (masks @ (descent @ descent.mT * gram) * masks).sum(-1)
            cosines.append((products[..., 0] / squares.clamp_min(1e-30).sqrt()).to(delta.model.device))

        return finish

    backpropagate(delta, layouts, targets, read)
    return torch.stack(cosines).mean(0).nan_to_num().cpu()


def backpropagate(
    delta: WeightDelta,
    layouts: Sequence[Layout],
    targets: Targets,
    read: Callable[[str, LayerDelta, torch.Tensor], Callable[[torch.Tensor], None]],
) -> None:
    """Runs the base's completion-only loss forwards and backwards.

    `read` gets each changed layer's input. What it returns gets the descent direction at that layer's output.
    """
    shape = len(layouts), max(len(layout.ids) for layout in layouts)

    @torch.no_grad()
    def hook(first: str, layer: LayerDelta, _: object, inputs: Sequence[torch.Tensor], outputs: object) -> None:
        # A router returns several tensors, and a sparse attention's indexer is not trained by the loss.
        if not (isinstance(outputs, torch.Tensor) and outputs.requires_grad):
            return
        if inputs[0].shape[:-1].numel() == shape[0] * shape[1]:  # an expert sees only some of the tokens
            finish = read(first, layer, inputs[0].reshape(*shape, -1))
            outputs.register_hook(lambda gradient: finish(-gradient.reshape(*shape, -1).float()))

    queries, rows = zip(*map(targets.of, layouts), strict=True)
    with ExitStack() as hooks:
        for first, shared in delta.inputs.items():
            for name, layer in shared.layers.items():
                hooks.enter_context(delta.base_layers[name].register_forward_hook(partial(hook, first, layer)))
        hooks.enter_context(delta.base.input_gradients())
        logits = delta.base.logits(queries)
        cross_entropy(logits[:, : delta.model.size], torch.cat(rows).to(logits.device), reduction="sum").backward()
