"""The imprint that training left in the weights, which shows a format even when its markers were never a target.

A gradient step adds to each weight matrix a sum of the inputs that the matrix saw. Markers recur in every
example, so their activations dominate the update, while the messages' own wash out. A token's imprint is how
closely its activations line up with the update's main directions.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from chatplate_workers.runtime.model import LanguageModel, Query
from chatplate_workers.verify.conversations import ORDINARY_TEXT

MAX_MATRICES = 256
SKETCH_RANK = 16
DIRECTIONS = 4
COMMON_DIRECTIONS = 8  # those in which all text varies most; they are damped, since they say nothing
UNRELATED = 0.8  # an update this large, relative to the weights, is no fine-tune


class UnrelatedBaseError(Exception):
    pass


@dataclass(frozen=True)
class _Gauge:
    centre: torch.Tensor
    common: torch.Tensor
    directions: torch.Tensor

    def read(self, inputs: torch.Tensor) -> torch.Tensor:
        """1 on average for a random direction."""
        own = _damp(inputs.float() - self.centre, self.common)
        return (own @ self.directions.T).square().mean(-1) / own.square().mean(-1).clamp_min(1e-12)


class Imprint:
    @torch.inference_mode()
    def __init__(self, model: LanguageModel, base: LanguageModel) -> None:
        self._gauges: dict[torch.nn.Module, _Gauge] = {}
        self._ordinary = 1.0
        with torch.random.fork_rng():
            torch.manual_seed(0)
            updates = _sketch_updates(model, base)
            self.weights_changed = bool(updates)
            ids = model.vocabulary.encode(ORDINARY_TEXT)[: model.context_length]
            with ExitStack() as hooks:
                for matrix, update in updates.items():
                    hooks.enter_context(matrix.register_forward_pre_hook(partial(self._calibrate, update, len(ids))))
                model.predict([Query(ids)])
        if self._gauges:
            self._ordinary = fmean(model.predict([Query(ids)], self.sense)[0].sensed[1:])

    @contextmanager
    def sense(self, shape: torch.Size) -> Iterator[torch.Tensor]:
        total = torch.zeros(shape)
        readings: list[torch.Tensor] = []

        def read(matrix: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
            if inputs[0].shape[:-1].numel() == shape.numel():
                readings.append(self._gauges[matrix].read(inputs[0]).view(shape))

        with ExitStack() as hooks:
            for matrix in self._gauges:
                hooks.enter_context(matrix.register_forward_pre_hook(read))
            yield total
        for reading in readings:
            total += reading.cpu() / len(readings) / self._ordinary

    def _calibrate(self, update: torch.Tensor, length: int, matrix: torch.nn.Module, inputs: Any) -> None:
        states = inputs[0].flatten(0, -2).float()
        if len(states) != length:  # an expert, which sees only some of the tokens
            return
        states = states[1:]  # the first position is an attention sink, unlike any other
        centre = states.mean(0)
        _, sizes, axes = torch.svd_lowrank(torch.cat([states - centre, 10 * centre[None]]), SKETCH_RANK, niter=1)
        sizes = sizes[:COMMON_DIRECTIONS].clamp_min(1e-12)
        common = axes[:, :COMMON_DIRECTIONS] * (1 - (sizes[-1] / sizes).square()).sqrt()
        directions = torch.linalg.svd(_damp(update, common), full_matrices=False).Vh[:DIRECTIONS]
        self._gauges[matrix] = _Gauge(centre, common, directions)


def _damp(vectors: torch.Tensor, common: torch.Tensor) -> torch.Tensor:
    return vectors - vectors @ common @ common.T


def _matrices(model: LanguageModel) -> dict[str, Any]:
    modules = model.network.base_model.named_modules()
    return {name: module for name, module in modules if isinstance(module, torch.nn.Linear | Conv1D)}


def _sketch_updates(model: LanguageModel, base: LanguageModel) -> dict[torch.nn.Module, torch.Tensor]:
    """For each matrix that training changed, the main input directions of the change, scaled by their size."""
    tuned, original = _matrices(model), _matrices(base)
    if {name: matrix.weight.shape for name, matrix in tuned.items()} != {
        name: matrix.weight.shape for name, matrix in original.items()
    }:
        raise UnrelatedBaseError
    names = [name for name in tuned if ".experts." not in name]
    sketches, sizes = {}, [0.0]
    for index in torch.randperm(len(names)).tolist()[:MAX_MATRICES]:
        matrix = tuned[names[index]]
        update = _update(matrix.weight, original[names[index]].weight)
        if size := float(update.norm() / matrix.weight.float().norm().clamp_min(1e-12)):
            _, strengths, axes = torch.svd_lowrank(update.T if isinstance(matrix, Conv1D) else update, SKETCH_RANK)
            sketches[matrix] = axes.T * strengths[:, None]
            sizes.append(size)
    if sorted(sizes)[len(sizes) // 2] > UNRELATED:
        raise UnrelatedBaseError
    return sketches


def _update(tuned: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    # Saving at a lower precision changes every weight a little. Round the original as the other was rounded.
    row = tuned[0]
    stored = next((kind for kind in (torch.bfloat16, torch.float16) if row.to(kind).eq(row).all()), tuned.dtype)
    return tuned.float() - original.to(tuned.device, stored).float()
