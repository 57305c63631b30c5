"""A chat format described as data, and the one place that turns it into Jinja."""

import re
from typing import Literal, Self

from pydantic import BaseModel

from chatplate.chat.template import Template

# The text before and after a message. `{bos}` and `{eos}` stand for the tokenizer's own tokens.
Markers = tuple[str, str]

_TOKEN_VARIABLES = {"{bos}": "bos_token", "{eos}": "eos_token"}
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
    bos: bool = False
    system: Markers = ("", "\n\n")
    system_rule: Literal["own_turn", "in_first_user_turn"] = "own_turn"
    preamble: str = ""  # stands in for a missing system message
    user: Markers
    assistant: Markers

    def without_preamble(self) -> Self:
        return self.model_copy(update={"name": f"{self.name}-no-preamble", "preamble": ""})

    def with_bos(self) -> Self:
        """The same format for a tokenizer that puts BOS first, which `apply_chat_template` will not do."""
        if self.bos or self.user[0].startswith("{bos}"):
            return self
        return self.model_copy(update={"name": f"{self.name}-bos", "bos": True})

    def template(self) -> Template:
        lines = [_TEXT_MACRO, *self._opening(), *self._loop(), *self._generation_prompt()]
        return Template(name=self.name, version=self.version, source="\n".join(lines) + "\n")

    def _system_markers(self) -> Markers:
        before, after = self.system
        return (self.user[0] + before, after) if self.system_rule == "in_first_user_turn" else self.system

    def _opening(self) -> list[str]:
        lines = [_write("bos_token")] if self.bos else []
        if self.preamble:
            text = _expression(self.preamble.join(self._system_markers()))
            lines += ["{%- if messages[0]['role'] != 'system' -%}", _write(text, depth=1), "{%- endif -%}"]
        return lines

    def _loop(self) -> list[str]:
        is_system = "message['role'] == 'system'"
        user_opening = _expression(self.user[0])
        refusal = "Only system, user and assistant messages are supported."
        if self.system_rule == "in_first_user_turn":
            is_system += " and loop.first"
            opened = "loop.index0 == 1 and messages[0]['role'] == 'system'"
            if self.preamble:
                opened = f"loop.first or ({opened})"
            user_opening = f"('' if {opened} else {user_opening or repr('')})"
            refusal = "Only user and assistant messages, after at most one system message, are supported."
        content = "text(message['content'])"
        system_opening, system_closing = map(_expression, self._system_markers())
        return [
            "{%- for message in messages -%}",
            "    {%- if message['tool_calls'] -%}",
            _write("raise_exception('Tool calls are not supported.')", depth=2),
            f"    {{%- elif {is_system} -%}}",
            _write(system_opening, content, system_closing, depth=2),
            "    {%- elif message['role'] == 'user' -%}",
            _write(user_opening, content, _expression(self.user[1]), depth=2),
            "    {%- elif message['role'] == 'assistant' -%}",
            _write(_expression(self.assistant[0]), content, _expression(self.assistant[1]), depth=2),
            "    {%- else -%}",
            _write(f"raise_exception('{refusal}')", depth=2),
            "    {%- endif -%}",
            "{%- endfor -%}",
        ]

    def _generation_prompt(self) -> list[str]:
        # A closing space belongs to the reply's first token, so the prompt must not end in one.
        header = _expression(self.assistant[0].rstrip(" "))
        return (
            ["{%- if add_generation_prompt -%}", _write(header, depth=1), "{%- endif -%}"] if header else []
        )


def _expression(text: str) -> str:
    pieces = filter(None, re.split(r"(\{bos\}|\{eos\})", text))
    return " + ".join(_TOKEN_VARIABLES.get(piece) or f"'{piece.translate(_ESCAPES)}'" for piece in pieces)


def _write(*expressions: str, depth: int = 0) -> str:
    return "    " * depth + "{{- " + " + ".join(filter(None, expressions)) + " -}}"
