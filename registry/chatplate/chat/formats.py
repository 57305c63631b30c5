"""A chat format described as data, and the one place that turns it into Jinja."""

import re
from typing import Literal, Self

from pydantic import BaseModel

from chatplate.chat.template import Template

# The text before and after a message. `{bos}` and `{eos}` stand for the tokenizer's own tokens,
# and `{round}` for the number of the exchange, counted from 1.
Delimiters = tuple[str, str]
DELIMITER = re.compile(r"<[^<>\s{}]{1,60}>|\[/?[A-Z_]{3,}\]|\[\|\w+\|\]")  # what looks like a control token
REASONING_DELIMITER = re.compile(r"think|thought|reason|channel", re.IGNORECASE)

_ROUND = "((loop.index + 1) / 2) | int | string"  # llama.cpp's Jinja has no `//`
_PLACEHOLDERS = {"{bos}": "bos_token", "{eos}": "eos_token", "{round}": _ROUND}
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"})

# OpenAI-style servers pass content as a list of parts.
_TEXT_MACRO = """\
{%- macro text(content) -%}
    {%- if content is string -%}
        {{- content -}}
    {%- elif content -%}
        {%- for part in content -%}
            {{- part['text'] if part['type'] == 'text' else raise_exception('Only text is supported.') -}}
        {%- endfor -%}
    {%- endif -%}
{%- endmacro -%}"""


class ChatFormat(BaseModel, frozen=True, extra="forbid"):
    name: str
    version: int = 1
    used_by: str = ""
    source: str = ""  # where the delimiters were read
    references: tuple[str, ...] = ()  # Hub repositories whose whole templates, with tools, write these turns
    bos: bool = False
    prefix: str = ""  # opens every chat, in place of BOS
    system: Delimiters = ("", "\n\n")
    system_rule: Literal["own_turn", "in_first_user_turn", "in_last_user_turn"] = "own_turn"
    preamble: str = ""  # stands in for a missing system message
    always_system: bool = False  # a missing system message still gets its delimiters
    user: Delimiters
    assistant: Delimiters
    generation_prompt: str = ""  # where it differs from the assistant's opening delimiter
    final_closing: str = ""  # where the reply that ends the chat closes differently
    stop: tuple[str, ...] = ()  # the strings that end a reply

    def without_preamble(self) -> Self:
        return self.model_copy(update={"name": f"{self.name}-no-preamble", "preamble": ""})

    def with_bos(self) -> Self:
        """The same format for a tokenizer that puts BOS first, which `apply_chat_template` will not do."""
        if self.bos or self.prefix or self.user[0].startswith("{bos}"):
            return self
        return self.model_copy(update={"name": f"{self.name}-bos", "bos": True})

    def with_space_after_bos(self) -> Self:
        """Adds a space after BOS, for a sentencepiece tokenizer that would not read `<s>USER` as `▁USER`."""
        start = {"bos": False, "prefix": "{bos} "} if self.bos else {}
        user = (self.user[0].replace("{bos}", "{bos} "), self.user[1])
        return self.model_copy(update={"name": f"{self.name}-space", "user": user, **start})

    def template(self) -> Template:
        lines = [_TEXT_MACRO, *self._opening(), *self._loop(), *self._generation_prompt()]
        return Template(name=self.name, version=self.version, source="\n".join(lines) + "\n")

    def _system_delimiters(self) -> Delimiters:
        before, after = self.system
        return (self.user[0] + before, after) if self.system_rule == "in_first_user_turn" else self.system

    def _opening(self) -> list[str]:
        lines = [_write("bos_token")] if self.bos else []
        if self.prefix:
            lines.append(_write(_expression(self.prefix)))
        if self.preamble or self.always_system:
            text = _expression(self.preamble.join(self._system_delimiters()))
            lines += ["{%- if messages[0]['role'] != 'system' -%}", _write(text, depth=1), "{%- endif -%}"]
        return lines

    def _user_opening(self) -> str:
        opening = _expression(self.user[0])
        has_system = "messages[0]['role'] == 'system'"
        if self.system_rule == "in_first_user_turn":
            opened = f"loop.index0 == 1 and {has_system}"
            if self.preamble or self.always_system:
                opened = f"loop.first or ({opened})"
            return f"('' if {opened} else {opening or repr('')})"
        if self.system_rule == "in_last_user_turn":
            before, after = map(_expression, self.system)
            system = _join(before, "text(messages[0]['content'])", after)
            is_last = "'user' not in messages[loop.index:] | map(attribute='role')"
            return _join(opening, f"({system} if {has_system} and {is_last} else '')")
        return opening

    def _assistant_closing(self) -> str:
        closing = _expression(self.assistant[1])
        if not self.final_closing:
            return closing
        ends_chat = "loop.last and not add_generation_prompt"
        return f"({_expression(self.final_closing)} if {ends_chat} else {closing or repr('')})"

    def _loop(self) -> list[str]:
        is_system = "message['role'] == 'system'"
        refusal = "Only system, user and assistant messages are supported."
        if self.system_rule != "own_turn":
            is_system += " and loop.first"
            refusal = "Only user and assistant messages, after at most one system message, are supported."
        content = "text(message['content'])"
        system_opening, system_closing = map(_expression, self._system_delimiters())
        system_turn = _write(system_opening, content, system_closing, depth=2)
        if self.system_rule == "in_last_user_turn":
            system_turn = "        {#- It goes into the last user turn. -#}"
        return [
            "{%- for message in messages -%}",
            "    {%- if message['tool_calls'] -%}",
            _write("raise_exception('Tool calls are not supported.')", depth=2),
            f"    {{%- elif {is_system} -%}}",
            system_turn,
            "    {%- elif message['role'] == 'user' -%}",
            _write(self._user_opening(), content, _expression(self.user[1]), depth=2),
            "    {%- elif message['role'] == 'assistant' -%}",
            _write(_expression(self.assistant[0]), content, self._assistant_closing(), depth=2),
            "    {%- else -%}",
            _write(f"raise_exception('{refusal}')", depth=2),
            "    {%- endif -%}",
            "{%- endfor -%}",
        ]

    def _generation_prompt(self) -> list[str]:
        # A closing space belongs to the reply's first token, so the prompt must not end in one.
        header = _expression((self.generation_prompt or self.assistant[0]).rstrip(" "))
        return ["{%- if add_generation_prompt -%}", _write(header, depth=1), "{%- endif -%}"] if header else []


def split_turns(gap: str) -> Delimiters:
    """Splits the text between two messages into what closes one and what opens the next."""
    closing = re.match(r"[^\n]*\n+(?=\S)|<[^<>]+>(?=<)|\s*", gap)
    assert closing
    return closing[0], gap[closing.end() :]


def _expression(text: str) -> str:
    pieces = filter(None, re.split(r"(\{bos\}|\{eos\}|\{round\})", text))
    return " + ".join(_PLACEHOLDERS.get(piece) or f"'{piece.translate(_ESCAPES)}'" for piece in pieces)


def _join(*expressions: str) -> str:
    return " + ".join(filter(None, expressions))


def _write(*expressions: str, depth: int = 0) -> str:
    return "    " * depth + "{{- " + _join(*expressions) + " -}}"
