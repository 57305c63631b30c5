"""Measures how a model does with tools under one template: free calls, calls with the grammar, and results."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal

from chatplate.chat.formats import DELIMITER
from chatplate.chat.rendering import Chat, render_all
from chatplate.chat.template import Message
from chatplate.errors import TemplateError, TemplateLimitError
from chatplate.report import RoundTrip, TrialCase
from chatplate.tools.calls import Completion, ToolCall, as_message
from chatplate.tools.derive import reply_in
from chatplate.tools.history import read_history
from chatplate.tools.requests import ToolRequest
from chatplate.tools.schemas import Tool
from chatplate_workers.tooldec.decoder import Prompt, ToolDecoder
from chatplate_workers.tooldec.probes import PROBES, TOOLS, Probe, bare_list
from chatplate_workers.tooldec.reply import Decoding
from chatplate_workers.tooldec.rivals import is_shown, rival_margin
from chatplate_workers.tooldec.signs import (
    MARKUP,
    NAMES,
    call_delimiter,
    has_no_call_coming,
    is_call,
    opened_reasoning,
    tool_tokens,
)

MAX_CALL_TOKENS = 64
MAX_ANSWER_TOKENS = 24
MAX_TOKENS_WITH_GIVEN_TOOLS = 160
MAX_REASONING_TOKENS = 512
_LISTED = [tool.as_openai() for tool in TOOLS]
_GUIDED = Decoding(max_new_tokens=MAX_CALL_TOKENS, explain=True)
_FREE = Decoding(constrained=False, max_new_tokens=MAX_CALL_TOKENS, stop_when=has_no_call_coming)


@dataclass
class Trial:
    written: str | None  # the first probe's call, as the template writes it
    prompt: str  # for the first probe
    after_result: str  # the same chat with the call and its result; empty if the template refuses those
    shape: str | None = None  # of the template's own calls
    free: list[str] = field(default_factory=list)
    cases: list[TrialCase] = field(default_factory=list)
    kept: list[float] = field(default_factory=list)  # for each call, the log of the probability of its syntax
    round_trips: list[RoundTrip] = field(default_factory=list)

    @property
    def lists_tools(self) -> bool:
        return all(tool.name in self.prompt for tool in TOOLS)

    @property
    def key(self) -> tuple[str, str, str | None]:
        return self.prompt, self.after_result, self.written

    @property
    def writes_result(self) -> bool:
        return PROBES[0].result in self.after_result

    @property
    def is_whole(self) -> bool:
        return self.lists_tools and self.written is not None and self.writes_result

    @property
    def used_result(self) -> bool | None:
        return any(one.used_result for one in self.round_trips) if self.round_trips else None

    @property
    def removed_probability(self) -> float:
        return 1 - fmean(map(math.exp, self.kept)) if self.kept else 1

    @property
    def right_calls(self) -> float:
        return fmean(bool(case.constrained_right) for case in self.cases) if self.cases else 0


def writes_tools(source: str, variables: Mapping[str, str]) -> bool:
    """Whether a template writes a list of tools, or a call."""
    first = PROBES[0]
    chats = [Chat([*_chat(first), *turns], _LISTED, variables=variables) for turns in ([], [as_message([first.call])])]
    return any(first.call.name in output.text for output in render_all(source, chats))


class Tester:
    """Runs the probes under one template. `thought` adds an empty reasoning block, for a model that reasons first."""

    def __init__(self, decoder: ToolDecoder, thought: tuple[str, str] | None = None, *, bare: bool = False) -> None:
        self._decoder, self._guide, self._thought, self._is_bare = decoder, decoder.guide, thought, bare
        self._bare_list = bare_list(has_tool_tokens=bool(tool_tokens(decoder.guide.vocabulary)))
        self._prompts, first = decoder.guide.prompts, PROBES[0]
        self.trial = Trial(self._written(first), self._prompt_text(_chat(first)), self._after_result(first))
        self.trial.shape = self._guide.call_format.shape if self._prompts.is_native else None

    def run(self) -> Trial:
        trial = self.trial
        prompts = [self._prompt(probe, self._prompt_text(_chat(probe)), self._written(probe)) for probe in PROBES]
        guided = [] if trial.written is None else self._decoder.decode(prompts, _GUIDED)
        # Where the grammar overruled nothing, the free reply is the same.
        same = {at: one for at, one in enumerate(guided) if not any(step.overruled for step in one.steps)}
        departing = [
            one if guided and not guided[at].steps[0].overruled else replace(one, expected=())
            for at, one in enumerate(prompts)
            if at not in same
        ]
        others = iter(self._decoder.decode(departing, _FREE))
        free = [same.get(at) or next(others) for at in range(len(prompts))]
        trial.free = [one.text for one in free]
        trial.cases = [_case(one.question, one.call, *pair) for one, *pair in zip(PROBES, free, guided, strict=False)]
        trial.kept = list(map(self._kept, guided))
        if trial.after_result and any(self.syntax_of(text, trial.prompt) == "own" for text in trial.free):
            trial.round_trips = [self._round_trip(PROBES[1])]
            trial.round_trips += [] if trial.used_result else [self._round_trip(PROBES[0])]
        return trial

    def _kept(self, guided: Completion) -> float:
        """The log-probability that the grammar left to a call's syntax and end of turn, not its names or keys."""
        syntax = re.sub(rf"{NAMES.pattern}|city|Oslo", "\0", self.trial.written or "")
        *steps, end = guided.steps
        steps = [step for step in steps if step.text.strip() in syntax]
        steps += [] if (end.overruled or "").isspace() else [end]  # the grammar leaves out blank space after a call
        return sum(math.log(max(step.allowed, 1e-4)) for step in steps)

    @property
    def shows_syntax(self) -> bool:
        return self.trial.written is None or is_shown(self._guide.call_format, self.trial.prompt)

    def rival_margin(self) -> float:
        return rival_margin(self._decoder, self.trial.prompt, self.trial.written) if self.trial.written else 0

    def is_own_call(self, text: str) -> bool:
        """Whether a reply is a call in the template's syntax or, if that is unreadable, opens as its prompt shows."""
        if self.trial.written is None:
            return is_call(text) and any(delimiter in self.trial.prompt for delimiter in DELIMITER.findall(text)[:1])
        request, call_format = ToolRequest([], TOOLS, "auto", parallel=True), self._guide.call_format
        matcher, prompt = self._guide.matcher(request, self.trial.prompt), self.trial.prompt
        ending = call_format.end * (call_format.end in self._guide.stop_texts)
        ids = self._guide.vocabulary.encode(prompt + text.rstrip() + ending)[
            len(self._guide.vocabulary.encode(prompt)) :
        ]
        is_allowed = matcher and matcher.consume_tokens(ids) and matcher.is_accepting()
        is_wrapped = MARKUP.search(text.partition(call_format.trigger)[0]) if call_format.trigger else False
        return bool(is_allowed and not is_wrapped and self._guide.read(request, prompt, text, finished=True).tool_calls)

    def syntax_of(self, text: str, prompt: str) -> Literal["own", "opened", "other"] | None:
        """A reply's call syntax: the template's `own`, only `opened` with its delimiter, or `other`."""
        if self.is_own_call(text):
            return "own"
        if is_call(text):
            read = self._guide.read(ToolRequest([], TOOLS), self.trial.prompt, text, finished=True)
            is_readable = read.tool_calls or (read.error and "malformed" not in read.error)
            if not is_readable or not text.lstrip().startswith(self._guide.call_format.trigger):
                return "other"
            return "own" if read.error else "opened"
        if delimiter := call_delimiter(text, prompt):
            return "opened" if delimiter in (self.trial.written or self.trial.prompt) else "other"
        return None

    def _round_trip(self, probe: Probe) -> RoundTrip:
        prompt = self._prompt(probe, self._after_result(probe), f"There are {probe.result}")
        decoding = Decoding(False, MAX_ANSWER_TOKENS, stop_when=lambda text, _: probe.result in text or is_call(text))
        [answer] = self._decoder.decode([prompt], decoding)
        return RoundTrip(
            question=probe.question,
            call=probe.call.model_dump_json(),
            result=probe.result,
            answer=answer.text,
            used_result=probe.result in answer.text and not is_call(answer.text),
        )

    def _prompt(self, probe: Probe, text: str, expected: str | None = None) -> Prompt:
        return self._decoder.encode(ToolRequest.asking(probe.question, TOOLS, "required", False), text, expected or "")

    def _prompt_text(self, messages: Sequence[Message]) -> str:
        if self._is_bare:
            text = self._prompts.render(self._prompts.instructed(messages, self._bare_list))
        else:
            text = self._prompts.render(self._prompts.as_taken(read_history(messages)), _LISTED)
        opened = DELIMITER.findall(text.rstrip()[-64:])[-1:]
        if opened and text.rstrip().endswith(opened[0]) and (delimiters := opened_reasoning(opened[0])):
            return f"{text}\n{delimiters[1]}\n\n"
        if (reasoning := self._guide.call_format.reasoning) and self._guide.call_format.is_reasoning_after(text):
            return text + reasoning[1]
        return text + ("{}\n\n{}\n\n".format(*self._thought) if self._thought else "")

    def _written(self, probe: Probe) -> str | None:
        if self._is_bare:
            return json.dumps(probe.call.model_dump())
        if not self._prompts.is_native:
            return None
        turn = as_message([probe.call], as_strings=self._guide.call_format.takes_string_arguments)
        text = self._prompts.render([*_chat(probe), turn], _LISTED, add_generation_prompt=False)
        reply = reply_in(text.rpartition(probe.question)[2], self._guide.call_format)
        return reply[max(reply.find(self._guide.call_format.opening.partition("{{")[0]), 0) :]

    def _after_result(self, probe: Probe) -> str:
        if self._is_bare or not self._prompts.is_native:
            return ""
        try:
            return self._prompt_text(
                [*_chat(probe), as_message([probe.call]), {"role": "tool", "content": probe.result}]
            )
        except TemplateLimitError:
            raise
        except TemplateError:
            return ""


def try_given_tools(decoder: ToolDecoder, tools: Sequence[Tool]) -> list[TrialCase]:
    """Asks for example calls of the user's tools. No right answer is known, so they bear on no verdict."""
    questions = [f"Call {tool.name} with example arguments." for tool in tools[: len(PROBES)]]
    requests = [ToolRequest.asking(question, tools, "required") for question in questions]
    limit = MAX_TOKENS_WITH_GIVEN_TOOLS + MAX_REASONING_TOKENS * bool(decoder.guide.call_format.reasoning)
    guided = decoder.complete(requests, replace(_GUIDED, max_new_tokens=limit))
    free = decoder.complete(requests, Decoding(constrained=False, max_new_tokens=limit))
    return [_case(question, None, *pair) for question, *pair in zip(questions, free, guided, strict=True)]


def _chat(probe: Probe) -> list[Message]:
    return [{"role": "user", "content": probe.question}]


def _case(question: str, expected: ToolCall | None, free: Completion, guided: Completion) -> TrialCase:
    def is_right(completion: Completion) -> bool | None:
        made = [(call.name, call.arguments) for call in completion.tool_calls]
        return made == [(expected.name, expected.arguments)] if expected else None

    return TrialCase(
        question=question,
        unconstrained=free.text,
        unconstrained_valid=bool(free.tool_calls),
        constrained=guided.text,
        constrained_valid=bool(guided.tool_calls),
        expected_call=expected.model_dump() if expected else None,
        unconstrained_right=is_right(free),
        constrained_right=is_right(guided),
        removed_probability=round(guided.removed_probability, 3),
    )
