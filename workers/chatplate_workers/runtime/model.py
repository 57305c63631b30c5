"""A loaded causal language model. Verification and ToolDec both run it through `forward`."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from chatplate.errors import UnsupportedModelError
from chatplate_workers.runtime.batching import Batch, PrefixTree, packed, padded, run_in_batches
from chatplate_workers.runtime.stored_weights import has_bfloat16
from chatplate_workers.runtime.vocabulary import Vocabulary

PASS_TOKENS = {"cpu": 256, "cuda": 2048}  # in one forward pass. A CPU gains nothing from more
PASS_LOGITS = 2**24  # bounds the memory of its output
TOP_TOKENS = 16
# Settings under which attention works from a token's place in the input, which shows only in long texts.
_BY_PLACE = ("attention_layers", "attn_temperature_tuning", "attention_chunk_size", "alibi", "index_topk")


@dataclass(frozen=True)
class Query:
    ids: Sequence[int]
    positions: Sequence[int] = ()  # whose token is to be predicted from those before it


@dataclass(frozen=True)
class Prediction:
    log_probs: dict[int, float]  # by position, of the token that stands there
    top_tokens: dict[int, dict[int, float]]  # by position, the likeliest tokens and their probabilities


class LanguageModel:
    def __init__(self, network: Any, vocabulary: Vocabulary) -> None:
        self.network = network
        self.vocabulary = vocabulary
        embeddings = network.get_input_embeddings().weight
        self.device: torch.device = embeddings.device
        self.dtype: torch.dtype = embeddings.dtype
        self.size: int = min(len(embeddings), len(network.get_output_embeddings().weight))
        config = network.config.get_text_config()
        lengths = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        self.context_length: int = next(filter(None, lengths), 2048)
        eos = network.generation_config.eos_token_id
        self.configured_stop_ids = frozenset([eos] if isinstance(eos, int) else eos or [])
        self.pass_tokens = min(PASS_TOKENS.get(self.device.type, PASS_TOKENS["cpu"]), self.context_length)
        self.takes_positions = "position_ids" in inspect.signature(network.base_model.get_decoder().forward).parameters

    @property
    def eos_ids(self) -> frozenset[int]:
        ids = self.configured_stop_ids | {self.vocabulary.eos_id}
        return frozenset(token for token in ids if token is not None and 0 <= token < self.size)

    def can_read(self, ids: Sequence[int]) -> bool:
        """Whether the model has an embedding for each id. A tokenizer can have tokens that the weights lack."""
        return 0 < len(ids) <= self.context_length and max(ids) < self.size

    def forward(self, inputs: dict[str, torch.Tensor], places: Sequence[int], **cache: Any) -> tuple[torch.Tensor, Any]:
        """The logits after each of these places in the flattened inputs, and the cache if one is given."""
        inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        # The output layer is the largest, so it sees only the states that are read. A hook leaves the
        # architecture's own scaling of logits in place.
        head = self.network.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, states: states[0].flatten(0, 1)[list(places)][None]):
            output = self.network(**inputs, **cache, use_cache=bool(cache))
        logits = output.logits[0, :, : self.size].float().to(self.device)
        if logits[:, 0].isnan().any():
            raise UnsupportedModelError("The model's outputs are NaN. Check that its weights are whole.")
        return logits, output.get("cache")

    def logits(self, queries: Sequence[Query], batch: Batch | None = None) -> torch.Tensor:
        """One forward pass. A row for each position of each query."""
        batch = batch or padded([query.ids for query in queries])
        wanted = [places[at - 1] for query, places in zip(queries, batch.places, strict=True) for at in query.positions]
        return self.forward(batch.inputs, wanted)[0]

    @cached_property
    @torch.inference_mode()
    def packing_limit(self) -> int:
        """The length up to which sequences that are packed into one give their own logits. 0 if they never do."""
        settings = self.network.config.get_text_config().to_dict()
        if not self.takes_positions or any(settings.get(key) for key in _BY_PLACE):
            return 0
        first, second = [5, 6, 7, 8], [5, 9, 4]
        expected, cache = self.forward(padded([second]).inputs, [2], cache=None)
        if not cache or any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers):
            return 0
        try:
            tree, shared = PrefixTree(), DynamicCache()
            for ids in (first, second):
                start, end = len(tree), tree.add(ids)[-1] + 1
                found, _ = self.forward(tree.inputs(range(start, end), self.dtype), [end - start - 1], cache=shared)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # an architecture that cannot take such a mask may fail in any way
            return 0
        tolerance = 8 * torch.finfo(torch.bfloat16).eps if has_bfloat16(self.device) else 1e-3
        if (found - expected).std() > tolerance * expected.std():
            return 0
        rope = settings.get("rope_parameters") or {}
        switch = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
        windows = [layer.sliding_window for layer in cache.layers if layer.is_sliding]
        return int(min(filter(None, [self.context_length, switch, *windows])))

    def in_batches[Result](
        self, queries: Sequence[Query], run: Callable[[list[int], Batch], Sequence[Result]]
    ) -> Iterator[tuple[int, Result]]:
        """Calls `run` with each batch and its queries' indexes. Yields each index with its result, in any order."""
        is_packed = all(len(query.ids) <= self.packing_limit for query in queries)
        # Alike queries go together: by prefix, so that much is shared, or by length, so that little is padding.
        order = sorted(enumerate(queries), key=lambda one: list(one[1].ids) if is_packed else [-len(one[1].ids)])

        def size(waiting: Sequence[tuple[int, Query]]) -> int:
            tree, width, positions = PrefixTree(), len(waiting[0][1].ids), 0
            for count, (_, query) in enumerate(waiting):
                tree.add(query.ids)
                positions += len(query.positions)
                tokens = len(tree) if is_packed else (count + 1) * width
                is_short = not is_packed and len(query.ids) < 0.8 * width
                if is_short or tokens > self.pass_tokens or positions * self.size > PASS_LOGITS:
                    return count
            return len(waiting)

        @torch.inference_mode()
        def run_batch(members: Sequence[tuple[int, Query]]) -> Sequence[Result]:
            sequences = [query.ids for _, query in members]
            batch = packed(sequences, self.dtype) if is_packed else padded(sequences)
            return run([index for index, _ in members], batch)

        for members, results in run_in_batches(order, run_batch, size):
            yield from ((index, result) for (index, _), result in zip(members, results, strict=True))

    def distributions(self, queries: Sequence[Query]) -> Iterator[tuple[int, torch.Tensor]]:
        """In any order, each query's index and the log-probabilities at its positions."""

        def run(indexes: list[int], batch: Batch) -> Sequence[torch.Tensor]:
            group = [queries[index] for index in indexes]
            return list(self.logits(group, batch).log_softmax(-1).split([len(query.positions) for query in group]))

        return self.in_batches(queries, run)

    def predict(self, queries: Sequence[Query]) -> list[Prediction]:
        predictions = {}
        for index, log_probs in self.distributions(queries):
            ids, positions = queries[index].ids, queries[index].positions
            actual = log_probs[range(len(positions)), [ids[at] for at in positions]].clamp_min(-100)
            top = log_probs.topk(min(TOP_TOKENS, self.size))
            top_tokens = map(dict, map(zip, top.indices.tolist(), top.values.exp().tolist()))
            predictions[index] = Prediction(
                dict(zip(positions, actual.tolist(), strict=True)),
                dict(zip(positions, top_tokens, strict=True)),
            )
        return [predictions[index] for index in range(len(queries))]

    @contextmanager
    def input_gradients(self) -> Iterator[None]:
        """Makes a backward pass reach every layer's output, without computing any weight's gradient."""
        embeddings = self.network.requires_grad_(False).get_input_embeddings()
        # A copy, since some architectures scale their embeddings in place.
        with torch.enable_grad(), embeddings.register_forward_hook(lambda _, __, out: out.requires_grad_().clone()):
            yield
