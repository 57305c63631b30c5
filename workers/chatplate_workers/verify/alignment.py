"""Gradient alignment: would training on a format have moved the base model's weights the way that they moved?

A linear layer's gradient is a sum over tokens of (output gradient) x (input). So its cosine with the weight delta
can be taken for any set of tokens, and no gradient is ever stored. Inputs are whitened on ordinary text first,
which removes the directions that all formats share.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any, ClassVar, get_args

import torch
from torch.nn.functional import cross_entropy, normalize
from transformers.pytorch_utils import Conv1D

from chatplate_workers.runtime.batching import run_in_batches
from chatplate_workers.runtime.model import LanguageModel, Query
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.conversations import ORDINARY_TEXT, PROBES
from chatplate_workers.verify.layout import Layout, Part, lay_out
from chatplate_workers.verify.targets import Targets

RANK = 16  # of the approximation to each layer's delta, which also drops the noise of rounding
RIDGE = 0.3  # whitening leaves alone the directions that hold less than this many tokens' variance
MAX_BLOCKS = 16  # evenly spaced. Neighbouring blocks say much the same
MIN_SIMILARITY = 0.25  # the cosine between the weights of two models that were trained apart is near 0
_TOKEN_SETS: tuple[tuple[Part, ...], ...] = (("header",), ("user",), get_args(Part))


class UnrelatedBaseError(Exception):
    pass


@dataclass(frozen=True)
class Alignment:
    COSINES: ClassVar = ("header", "user", "chat")

    header: float  # the cosine at the delimiters before a reply, averaged over layers and probes
    user: float  # at the user's header
    chat: float  # at every token
    explained_tokens: float | None  # its delimiters' share of the ten best token scores, where there are any


@dataclass
class _Delta:
    """One layer's weight delta, as outputs @ inputs.T, with whitened inputs and a norm of 1."""

    outputs: torch.Tensor
    inputs: torch.Tensor
    whitening: tuple[torch.Tensor, torch.Tensor]

    def whiten(self, states: torch.Tensor) -> torch.Tensor:
        axes, damping = self.whitening
        return states - (states @ axes * damping) @ axes.T


class WeightDelta:
    """The difference between a fine-tune and its base."""

    @torch.no_grad()
    def __init__(self, model: LanguageModel, base: LanguageModel) -> None:
        self.model, self.base = model, base
        self._tuned, self._original = _linear_layers(model), _linear_layers(base)
        if list(map(_shape, self._tuned.values())) != list(map(_shape, self._original.values())):
            raise UnrelatedBaseError
        changed = [name for name in self._tuned if self._difference(name, slice(64)).any()]
        if changed and median(map(self._similarity, changed)) < MIN_SIMILARITY:
            raise UnrelatedBaseError
        # Layers that read the residual stream tell tokens apart best, and have the narrowest inputs.
        self.width: int = model.network.get_input_embeddings().weight.shape[1]
        narrow = [name for name in changed if _shape(self._tuned[name])[1] == self.width] or changed
        blocks = list(dict.fromkeys(map(_block, narrow)))
        self.layers = [name for name in narrow if _block(name) in blocks[:: len(blocks) // (MAX_BLOCKS + 1) + 1]]

    def _similarity(self, name: str) -> float:
        tuned, original = (
            _weight(one[name], slice(64)).float().flatten().cpu() for one in (self._tuned, self._original)
        )
        return float(torch.cosine_similarity(tuned, original, dim=0))

    def _difference(self, name: str, rows: slice = slice(None)) -> torch.Tensor:
        tuned, original = _weight(self._tuned[name], rows), _weight(self._original[name], rows)
        # Saving at a lower precision changes every weight a little. Round the original as the other was rounded.
        kinds = (kind for kind in (torch.bfloat16, torch.float16) if tuned[0].to(kind).eq(tuned[0]).all())
        return tuned.float() - original.to(tuned.device, next(kinds, tuned.dtype)).float()

    @cached_property
    @torch.no_grad()
    def _deltas(self) -> dict[str, _Delta]:
        vocabulary, deltas = self.model.vocabulary, dict[str, _Delta]()
        text = ORDINARY_TEXT.replace("\n\n", vocabulary.special_tokens.get("eos_token", "") + "\n")
        ids = vocabulary.encode(text)[: self.model.context_length]
        fitted: dict[torch.Tensor, tuple[torch.Tensor, torch.Tensor]] = {}  # layers often share an input

        def fit(name: str, inputs: torch.Tensor, _: torch.Tensor) -> None:
            states = normalize(inputs.reshape(len(ids), -1)[1:].float(), dim=-1)
            if inputs not in fitted:
                variances, mixes = torch.linalg.eigh(states @ states.T)
                variances = variances.clamp_min(1e-6)
                fitted[inputs] = states.T @ mixes / variances.sqrt(), 1 - (RIDGE / (variances + RIDGE)).sqrt()
            outputs, strengths, axes = (one.to(inputs.device) for one in _low_rank(self._difference(name)))
            delta = deltas[name] = _Delta(outputs, axes * strengths, fitted[inputs])
            whitened = delta.whiten(delta.inputs.T).T
            delta.inputs = whitened / whitened.norm()

        with self._watching(self._original, self.layers, len(ids), fit):
            self.base.logits([Query(ids)])
        return deltas

    @contextmanager
    def _watching(
        self, layers: dict[str, Any], names: Sequence[str], tokens: int, read: Callable[[str, Any, Any], None]
    ) -> Iterator[None]:
        def hook(name: str) -> Callable[..., None]:
            def run(_: object, inputs: Sequence[torch.Tensor], out: object) -> None:
                # An expert sees only some of the tokens, and a router returns several tensors. Both are left out.
                if inputs[0].shape[:-1].numel() == tokens and isinstance(out, torch.Tensor):
                    read(name, inputs[0], out)

            return run

        with ExitStack() as hooks:
            for name in names:
                hooks.enter_context(layers[name].register_forward_hook(hook(name)))
            yield

    @contextmanager
    def record_overlap(self, shape: torch.Size) -> Iterator[torch.Tensor]:
        """How much of each token's whitened input lies in the delta's row space. It screens with no backward pass."""
        total, names = torch.zeros(shape, device=self.model.device), list(self._deltas)[: len(self._deltas) // 2 + 1]

        def read(name: str, inputs: torch.Tensor, _: torch.Tensor) -> None:
            delta = self._deltas[name]
            states = inputs.reshape(*shape, -1).to(delta.inputs)
            energy = (normalize(delta.whiten(states), dim=-1) @ delta.inputs).square().sum(-1) * states.shape[-1]
            total.add_(energy.to(total.device) / len(names))

        with self._watching(self._tuned, names, shape.numel(), read):
            yield total

    def _align(self, layouts: Sequence[Layout], targets: Targets) -> torch.Tensor:
        """Cosines by layout and token set."""
        shape, deltas = (len(layouts), max(len(layout.ids) for layout in layouts)), self._deltas
        sets = torch.zeros(shape[0], len(_TOKEN_SETS), shape[1])
        for row, layout in enumerate(layouts):
            for column, parts in enumerate(_TOKEN_SETS):
                sets[row, column, layout.positions(*parts)] = 1
        cosines: list[torch.Tensor] = []
        last: dict[torch.Tensor, tuple[torch.Tensor, torch.Tensor]] = {}

        @torch.no_grad()
        def read(name: str, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
            nonlocal last
            delta = deltas[name]
            if inputs not in last:
                whitened = delta.whiten(inputs.reshape(*shape, -1).float())
                last = {inputs: (whitened, whitened @ whitened.mT)}
            whitened, gram = last[inputs]
            along = whitened @ delta.inputs

            def finish(gradient: torch.Tensor) -> None:
                descent, masks = -gradient.reshape(*shape, -1).float(), sets.to(gradient.device)
                products = masks @ (descent @ delta.outputs * along).sum(-1, keepdim=True)
                squares = (masks @ (descent @ descent.mT * gram) * masks).sum(-1)
                cosines.append((products[..., 0] / squares.clamp_min(1e-30).sqrt()).to(self.model.device))

            if outputs.requires_grad:  # a sparse attention's indexer is not trained by the loss
                outputs.register_hook(finish)

        queries, rows = zip(*map(targets.of, layouts), strict=True)
        with self.base.input_gradients(), self._watching(self._original, list(deltas), shape[0] * shape[1], read):
            logits = self.base.logits(queries)
            cross_entropy(logits[:, : self.model.size], torch.cat(rows).to(logits.device), reduction="sum").backward()
        return torch.stack(cosines).mean(0).nan_to_num().cpu()

    def align(self, candidates: Sequence[Candidate], targets: Targets) -> list[Alignment]:
        probes = [[lay_out(self.model.vocabulary, one.delimiters, probe) for probe in PROBES] for one in candidates]
        distinct = {tuple(layout.ids): layout for layouts in probes for layout in layouts}
        longest_first = sorted(distinct.values(), key=lambda layout: -len(layout.ids))

        def size(waiting: Sequence[Layout]) -> int:
            width = len(waiting[0].ids)
            alike = sum(len(one.ids) >= 0.85 * width for one in waiting)
            return min(alike, self.base.pass_tokens // 2 // width)  # a backward pass holds every layer's activations

        cosines = {
            tuple(layout.ids): row
            for batch, rows in run_in_batches(longest_first, lambda batch: self._align(batch, targets), size)
            for layout, row in zip(batch, rows, strict=True)
        }
        return [self._summarize(layouts, cosines) for layouts in probes]

    def _summarize(self, layouts: Sequence[Layout], cosines: dict[tuple[int, ...], torch.Tensor]) -> Alignment:
        layout, means = layouts[0], torch.stack([cosines[tuple(one.ids)] for one in layouts]).mean(0).tolist()
        scores, top = self.token_scores, self.token_scores.topk(10)
        own = torch.tensor([layout.ids[at] for at in layout.positions("preamble", "user", "header", "closing")])
        explained = top.values[torch.isin(top.indices, own)].sum() / top.values.sum().clamp_min(1e-6)
        return Alignment(
            **dict(zip(Alignment.COSINES, means, strict=True)),
            explained_tokens=float(explained) if scores.any() else None,
        )

    @cached_property
    @torch.no_grad()
    def token_scores(self) -> torch.Tensor:
        """How far each token's embedding lies in the first block's delta, in standard deviations, or all zeros.

        A delimiter is in every example, so it tends to lead, though it was never a target of the loss.
        """
        embeddings = self.model.network.get_input_embeddings().weight[: len(self.model.vocabulary.tokenizer)]
        first = _block(next((name for name in self._tuned if _block(name) != name), ""))
        differences = (self._difference(name) for name in self.layers if _block(name) == first)
        axes = [_low_rank(one)[2][:, :4].to(embeddings.device) for one in differences]
        if not axes or axes[0].shape[0] != embeddings.shape[1]:  # later blocks no longer see single tokens
            return torch.zeros(len(embeddings))
        sample = normalize(embeddings[::8].float(), dim=-1)
        variances, directions = torch.linalg.eigh(sample.T.cov())
        whitening = directions / (variances + variances.mean() / 10).sqrt()
        basis = torch.cat([torch.linalg.qr(whitening.T @ one)[0] for one in axes], dim=1)
        rows = ((normalize(part.float(), dim=-1) - sample.mean(0)) @ whitening for part in embeddings.split(8192))
        scores = torch.cat([(normalize(part, dim=-1) @ basis).square().sum(-1) for part in rows])
        return ((scores - scores.mean()) / scores.std()).cpu()


def _linear_layers(model: LanguageModel) -> dict[str, Any]:
    """The linear layers by name. An adapted layer counts as one, under its name in the base model."""
    modules = dict(model.network.base_model.get_decoder().named_modules())
    return {
        name: module
        for name, module in modules.items()
        if isinstance(_unadapted(module), torch.nn.Linear | Conv1D) and not re.search(r"base_layer|\.default$", name)
    }


def _unadapted(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def _shape(layer: Any) -> tuple[int, int]:
    layer = _unadapted(layer)
    return (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)


def _block(layer: str) -> str:
    return re.sub(r"(?<=\d)\..*", "", layer)


def _weight(layer: Any, rows: slice) -> torch.Tensor:
    """A layer's weight as outputs by inputs, with what an adapter adds."""
    plain = _unadapted(layer)
    weight: torch.Tensor = plain.weight
    if type(plain).__module__.startswith("bitsandbytes"):  # under an adapter, so peft is loaded
        from peft.utils.integrations import dequantize_module_weight

        weight = dequantize_module_weight(plain)
    parts = [weight, *([layer.get_delta_weight("default")] if hasattr(layer, "get_delta_weight") else [])]
    first, *added = ((part.T if isinstance(plain, Conv1D) else part)[rows] for part in parts)
    return first.float() + added[0] if added else first


def _low_rank(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return torch.svd_lowrank(matrix, min(RANK, *matrix.shape))
