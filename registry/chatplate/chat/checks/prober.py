"""Renders the test conversations (probes) through one template, each once, and builds findings from them."""

import json
import re
import time
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

from chatplate.chat import sandbox
from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Example, Finding, Severity, Support
from chatplate.chat.formats import DELIMITER
from chatplate.chat.rendering import Chat, render_all
from chatplate.chat.sandbox import Output
from chatplate.chat.template import Message
from chatplate.chat.tokens import TokenTable
from chatplate.errors import TemplateLimitError

NOW = datetime(2026, 2, 3, 4, 5, 6)  # noqa: DTZ001
MAX_EXAMPLE_CHARS = 4000
TOTAL_SECONDS = 20  # for all the probes of one template; a vendor's takes under half a second
TOTAL_CHARS = 64_000_000  # likewise, since they are all kept
MAX_SWITCHES = 32  # pairs of a variable and a value; no vendor's template has over 20
STAND_IN_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}

Switch = tuple[str, Any]  # a variable that the caller may set, and a value


class LimitPassedError(TemplateLimitError):
    """The template passed a time, memory or output limit. Checking stops, since each probe could cost as much."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


class Prober:
    """Renders and caches probes, adapted for a template that needs tools, content parts or arguments as strings."""

    def __init__(self, source: str, tokenizer: TokenTable | None) -> None:
        self.source = source
        self._deadline = time.monotonic() + TOTAL_SECONDS
        self._room = TOTAL_CHARS
        self.tokenizer = tokenizer
        self.special_tokens = tokenizer.special_tokens if tokenizer else STAND_IN_TOKENS
        self.outline = sandbox.outline_of(source)
        self.escapes: list[tuple[Chat, str]] = []
        self.needs_tools = self.needs_parts = self.needs_string_arguments = False
        self._outputs: dict[Chat, Output] = {}
        self._switched: dict[tuple[Chat, str], Chat] = {}
        self.prefetch(probes.PROBES)
        for need, chat, text in (
            ("needs_tools", probes.PROMPT, probes.QUESTION),
            ("needs_parts", probes.PROMPT, probes.QUESTION),
            ("needs_string_arguments", probes.CALL, probes.PORT),
        ):
            if text not in self.text(chat):
                setattr(self, need, True)
                setattr(self, need, text in self.render([chat])[0].text)
                if getattr(self, need):
                    self._outputs.clear()
                    self.prefetch(probes.PROBES)

    def render(self, chats: Sequence[Chat], mode: sandbox.Mode = "watched", **watch: Any) -> list[Output]:
        outputs = []
        for chat, output in zip(chats, render_all(self.source, map(self.adapt, chats), mode, **watch), strict=True):
            # A macro that recurses without end over some schema is a crash like any other.
            if isinstance(output.error, TemplateLimitError) and not (chat.tools and output.error.limit == "depth"):
                self._outputs[chat] = output
                remedy = "Bound its loops and the text that it builds."
                raise LimitPassedError(self.finding("template_limit", Severity.ERROR, str(output.error), remedy, chat))
            if self.is_out_of_time:
                raise TemplateLimitError(f"Checking the template took over {TOTAL_SECONDS} seconds.")
            self._room -= len(output.text)
            if self._room < 0:
                raise TemplateLimitError(f"Its prompts for the checks come to over {TOTAL_CHARS:,} characters.")
            self.escapes += [(chat, name) for _, name in output.escapes]
            outputs.append(output)
        return outputs

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def adapt(self, chat: Chat) -> Chat:
        is_adapted = self.needs_parts or self.needs_string_arguments
        return Chat(
            [self._adapt_message(message) for message in chat.messages] if is_adapted else chat.messages,
            chat.tools or (probes.TOOLS.tools if self.needs_tools else None),
            chat.documents,
            chat.add_generation_prompt,
            chat.continue_final_message,
            {**self.special_tokens, **chat.variables},
            chat.now or NOW,
            chat.normalize,
        )

    def _adapt_message(self, message: Message) -> Message:
        if self.needs_parts and isinstance(message["content"], str):
            message = message | {"content": probes.text_parts(message["content"])}
        if self.needs_string_arguments and message.get("tool_calls"):
            message = message | {"tool_calls": list(map(_with_string_arguments, message["tool_calls"]))}
        return message

    def output(self, chat: Chat) -> Output:
        if chat not in self._outputs:
            [self._outputs[chat]] = self.render([chat])
        return self._outputs[chat]

    def prefetch(self, chats: Iterable[Chat]) -> None:
        """Renders many chats in one exchange with the sandbox, and caches them."""
        new = [chat for chat in dict.fromkeys(chats) if chat not in self._outputs]
        self._outputs.update(zip(new, self.render(new) if new else (), strict=True))

    @property
    def conversations(self) -> list[Chat]:
        """Every chat that has been rendered so far."""
        return list(self._outputs)

    def under(self, chat: Chat, switch: Switch | None) -> Chat:
        """The chat with a switch set. It is the same object each time, so that its output is cached."""
        if switch is None:
            return chat
        if (key := (chat, repr(switch))) not in self._switched:  # by repr, since True == 1
            self._switched[key] = replace(chat, variables=dict([switch]))
        return self._switched[key]

    @cached_property
    def switches(self) -> list[Switch]:
        """The variables and values that change a prompt, such as enable_thinking=False."""
        tried = self.outline.switches[:MAX_SWITCHES]
        self.prefetch(self.under(chat, switch) for switch in tried for chat in probes.SWITCHED)
        return [switch for switch in tried if self._is_switch(switch)]

    def _is_switch(self, switch: Switch) -> bool:
        pairs = [(self.text(chat), self.text(self.under(chat, switch))) for chat in probes.SWITCHED]
        is_printed = isinstance(switch[1], bool) and any(
            new.count(str(switch[1])) > usual.count(str(switch[1])) for usual, new in pairs
        )
        return (
            not is_printed and all(new for usual, new in pairs if usual) and any(usual != new for usual, new in pairs)
        )

    def text(self, chat: Chat) -> str:
        """The chat's prompt, or an empty string when rendering fails."""
        return self.output(chat).text

    def crash(self, chat: Chat) -> str | None:
        """The cause of a failure that the template did not raise on purpose."""
        error = self.output(chat).error
        return error.cause.rstrip(".") if error and not error.is_refusal else None

    def refusal(self, chat: Chat) -> str | None:
        error = self.output(chat).error
        return error.cause if error and error.is_refusal else None

    def loses(self, chat: Chat, text: str) -> bool:
        """Whether the chat renders with no error, but without this text."""
        return not self.output(chat).error and text not in self.text(chat)

    def support(self, chat: Chat, *texts: str) -> Support:
        if self.output(chat).error:
            return "no" if self.crash(chat) else "refused"
        return "yes" if all(text in self.text(chat) for text in texts) else "no"

    def between(self, chat: Chat, earlier: str, later: str = "") -> str | None:
        """The part of the chat's prompt between two texts, or from the first to the end. None if either is missing."""
        _, found, rest = self.text(chat).rpartition(earlier)
        return (rest.partition(later)[0] if later else rest) if found and later in rest else None

    # What the template writes around the messages of plain chats. None where it fails, or loses a message.

    @cached_property
    def opening(self) -> str:
        """The text before the first question."""
        return self.text(probes.PROMPT).rpartition(probes.QUESTION)[0]

    @property
    def prompt_ending(self) -> str | None:
        """The text after the last question, with add_generation_prompt."""
        return self.between(probes.PROMPT, probes.QUESTION)

    @property
    def after_last_question(self) -> str | None:
        """The same without add_generation_prompt."""
        return self.between(probes.NO_PROMPT, probes.QUESTION)

    @property
    def before_reply(self) -> str | None:
        """The text between a question and its reply."""
        return self.between(probes.SECOND_PROMPT, probes.QUESTION, probes.ANSWER)

    @property
    def after_reply(self) -> str | None:
        """The text between a reply and the next question."""
        return self.between(probes.SECOND_PROMPT, probes.ANSWER, probes.FOLLOW_UP)

    @property
    def after_last_reply(self) -> str | None:
        return self.between(probes.EXCHANGE, probes.ANSWER)

    @property
    def delimiters_after_call(self) -> list[str]:
        return DELIMITER.findall(self.between(probes.CALL, probes.PORT) or "")

    @cached_property
    def renders_tools(self) -> bool:
        return any(probes.PURPOSE in self.text(chat) for chat in (probes.TOOLS, probes.SYSTEM_TOOLS))

    @cached_property
    def renders_calls(self) -> bool:
        return probes.PORT in self.text(probes.CALL)

    def line_that_writes(self, chat: Chat, text: str) -> int | None:
        """The line that holds the text as a literal, or else the one that writes it last."""
        if line := next((line for line, literal in self.outline.literals if text.strip() and text in literal), None):
            return line
        [traced] = self.render([chat], trace=True)
        piece = bisect_right(traced.lines, traced.text.rfind(text), key=lambda start_and_line: start_and_line[0])
        return traced.lines[piece - 1][1] if piece else None

    def line_that_mentions(self, patterns: Iterable[str]) -> int | None:
        match = next(filter(None, (re.search(pattern, self.source) for pattern in patterns)), None)
        return self.source.count("\n", 0, match.start()) + 1 if match else None

    def finding(
        self, code: str, severity: Severity, message: str, remedy: str, chat: Chat, line: int | None = None
    ) -> Finding:
        output = self.output(chat)
        example = example_of(replace(self.adapt(chat), now=chat.now, variables=chat.variables))
        example.prompt = None if output.error else output.text[-MAX_EXAMPLE_CHARS:]
        line = line or (output.error.line if output.error else None)
        if chat.variables:
            switches = ", ".join(f"{name}={json.dumps(value)}" for name, value in chat.variables.items())
            message = f"With {switches}: {message}"
        return Finding(code=code, severity=severity, message=message, remedy=remedy, line=line, example=example)


def example_of(chat: Chat) -> Example:
    return Example.model_validate(
        vars(chat) | {"now": chat.now and chat.now.isoformat(), "chat_template_kwargs": chat.variables}
    )


def _with_string_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def at(chat: Chat, now: datetime, **variables: Any) -> Chat:
    return replace(chat, now=now, variables=variables)
