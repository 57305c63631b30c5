"""What any template writes around the messages of a plain chat, found by rendering one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from chatplate.chat.rendering import render
from chatplate.chat.template import Message
from chatplate.errors import TemplateError, TemplateLimitError

_TEXTS = {"system": "Quartz rules apply.", "user": "Jovial question?", "assistant": "Vexing answer."}


class LostTextError(TemplateError):
    """A template leaves a message's text out, or changes it."""


@dataclass(frozen=True)
class Shape:
    opening: str  # before the first user message, with any default system prompt
    header: str  # between a user message and the reply
    prompt_header: str  # the same place, as the generation prompt writes it
    closing: str  # after a last reply
    between: str  # between a reply and the next user message
    system: tuple[str, str] | None  # before a system message, and from it to the user's; None if it has none

    @property
    def default_system_prompt(self) -> str:
        before, after = self.system or ("", "")
        match = re.fullmatch(f"{re.escape(before)}(.+){re.escape(after)}", self.opening, re.DOTALL)
        return match[1] if match and self.system else ""

    @property
    def prompt_is_regular(self) -> bool:
        # A closing space belongs to the reply's first token.
        return self.prompt_header == self.header.rstrip(" ")


def find_spans(text: str, messages: Sequence[Message]) -> list[tuple[int, int]]:
    """Where each message's text lies in a rendered prompt."""
    spans, end = [], 0
    for message in messages:
        start = text.find(message["content"], end)
        if start < 0:
            raise LostTextError(f"The template leaves out or changes the {message['role']}'s text.")
        end = start + len(message["content"])
        spans.append((start, end))
    return spans


def as_parts(messages: Sequence[Message]) -> list[Message]:
    """The messages with each text as a list of parts, which is all that some processors' templates read."""
    return [
        {**one, "content": [{"type": "text", "text": one["content"]}]} if isinstance(one.get("content"), str) else one
        for one in messages
    ]


def shape_of(source: str, special_tokens: Mapping[str, str], *, in_parts: bool = False) -> Shape:
    def gaps(*roles: str) -> list[str]:
        messages = [{"role": role, "content": _TEXTS[role]} for role in roles]
        prompt = roles[-1] == "user"
        given = as_parts(messages) if in_parts else messages
        text = render(source, given, variables=special_tokens, add_generation_prompt=prompt)
        edges = [0, *(edge for span in find_spans(text, messages) for edge in span), len(text)]
        return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]

    opening, prompt_header = gaps("user")
    _, header, between, _ = gaps("user", "assistant", "user")
    try:
        before, after, _ = gaps("system", "user")
        system = (before, after)
    except TemplateLimitError:
        raise
    except TemplateError:
        system = None
    return Shape(opening, header, prompt_header, gaps("user", "assistant")[-1], between, system)
