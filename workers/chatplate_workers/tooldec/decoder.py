"""Answers requests with tool calls that are valid by construction."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from os.path import commonprefix

import torch

from chatplate.errors import InvalidInputError
from chatplate.tools.calls import Completion
from chatplate_workers.runtime.contexts import Feed, PackedContext, choose_context
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.runtime.packed_weights import PackedWeights
from chatplate_workers.tooldec.guide import Guide, Request
from chatplate_workers.tooldec.reply import Decoding, Reply

# Every token of a batch attends over all of its rows, so on a CPU small batches are the fastest.
BATCH_LIMITS = {"cpu": (16, 1200), "cuda": (64, 16_000)}  # rows, and prompt tokens that they do not share
REPLY_ROOM = 256  # tokens; with less left, the tools are described briefly
RETRIES = 4  # of a call that breaks a keyword which the grammar cannot enforce
GUESSING_ROWS = 2  # with more, a forward pass is no longer waiting on memory, and guesses cost their full price


@dataclass(frozen=True)
class _Prompted:
    request: Request
    text: str
    ids: list[int]


class ToolDecoder:
    def __init__(self, model: LanguageModel, template: str, *, spares_memory: bool = False) -> None:
        self._model = model
        self.guide = Guide(model.vocabulary, template, model.eos_ids, model.size)
        self._weights_in_use = nullcontext if spares_memory else PackedWeights(model).in_use
        self._context = choose_context(model)
        self._guessing_rows = 0 if spares_memory or not isinstance(self._context, PackedContext) else GUESSING_ROWS
        self._rows, self._tokens = BATCH_LIMITS.get(model.device.type, BATCH_LIMITS["cpu"])

    @property
    def context_length(self) -> int:
        return self._model.context_length

    @torch.inference_mode()
    def complete(
        self, requests: Sequence[Request], decoding: Decoding, progress: Callable[[float], None] = lambda _: None
    ) -> list[Completion]:
        prompted = list(map(self._prompt, requests))
        completions: dict[int, Completion] = {}
        waiting = sorted(range(len(prompted)), key=lambda index: prompted[index].ids)  # alike prompts together
        with self._weights_in_use():
            for attempt in range(RETRIES + 1):
                for index, completion in self._decode_all(prompted, waiting, decoding):
                    completions[index] = completion
                    progress(len(completions) / len(prompted))
                waiting = [
                    at for at in waiting if decoding.constrained and completions[at].finish_reason == "invalid_call"
                ]
                decoding = replace(
                    decoding, temperature=max(decoding.temperature, 1 + attempt / 2), seed=decoding.seed + 1
                )
        return [completions[index] for index in range(len(prompted))]

    def _prompt(self, request: Request) -> _Prompted:
        ids = self._model.vocabulary.encode(text := self.guide.prompt(request))
        if len(ids) + REPLY_ROOM > self.context_length:
            ids = self._model.vocabulary.encode(text := self.guide.prompt(request, brief=True))
        if len(ids) >= self.context_length:
            raise InvalidInputError(
                f"The prompt has {len(ids):,} tokens, and the model reads {self.context_length:,}. "
                "Give fewer tools or a shorter question.",
                code="prompt_too_long",
            )
        if not self._model.can_read(ids):
            raise InvalidInputError("The prompt holds a token that the weights lack. Check the template.")
        return _Prompted(request, text, ids)

    def _decode_all(
        self, prompted: Sequence[_Prompted], waiting: list[int], decoding: Decoding
    ) -> Iterator[tuple[int, Completion]]:
        while waiting:
            batch = waiting[: self._batch_size([prompted[index].ids for index in waiting[: self._rows]])]
            try:
                completions = self._decode([prompted[index] for index in batch], decoding)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self._rows = len(batch) // 2
            else:
                yield from zip(batch, completions, strict=True)
                waiting = waiting[len(batch) :]

    def _batch_size(self, prompts: Sequence[list[int]]) -> int:
        room = self._tokens
        for count in range(1, len(prompts)):
            room -= len(prompts[count]) - len(commonprefix(prompts[count - 1 : count + 1]))
            if room < 0:
                return count
        return len(prompts)

    def _decode(self, batch: Sequence[_Prompted], decoding: Decoding) -> list[Completion]:
        matchers = [self.guide.matcher(one.request, one.text) if decoding.constrained else None for one in batch]
        replies = [
            Reply(self.guide, one.ids, matcher, decoding, self.context_length)
            for one, matcher in zip(batch, matchers, strict=True)
        ]
        rows = [reply for reply in replies if reply.needs_logits]
        if rows:
            self._context.begin([reply.ids[: reply.start] for reply in rows])
        while active := [(row, reply) for row, reply in enumerate(rows) if reply.needs_logits]:
            may_guess = len(active) <= self._guessing_rows
            feeds = [Feed(row, *reply.next_feed(may_guess=may_guess)) for row, reply in active]
            if not all(self._model.can_read(feed.ids) for feed in feeds):
                raise InvalidInputError("The template's calls hold a token that the weights lack. Check the template.")
            for (_, reply), logits in zip(active, self._context.read(feeds), strict=True):
                reply.take(logits)
        return [
            self.guide.read(one.request, one.text, reply.text, finished=reply.finished).model_copy(
                update={"steps": reply.steps}
            )
            for one, reply in zip(batch, replies, strict=True)
        ]
