"""A loaded causal language model, and the two things that we ask of it: to predict and to write."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from chatplate.errors import UnsupportedModelError
from chatplate_workers.runtime.vocabulary import Vocabulary

BATCH_TOKENS = 1024  # bounds the memory of one forward pass
BATCH_POSITIONS = 256  # and of its logits
TOP_TOKENS = 16

# Given a batch's shape, it yields a tensor of that shape, and fills it while the forward pass runs.
Sensor = Callable[[torch.Size], AbstractContextManager[torch.Tensor]]


@dataclass(frozen=True)
class Query:
    ids: Sequence[int]
    positions: Sequence[int] = ()  # whose token is to be predicted from those before it


@dataclass(frozen=True)
class Prediction:
    log_probs: dict[int, float]  # by position, of the token that stands there
    favourites: dict[int, dict[int, float]]  # by position, the likeliest tokens and their probabilities
    sensed: list[float]  # the sensor's reading at each token


class LanguageModel:
    def __init__(self, network: Any, vocabulary: Vocabulary) -> None:
        self.network = network
        self.vocabulary = vocabulary
        self.device: torch.device = network.device
        self.size: int = network.get_output_embeddings().weight.shape[0]
        config = network.config.get_text_config()
        self.context_length: int = getattr(config, "max_position_embeddings", None) or 2048
        eos = network.generation_config.eos_token_id
        self.configured_stop_ids = frozenset([eos] if isinstance(eos, int) else eos or [])
        # A checkpoint's own sampling settings and penalties must not colour the evidence.
        network.generation_config = GenerationConfig()
        self._batch_tokens = BATCH_TOKENS

    @property
    def eos_ids(self) -> frozenset[int]:
        ids = self.configured_stop_ids | {self.vocabulary.eos_id}
        return frozenset(token for token in ids if token is not None and 0 <= token < self.size)

    def can_read(self, ids: Sequence[int]) -> bool:
        """A tokenizer can hold tokens that the weights were never resized for."""
        return 0 < len(ids) <= self.context_length and max(ids) < self.size

    def predict(self, queries: Sequence[Query], sensor: Sensor | None = None) -> list[Prediction]:
        results: dict[int, Prediction] = {}
        while waiting := [index for index in range(len(queries)) if index not in results]:
            for batch in self._batches(queries, waiting):
                try:
                    predictions = self._predict_batch([queries[index] for index in batch], sensor)
                except torch.OutOfMemoryError:
                    if len(batch) == 1:
                        raise
                    self._batch_tokens = len(batch) * len(queries[batch[0]].ids) // 2
                    break
                results.update(zip(batch, predictions, strict=True))
        return [results[index] for index in range(len(queries))]

    @torch.inference_mode()
    def next_token_probabilities(self, prompts: Sequence[Sequence[int]]) -> torch.Tensor:
        return self.logits([Query(ids, [len(ids)]) for ids in prompts]).softmax(-1)

    def logits(self, queries: Sequence[Query]) -> torch.Tensor:
        """One forward pass. A row for each position of each query."""
        rows = [row for row, query in enumerate(queries) for _ in query.positions]
        columns = [position - 1 for query in queries for position in query.positions]
        inputs = self._pad([query.ids for query in queries], "right")
        # The output layer is the largest, so it sees only the states that are read. A hook leaves the
        # architecture's own scaling of logits in place.
        head = self.network.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, states: states[0][rows, columns][None]):
            logits: torch.Tensor = self.network(**inputs, use_cache=False).logits[0].float()
        if logits[:, 0].isnan().any():
            raise UnsupportedModelError("The model's outputs are NaN. Check that its weights are whole.")
        return logits

    @contextmanager
    def input_gradients(self) -> Iterator[None]:
        """A backward pass then reaches every layer's output, and computes no weight's gradient."""
        embeddings = self.network.requires_grad_(False).get_input_embeddings()
        # A copy, since some architectures scale their embeddings in place.
        with torch.enable_grad(), embeddings.register_forward_hook(lambda _, __, out: out.requires_grad_().clone()):
            yield

    @torch.no_grad()
    def take_new_tokens(self, tuned: "LanguageModel") -> None:
        """Grows a base model's embeddings by the tokens that a fine-tune added."""
        if tuned.size > self.size:
            self.network.resize_token_embeddings(tuned.size, mean_resizing=False)
            for part in ("get_input_embeddings", "get_output_embeddings"):
                ours, theirs = (getattr(model.network, part)().weight for model in (self, tuned))
                ours[self.size :] = theirs[self.size : tuned.size]
            self.size = tuned.size

    def _batches(self, queries: Sequence[Query], indices: list[int]) -> Iterator[list[int]]:
        """Queries of like length go together, so that little is padding."""
        batch: list[int] = []
        for index in sorted(indices, key=lambda index: -len(queries[index].ids)):
            width = len(queries[batch[0]].ids) if batch else 0
            positions = sum(len(queries[member].positions) for member in [*batch, index])
            is_full = (len(batch) + 1) * width > self._batch_tokens or positions > BATCH_POSITIONS
            if batch and (is_full or len(queries[index].ids) < 0.8 * width):
                yield batch
                batch = []
            batch.append(index)
        yield batch

    @torch.inference_mode()
    def _predict_batch(self, queries: Sequence[Query], sensor: Sensor | None) -> list[Prediction]:
        shape = torch.Size([len(queries), max(len(query.ids) for query in queries)])
        with sensor(shape) if sensor else nullcontext() as sensed:
            log_probs = self.logits(queries).log_softmax(-1)
        predictions = []
        parts = log_probs.split([len(query.positions) for query in queries])
        for row, (query, part) in enumerate(zip(queries, parts, strict=True)):
            actual = part[range(len(part)), [query.ids[position] for position in query.positions]]
            top = part.topk(min(TOP_TOKENS, self.size))
            favourites = map(dict, map(zip, top.indices.tolist(), top.values.exp().tolist()))
            predictions.append(
                Prediction(
                    dict(zip(query.positions, actual.clamp_min(-100).tolist(), strict=True)),
                    dict(zip(query.positions, favourites, strict=True)),
                    [] if sensed is None else sensed[row, : len(query.ids)].tolist(),
                )
            )
        return predictions

    @torch.inference_mode()
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        is_done: Callable[[int, list[int]], bool],
        limit: int,
        steer: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> list[list[int]]:
        """Greedy continuations, each until `is_done(row, its tokens)`. `steer` may replace a step's logits."""
        inputs = self._pad(prompts, "left")
        width = inputs["input_ids"].shape[1]
        finished: dict[int, list[int]] = {}

        def check(ids: torch.Tensor, _scores: object, **_: object) -> torch.Tensor:
            for row, written in enumerate(ids[:, width:].tolist()):
                if row not in finished and is_done(row, written):
                    finished[row] = written
            return torch.tensor([row in finished for row in range(len(ids))], device=ids.device)

        steps = max(1, min(limit, self.context_length - width))
        output = self.network.generate(
            **inputs,
            generation_config=GenerationConfig(do_sample=False, max_new_tokens=steps, pad_token_id=0),
            stopping_criteria=[check],
            logits_processor=[lambda _ids, logits: steer(logits)] if steer else [],
        )
        return [finished.get(row, written) for row, written in enumerate(output[:, width:].tolist())]

    def _pad(self, sequences: Sequence[Sequence[int]], side: str) -> dict[str, torch.Tensor]:
        rows = [torch.tensor(ids) for ids in sequences]
        columns = {"input_ids": rows, "attention_mask": [torch.ones_like(row) for row in rows]}
        return {
            name: pad_sequence(values, batch_first=True, padding_side=side).to(self.device)
            for name, values in columns.items()
        }
