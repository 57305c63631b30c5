"""The difference between a fine-tune's linear layers and its base's, at a low rank and with whitened inputs.

A layer's gradient is a sum over tokens of (output gradient) x (input), so the delta holds the inputs that training
saw most: the delimiters'. Whitening on ordinary text removes the directions that all formats share.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from random import Random
from statistics import median
from typing import Any

import torch
from torch.nn.functional import normalize
from transformers.pytorch_utils import Conv1D

from chatplate_workers.runtime.batching import Batch, padded
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.verify.conversations import ORDINARY_TEXT

RANK = 16  # of the approximation to each layer's delta, which also drops the noise of rounding
RIDGE = 0.3  # whitening leaves alone the directions that hold less than this many tokens' variance
MAX_BLOCKS = 16  # evenly spaced. Neighbouring blocks say much the same
DEPTH = 0.4  # the share of the layers in which an input still shows its token
SCORED_TOKENS = 2**16  # the first of a vocabulary, which are the most frequent
MIN_SIMILARITY = 0.25  # the cosine between the weights of two models that were trained apart is near 0


class UnrelatedBaseError(Exception):
    pass


class Whitening:
    """Fitted to one layer's inputs on ordinary text."""

    def __init__(self, states: torch.Tensor) -> None:
        # Adam divides each coordinate's step by its usual size, so the delta holds inputs that are scaled likewise.
        energy = normalize(states, dim=-1).square().mean(0)
        self.scale = (energy + energy.median() / 20 + 1e-12).rsqrt()
        states = normalize(states * self.scale, dim=-1)
        variances, mixes = torch.linalg.eigh(states @ states.T)
        variances = variances.clamp_min(1e-6)
        self._axes, self._damping = states.T @ mixes / variances.sqrt(), 1 - (RIDGE / (variances + RIDGE)).sqrt()

    def of_scaled(self, states: torch.Tensor) -> torch.Tensor:
        return torch.sub(states, (states @ self._axes * self._damping) @ self._axes.T)

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        return self.of_scaled(states.float() * self.scale)


@dataclass(frozen=True, eq=False)
class LayerDelta:
    """One layer's delta, as outputs @ inputs.T, with whitened inputs and a norm of 1."""

    outputs: torch.Tensor
    inputs: torch.Tensor


@dataclass(frozen=True)
class SharedInput:
    """The layers that read one input, such as a block's query, key and value."""

    whitening: Whitening
    layers: dict[str, LayerDelta]


class _LastInputReadError(Exception):
    """Ends a forward pass early."""


class WeightDelta:
    """The difference between a fine-tune and its base."""

    @torch.no_grad()
    def __init__(self, model: LanguageModel, base: LanguageModel) -> None:
        self.model, self.base = model, base
        self._tuned, self.base_layers = _linear_layers(model), _linear_layers(base)
        if list(map(_shape, self._tuned.values())) != list(map(_shape, self.base_layers.values())):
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
            _weight(one[name], slice(64)).float().flatten().cpu() for one in (self._tuned, self.base_layers)
        )
        return float(torch.cosine_similarity(tuned, original, dim=0))

    def _difference(self, name: str, rows: slice = slice(None)) -> torch.Tensor:
        tuned, original = _weight(self._tuned[name], rows), _weight(self.base_layers[name], rows)
        # Saving at a lower precision changes every weight a little. Round the original as the other was rounded.
        kinds = (kind for kind in (torch.bfloat16, torch.float16) if tuned[0].to(kind).eq(tuned[0]).all())
        return tuned.float() - original.to(tuned.device, next(kinds, tuned.dtype)).float()

    @cached_property
    def inputs(self) -> dict[str, SharedInput]:
        """By the first layer that reads each, in the order in which they run."""
        vocabulary, found = self.model.vocabulary, dict[torch.Tensor, SharedInput]()
        text = ORDINARY_TEXT.replace("\n\n", vocabulary.special_tokens.get("eos_token", "") + "\n")
        ids = vocabulary.encode(text)[: self.model.context_length]

        def fit(name: str, states: torch.Tensor) -> None:
            if states not in found:
                found[states] = SharedInput(Whitening(states.reshape(len(ids), -1)[1:].float()), {})
            outputs, strengths, axes = (one.to(states.device) for one in _low_rank(self._difference(name)))
            whitened = found[states].whitening.of_scaled((axes * strengths).T).T
            found[states].layers[name] = LayerDelta(outputs, whitened / whitened.norm())

        self.read_inputs(padded([ids]), self.layers, fit, stops_early=False)
        return {next(iter(one.layers)): one for one in found.values()}

    @property
    def first_inputs(self) -> list[str]:
        return list(self.inputs)[: int(DEPTH * len(self.inputs)) + 1]

    @cached_property
    def scanned_inputs(self) -> list[str]:
        """The first block's. Later ones cost too much for a whole vocabulary."""
        first = _block(next((one for one in self._tuned if _block(one) != one), ""))
        return [name for name in self.inputs if _block(name) == first]

    @torch.no_grad()
    def read_inputs(
        self, batch: Batch, names: Sequence[str], read: Callable[[str, torch.Tensor], None], *, stops_early: bool = True
    ) -> None:
        """Runs the base as far as the last of these layers, and calls `read` with each one's name and input."""

        def hook(name: str, _: object, inputs: Sequence[torch.Tensor]) -> None:
            # An expert sees only some of the tokens, and is left out.
            if inputs[0].shape[:-1].numel() == batch.inputs["input_ids"].numel():
                read(name, inputs[0])
            if stops_early and name == names[-1]:
                raise _LastInputReadError

        with ExitStack() as hooks, suppress(_LastInputReadError):
            for name in names:
                hooks.enter_context(self.base_layers[name].register_forward_pre_hook(partial(hook, name)))
            self.base.forward(batch.inputs, [0])

    def trained_texts(self, count: int) -> list[str]:
        """The tokens that training singled out, the clearest first."""
        top = self.token_scores.topk(min(count, self.model.size))
        return [self.model.vocabulary.decode([token]) for token in top.indices[top.values > 0].tolist()]

    @cached_property
    def token_scores(self) -> torch.Tensor:
        """How far each token lies in the first block's delta, in standard deviations, or all zeros.

        A delimiter is in every example, so it tends to lead, though it was never a target of the loss.
        """
        vocabulary, scores, names = self.model.vocabulary, torch.zeros(self.model.size), self.scanned_inputs
        if not names:
            return scores
        ids = [
            one
            for one in range(min(self.model.size, len(vocabulary.tokenizer)))
            if one < SCORED_TOKENS or one in vocabulary.control_ids
        ]
        Random(0).shuffle(ids)  # so that a token's context says nothing of it
        projections: dict[str, list[torch.Tensor]] = defaultdict(list)

        def read(name: str, states: torch.Tensor) -> None:
            shared = self.inputs[name]
            scaled = normalize(states.flatten(0, -2).float() * shared.whitening.scale, dim=-1)
            for each, layer in shared.layers.items():
                projections[each].append(scaled @ shared.whitening.of_scaled(layer.inputs[:, :4].T).T)

        rows = [ids[start : start + 32] for start in range(0, len(ids), 32)]
        for start in range(0, len(rows), 64):
            self.read_inputs(padded(rows[start : start + 64]), names, read)
        for parts in projections.values():
            along = torch.cat(parts)[: len(ids)].cpu()
            scores[ids] += torch.linalg.qr(along - along.mean(0)).Q.square().sum(-1)
        scores[ids] = (scores[ids] - scores[ids].mean()) / scores[ids].std()
        return scores.nan_to_num()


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
