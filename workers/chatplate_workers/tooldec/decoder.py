"""Answers requests with tool calls that are valid by construction."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Self

import torch

from chatplate.errors import InvalidInputError
from chatplate.prefixes import common_prefix_length
from chatplate.tools.calls import Completion
from chatplate.tools.requests import ToolRequest
from chatplate_workers.runtime.batching import run_in_batches
from chatplate_workers.runtime.contexts import Context, Feed, PackedContext, choose_context
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.runtime.packed_weights import PackedWeights
from chatplate_workers.tooldec import auto
from chatplate_workers.tooldec.guide import Guide
from chatplate_workers.tooldec.reply import Decoding, Reply

# Every token of a batch attends over all of its rows, so on a CPU small batches are the fastest.
BATCH_LIMITS = {"cpu": (16, 1200), "cuda": (64, 16_000)}  # rows, and prompt tokens that they do not share
REPLY_ROOM = 256  # tokens; with less left, the tools are described briefly, or fewer are listed
RETRIES = 4  # of a call that breaks a keyword which the grammar cannot enforce
LOOKUP_ROWS = 2  # with more, a forward pass is no longer waiting on memory, and drafts cost their full price

Progress = Callable[[float], None]


@dataclass(frozen=True)
class Prompt:
    request: ToolRequest
    text: str
    ids: list[int]
    expected: Sequence[int] = ()  # a likely reply, which is checked in one pass in place of being generated


class ToolDecoder:
    def __init__(self, model: LanguageModel, template: str, *, spares_memory: bool = False) -> None:
        self._model = model
        self.guide = Guide(model.vocabulary, template, model.eos_ids, model.size)
        self._weights_in_use = nullcontext if spares_memory else PackedWeights(model).in_use
        self._contexts: dict[type, Context] = {}  # kept, with their caches, from one batch to the next
        self._rows, self._tokens = BATCH_LIMITS.get(model.device.type, BATCH_LIMITS["cpu"])

    def under(self, template: str, *, native: bool = True) -> Self:
        """The same model and key-value cache, with another template."""
        other = copy(self)
        vars(other).pop("openings", None)
        other.guide = Guide(self._model.vocabulary, template, self._model.eos_ids, self._model.size, native=native)
        return other

    @property
    def context_length(self) -> int:
        return self._model.context_length

    def complete(
        self, requests: Sequence[ToolRequest], decoding: Decoding, progress: Progress = lambda _: None
    ) -> list[Completion]:
        may_need_help = decoding.constrained and not self.guide.prompts.is_native
        helped = [at for at, one in enumerate(requests) if may_need_help and one.choice == "auto" and one.offered]
        if not helped or auto.knows_when_to_call(self.openings):
            return self._valid(list(map(self.prompt, requests)), decoding, progress)
        # After a result, such a model would only repeat its call.
        asked = [at for at in helped if requests[at].history[-1]["role"] == "user"]
        forced = self.force_calls([requests[at] for at in asked], decoding, lambda done: progress(done / 2))
        done = {
            at: one if decoding.explain else one.model_copy(update={"steps": []})
            for at, one in zip(asked, forced, strict=True)
            if one.tool_calls and auto.is_needed(auto.call_features(requests[at], one, fmean(self.openings)))
        }
        rest = {at: one for at, one in enumerate(requests) if at not in done}
        rest |= {at: replace(requests[at], choice="none") for at in rest.keys() & helped}
        answers = self._valid(list(map(self.prompt, rest.values())), decoding, lambda done: progress((1 + done) / 2))
        done.update(zip(rest, answers, strict=True))
        return [done[at] for at in range(len(requests))]

    def force_calls(
        self, requests: Sequence[ToolRequest], decoding: Decoding, progress: Progress = lambda _: None
    ) -> list[Completion]:
        """Decodes a call for each request: the prompt leaves the model a choice, and the grammar does not."""
        prompts = map(self.prompt, requests)
        forced = [replace(one, request=replace(one.request, choice="required")) for one in prompts]
        return self._valid(forced, replace(decoding, explain=True), progress)

    @cached_property
    def openings(self) -> list[float]:
        """The log-probability that the model starts a call, for questions that need one and some that do not."""
        probes = self.force_calls([*auto.NEEDING_A_CALL, *auto.NEEDING_NONE], Decoding(max_new_tokens=1))
        return [one.steps[0].log_probability for one in probes]

    def _valid(self, prompts: Sequence[Prompt], decoding: Decoding, progress: Progress) -> list[Completion]:
        """Tries again where a call breaks a keyword that the grammar cannot enforce."""
        completions = self.decode(prompts, decoding, progress)
        for attempt in range(RETRIES if decoding.constrained else 0):
            failed = [at for at, one in enumerate(completions) if one.finish_reason == "invalid_call"]
            decoding = replace(decoding, temperature=max(decoding.temperature, 1 + attempt / 2), seed=decoding.seed + 1)
            for at, completion in zip(failed, self.decode([prompts[at] for at in failed], decoding), strict=True):
                completions[at] = completion
        return completions

    def prompt(self, request: ToolRequest) -> Prompt:
        """Builds a request's prompt. If the context is short, it describes the tools briefly, and then lists fewer."""
        for brief in (False, True):
            text = self.guide.prompts.prompt(request, brief=brief)
            if len(self._model.vocabulary.encode(text)) + REPLY_ROOM <= self.context_length:
                break
        else:
            if len(request.offered) > 1:
                return self.prompt(replace(request, shortlist=len(request.offered) // 2))
        return self.encode(request, text)

    def encode(self, request: ToolRequest, text: str, expected: str = "") -> Prompt:
        ids = self._model.vocabulary.encode(text)
        if len(ids) >= self.context_length:
            raise InvalidInputError(
                f"The prompt has {len(ids):,} tokens, and the model reads {self.context_length:,}. "
                "Shorten the chat, or the tools' descriptions.",
                code="prompt_too_long",
            )
        if not self._model.can_read(ids):
            raise InvalidInputError("The prompt holds a token that the weights lack. Check the template.")
        draft = self._model.vocabulary.encode(text + expected)[len(ids) :] if expected else []
        return Prompt(request, text, ids, draft if self._model.can_read(draft) else ())

    @torch.inference_mode()
    def decode(
        self, prompts: Sequence[Prompt], decoding: Decoding, progress: Progress = lambda _: None
    ) -> list[Completion]:
        completions: dict[int, Completion] = {}
        waiting = sorted(range(len(prompts)), key=lambda index: prompts[index].ids)  # alike prompts together
        with self._weights_in_use():
            for batch, found in run_in_batches(
                waiting,
                lambda batch: self._decode([prompts[index] for index in batch], decoding),
                lambda rest: self._batch_size([prompts[index].ids for index in rest[: self._rows]]),
            ):
                completions.update(zip(batch, found, strict=True))
                progress(len(completions) / len(prompts))
        return [completions[index] for index in range(len(prompts))]

    @torch.inference_mode()
    def probability(self, ids: Sequence[int]) -> torch.Tensor:
        """The probability of the last token, given those before it."""
        context = self._context(len(ids))
        context.begin([ids[:-1]])
        [[logits]] = context.read([Feed(0, ids[:-1], 1)])
        probability: torch.Tensor = logits.double().softmax(-1)[ids[-1]]
        return probability

    def _context(self, longest: int) -> Context:
        context = choose_context(self._model, longest)
        return self._contexts.setdefault(type(context), context)

    def _batch_size(self, prompts: Sequence[list[int]]) -> int:
        room = self._tokens
        for count in range(1, len(prompts)):
            room -= len(prompts[count]) - common_prefix_length(prompts[count - 1], prompts[count])
            if room < 0:
                return count
        return len(prompts)

    def _decode(self, batch: Sequence[Prompt], decoding: Decoding) -> list[Completion]:
        matchers = [self.guide.matcher(one.request, one.text) if decoding.constrained else None for one in batch]
        replies = [
            Reply(self.guide, one.ids, matcher, decoding, self.context_length, one.expected)
            for one, matcher in zip(batch, matchers, strict=True)
        ]
        rows = [reply for reply in replies if reply.needs_logits]
        context = self._context(max(len(one.ids) for one in batch) + decoding.max_new_tokens)
        may_draft = isinstance(context, PackedContext)  # no other can take tokens back
        if rows:
            context.begin([reply.ids[: reply.start] for reply in rows])
        while active := [(row, reply) for row, reply in enumerate(rows) if reply.needs_logits]:
            feeds = [
                Feed(row, *reply.next_feed(reply.draft(may_look_up=len(active) <= LOOKUP_ROWS) if may_draft else []))
                for row, reply in active
            ]
            if not all(self._model.can_read(feed.ids) for feed in feeds):
                raise InvalidInputError("The template's calls hold a token that the weights lack. Check the template.")
            for (_, reply), logits in zip(active, context.read(feeds), strict=True):
                reply.take(logits)
        return [
            self.guide.read(one.request, one.text, reply.text, finished=reply.finished).model_copy(
                update={"steps": reply.steps}
            )
            for one, reply in zip(batch, replies, strict=True)
        ]
