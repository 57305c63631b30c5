"""Greedy decoding, with or without a grammar."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import llguidance.hf
import torch
from llguidance import LLMatcher, LLTokenizer

from chatplate.errors import InvalidInputError, summarize
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.runtime.stops import Stop


@dataclass(frozen=True)
class Decoded:
    text: str  # without its stop
    finished: bool


class Decoder:
    def __init__(self, model: LanguageModel, stop: Stop) -> None:
        self._model = model
        self._stop_ids = model.eos_ids if stop.token_id is None else model.eos_ids | {stop.token_id}
        self._stop_text = stop.text if stop.token_id is None else ""
        self._prefix: list[int] = []
        self._prefix_cache: Any = None

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        tokenizer = self._model.vocabulary.tokenizer
        size = max(self._model.size, len(tokenizer))
        return llguidance.hf.from_tokenizer(tokenizer, n_vocab=size, eos_token=sorted(self._stop_ids) or None)

    @torch.inference_mode()
    def share_prefix(self, prefix: Sequence[int]) -> None:
        """Computes these tokens once, for every later prompt that starts with them."""
        if prefix and list(prefix) != self._prefix:
            self._prefix, self._prefix_cache = list(prefix), self._forward(prefix, None)[1]

    @torch.inference_mode()
    def decode(self, prompt: Sequence[int], grammar: str | None, limit: int) -> Decoded:
        matcher = LLMatcher(self._grammar_tokenizer, grammar, log_level=0) if grammar else None
        ids, cache, seen = list(prompt), None, 0
        if self._prefix_cache is not None and ids[:-1][: len(self._prefix)] == self._prefix:
            cache, seen = deepcopy(self._prefix_cache), len(self._prefix)
        end = min(len(prompt) + limit, self._model.context_length)
        while True:
            if matcher:
                # Forced tokens need no prediction, so they join the next forward pass.
                ids += _consume(matcher, matcher.compute_ff_tokens())
            text = self._model.vocabulary.decode(ids[len(prompt) :])
            if matcher and matcher.is_stopped():
                return Decoded(text, finished=True)
            # Inside a call, the grammar alone says when it ends: an argument may hold any text.
            if self._stop_text and self._stop_text in text and (not matcher or matcher.is_accepting()):
                return Decoded(text.partition(self._stop_text)[0], finished=True)
            if len(ids) >= end:
                return Decoded(text, finished=False)
            logits, cache = self._forward(ids[seen:], cache)
            seen = 0 if cache is None else len(ids)
            if matcher:
                allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
                logits = logits.masked_fill(allowed[: len(logits)].to(logits.device) == 0, -torch.inf)
            token = int(logits.argmax())
            if token in self._stop_ids and not (matcher and matcher.is_error()):
                return Decoded(text, finished=True)
            ids += _consume(matcher, [token]) if matcher else [token]

    def _forward(self, ids: Sequence[int], cache: Any) -> tuple[torch.Tensor, Any]:
        if cache is not None and len(ids) > 1 and any(cache.is_linear):  # a recurrent state takes one at a time
            for token in ids[:-1]:
                cache = self._forward([token], cache)[1]
            ids = ids[-1:]
        network = self._model.network
        inputs = torch.tensor([ids], device=self._model.device)
        with network.get_output_embeddings().register_forward_pre_hook(lambda _, states: states[0][:, -1:]):
            output = network(input_ids=inputs, cache=cache, use_cache=True)
        return output.logits[0, -1], output.get("cache")


def _consume(matcher: LLMatcher, tokens: list[int]) -> list[int]:
    if tokens:
        matcher.consume_tokens(tokens)
    if matcher.is_error():
        cause = summarize(ValueError(matcher.get_error()))
        raise InvalidInputError(f"The grammar failed: {cause}. Simplify the tools' schemas.", code="invalid_tools")
    return tokens
