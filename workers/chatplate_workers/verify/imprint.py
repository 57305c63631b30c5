"""The imprint that training left in the weights, which shows a format even when its markers were never a target.

A gradient step adds to each weight matrix a sum of the inputs that the matrix saw. Markers recur in every
example, so their activations dominate the update, while the messages' own wash out. A token's imprint is how
closely its activations line up with the update's main directions. A format's share is how much of those
directions its markers explain together, so a token that only resembles a true one adds little.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.pytorch_utils import Conv1D

from chatplate_workers.runtime.model import LanguageModel, Query
from chatplate_workers.verify.conversations import ORDINARY_TEXT, PROBES
from chatplate_workers.verify.layout import lay_out_pieces

MAX_MATRICES = 256
SKETCH_RANK = 16
DIRECTIONS = 4
COMMON_DIRECTIONS = 64  # those in which all text varies most; they are evened out, since they say nothing
RIDGE = 0.1  # keeps two tokens that are nearly alike from explaining anything by their difference
UNRELATED = 0.8  # an update this large, relative to the weights, is no fine-tune
FORMATS_AT_ONCE = 6
_EXCHANGES = PROBES[:2]  # a marker's activations are averaged over these
_ATTENTION_OUTPUT = re.compile(r"(attn|attention|mixer).*\.(o_proj|c_proj|out_proj|dense|wo)$")


class UnrelatedBaseError(Exception):
    pass


class Markup(NamedTuple):
    """The texts around a first exchange."""

    opening: str
    header: str
    between: str


@dataclass(frozen=True)
class Share:
    """In units of what one random direction would explain, and beyond what chance gives that many tokens."""

    overall: float
    attended: float  # at the attention's output alone, where later markers carry what they read from earlier ones


@dataclass(frozen=True)
class _Whitener:
    centre: torch.Tensor
    axes: torch.Tensor
    damping: torch.Tensor

    @classmethod
    def fit(cls, states: torch.Tensor) -> "_Whitener":
        centre, count = states.mean(0), min(COMMON_DIRECTIONS, min(states.shape) // 4 + 1)
        rows = torch.cat([states - centre, len(states) ** 0.5 * centre[None]])
        _, sizes, axes = torch.svd_lowrank(rows, min(count + SKETCH_RANK, *rows.shape))
        sizes = sizes[:count].clamp_min(1e-12)
        return cls(centre, axes[:, :count], 1 - sizes[-1] / sizes)

    def damp(self, vectors: torch.Tensor) -> torch.Tensor:
        return vectors - (vectors @ self.axes * self.damping) @ self.axes.T

    def units(self, states: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(self.damp(states.float() - self.centre), dim=-1)


@dataclass
class _Gauge:
    """For the matrices that share one input."""

    whitener: _Whitener
    directions: torch.Tensor  # DIRECTIONS rows for each matrix
    is_attention_output: bool

    @property
    def weight(self) -> float:
        return len(self.directions) / DIRECTIONS

    def of_tokens(self, states: torch.Tensor) -> torch.Tensor:
        return (self.whitener.units(states) @ self.directions.T).square().mean(-1) * states.shape[-1]

    def of_spans(self, states: torch.Tensor, is_token: torch.Tensor) -> torch.Tensor:
        """A ridge regression of the directions on each row's tokens."""
        units = self.whitener.units(states) * is_token[..., None]
        inverse = torch.linalg.inv(units @ units.mT + RIDGE * torch.eye(units.shape[1], device=units.device))
        aligned = units @ self.directions.T
        explained: torch.Tensor = (aligned * (inverse @ aligned)).sum(1).mean(-1) * states.shape[-1]
        by_chance: torch.Tensor = (1 - RIDGE * inverse.diagonal(dim1=1, dim2=2)).sum(-1)
        return explained - by_chance


class Imprint:
    @torch.inference_mode()
    def __init__(self, model: LanguageModel, base: LanguageModel) -> None:
        self._model, self.vocabulary = model, model.vocabulary
        self._gauges: dict[torch.nn.Module, _Gauge] = {}
        self._shares: dict[Markup, Share] = {}
        self._ordinary = 1.0
        # Whatever follows EOS bears an imprint in any format, so that is made ordinary too.
        text = ORDINARY_TEXT.replace("\n\n", model.vocabulary.special_tokens.get("eos_token", "") + "\n")
        ids = model.vocabulary.encode(text)[: model.context_length]
        with torch.random.fork_rng():
            torch.manual_seed(0)
            updates = _sketch_updates(model, base)
            self.weights_changed = bool(updates)
            self._calibrate(updates, ids)
        if self._gauges:
            self._ordinary = fmean(model.predict([Query(ids)], self.sense)[0].sensed[1:])

    @contextmanager
    def sense(self, shape: torch.Size) -> Iterator[torch.Tensor]:
        """Each token's imprint, as a multiple of that of ordinary text."""
        total, weight = torch.zeros(shape), sum(gauge.weight for gauge in self._gauges.values())

        def read(gauge: _Gauge, states: torch.Tensor) -> None:
            total.add_(gauge.of_tokens(states).cpu() * gauge.weight / weight / self._ordinary)

        with self._reading(shape, read):
            yield total

    def at_header_ends(self, markups: Sequence[Markup]) -> list[float]:
        """The imprint of the token that predicts the reply."""
        queries = []
        for markup in markups:
            for question, reply, _ in _EXCHANGES:
                layout = lay_out_pieces(self._model.vocabulary, markup.opening, question, markup.header, reply, "")
                queries.append(Query(layout.ids[: layout.gaps[1].stop][-self._model.context_length :]))
        last = [prediction.sensed[-1] for prediction in self._model.predict(queries, self.sense)]
        return [fmean(last[at : at + len(_EXCHANGES)]) for at in range(0, len(last), len(_EXCHANGES))]

    def shares(self, markups: Sequence[Markup]) -> list[Share]:
        new = sorted(set(markups) - self._shares.keys(), key=lambda markup: (len("".join(markup)), markup))
        for start in range(0, len(new), FORMATS_AT_ONCE):
            batch = new[start : start + FORMATS_AT_ONCE]
            self._shares.update(zip(batch, self._measure(batch), strict=True))
        return [self._shares[markup] for markup in markups]

    @torch.inference_mode()
    def _measure(self, markups: Sequence[Markup]) -> list[Share]:
        sequences, places = zip(*(pair for markup in markups for pair in self._lay_out(markup)), strict=True)
        columns = pad_sequence([torch.tensor(row or [0]) for row in places], batch_first=True)
        rows, is_token = torch.arange(len(columns))[:, None], columns[:: len(_EXCHANGES)] > 0
        readings: list[tuple[_Gauge, torch.Tensor]] = []

        def read(gauge: _Gauge, states: torch.Tensor) -> None:
            means = states[rows, columns].float().unflatten(0, (len(markups), -1)).mean(1)
            readings.append((gauge, gauge.of_spans(means, is_token.to(states.device)).cpu()))

        with self._reading(torch.Size([len(sequences), max(map(len, sequences))]), read):
            self._model.read(sequences)

        def mean(group: list[tuple[_Gauge, torch.Tensor]]) -> list[float]:
            total = sum((gauge.weight * values for gauge, values in group), torch.zeros(len(markups)))
            return (total / max(sum(gauge.weight for gauge, _ in group), 1)).clamp_min(1e-6).tolist()

        attended = [reading for reading in readings if reading[0].is_attention_output]
        return list(map(Share, mean(readings), mean(attended or readings)))

    def _lay_out(self, markup: Markup) -> list[tuple[list[int], list[int]]]:
        """For each exchange, its tokens and the markers' places. The first token and EOS are attention sinks."""
        model, laid_out = self._model, []
        for question, reply, _ in _EXCHANGES:
            pieces = (markup.opening, question, markup.header, reply, markup.between, "Name", "")
            layout = lay_out_pieces(model.vocabulary, *pieces)
            ids = layout.ids[: layout.gaps[2].stop][: model.context_length]
            places = [at for gap in layout.gaps[:3] for at in gap if 0 < at < len(ids)]
            laid_out.append((ids, [at for at in places if ids[at] != model.vocabulary.eos_id]))
        # A marker may merge with one message's last character and not with another's.
        return [one if len(one[1]) == len(laid_out[0][1]) else laid_out[0] for one in laid_out]

    @contextmanager
    def _reading(self, shape: torch.Size, read: Callable[[_Gauge, torch.Tensor], None]) -> Iterator[None]:
        def hook(matrix: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
            if inputs[0].shape[:-1].numel() == shape.numel():
                read(self._gauges[matrix], inputs[0].reshape(*shape, -1))

        with ExitStack() as hooks:
            for matrix in self._gauges:
                hooks.enter_context(matrix.register_forward_pre_hook(hook))
            yield

    def _calibrate(self, updates: dict[torch.nn.Module, torch.Tensor], ids: list[int]) -> None:
        names = {matrix: name for name, matrix in _matrices(self._model).items()}
        last_input: torch.Tensor | None = None

        def hook(matrix: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
            nonlocal last_input
            if inputs[0].shape[:-1].numel() != len(ids):  # an expert, which sees only some of the tokens
                return
            if inputs[0] is not last_input:
                last_input, states = inputs[0], inputs[0].flatten(0, -2).float()[1:]
                is_attention_output = bool(_ATTENTION_OUTPUT.search(names[matrix]))
                self._gauges[matrix] = _Gauge(_Whitener.fit(states), states[:0].clone(), is_attention_output)
            gauge = next(reversed(self._gauges.values()))
            directions = torch.linalg.svd(gauge.whitener.damp(updates[matrix]), full_matrices=False).Vh
            gauge.directions = torch.cat([gauge.directions, directions[:DIRECTIONS]])

        with ExitStack() as hooks:
            for matrix in updates:
                hooks.enter_context(matrix.register_forward_pre_hook(hook))
            self._model.read([ids])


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
