"""Writes a conversation with tools for any template: in its own way if it has one, and in plain words if not."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from chatplate.chat.rendering import render
from chatplate.chat.template import Message
from chatplate.errors import TemplateError
from chatplate.tools.call_format import JSON_CALLS, CallFormat
from chatplate.tools.calls import ToolCall, as_message, call_id
from chatplate.tools.derive import UnknownCallFormatError, derive_call_format
from chatplate.tools.schemas import Tool

_SAMPLE = Tool("quartz_tool", "Does it.", {"type": "object", "properties": {}, "required": []})
_EXAMPLE = """\
For example, given the function
book_table: Book a restaurant table.
- city (string): Where.
- guests (integer): How many people.
- outdoors (boolean, optional): Whether to sit outdoors. Default is false.
- note (string, optional): Any wishes.
the request "Book a table outdoors for four in New Delhi." is answered with
{"name": "book_table", "arguments": {"city": "New Delhi", "guests": 4, "outdoors": true}}

"""
_SHOWN_IN_WORDS = {"type", "enum", "items", "properties", "required", "description", "title", "additionalProperties"}


def describe_tools(tools: Sequence[Tool], *, required: bool, parallel: bool, says_how: bool, brief: bool) -> str:
    """What all requests share comes first, so that it is computed once."""
    rules = [
        "Answer by calling a function." if required else "Call a function only if it fits; else answer in words.",
        "A call is one JSON object and nothing else." * says_how,
        "Put a comma between calls, if the request needs several." * (says_how and parallel),
        "Take the arguments from the request, and leave out optional ones that it does not mention.",
    ]
    listing = "\n".join(line for tool in tools for line in _signature(tool, brief))
    return f"{' '.join(filter(None, rules))}\n\n{_EXAMPLE * says_how}You have these functions:\n{listing}"


def _signature(tool: Tool, brief: bool) -> Iterator[str]:
    """Shorter than the schema as JSON. `brief` leaves out what the parameters mean."""
    yield f"{tool.name}: {tool.description}".rstrip(": ")
    for key, schema in tool.parameters.get("properties", {}).items():
        optional = "" if key in tool.parameters.get("required", []) else ", optional"
        meaning = schema.get("description", "") if isinstance(schema, dict) and not brief else ""
        yield f"- {key} ({_type_of(schema)}{optional}): {meaning}".rstrip(": ")
    if rest := _other_keywords(tool.parameters):
        yield f"  {rest}"


def _type_of(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "any"
    kind = schema.get("type", "any")
    text = kind if isinstance(kind, str) else " or ".join(kind)
    if "enum" in schema:
        text = " | ".join(json.dumps(value, ensure_ascii=False) for value in schema["enum"])
    elif "items" in schema:
        text += f" of {_type_of(schema['items'])}"
    elif schema.get("properties"):
        text = "{" + ", ".join(f"{key}: {_type_of(inner)}" for key, inner in schema["properties"].items()) + "}"
    return ", ".join(filter(None, [text, _other_keywords(schema)]))


def _other_keywords(schema: dict[str, Any]) -> str:
    others = (item for item in schema.items() if item[0] not in _SHOWN_IN_WORDS)
    return ", ".join(f"{key} {json.dumps(value, ensure_ascii=False)}" for key, value in others)


class ToolPrompts:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self._source, self._variables = source, variables
        self.refusal: str | None = None  # why the template's own calls are not used, though it has some
        try:
            own = derive_call_format(source, variables)
        except UnknownCallFormatError as error:
            own, self.refusal = None, str(error)
        self.is_native = own is not None
        self.call_format: CallFormat = own or JSON_CALLS

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Tool], *, required: bool, parallel: bool, brief: bool
    ) -> str:
        if tools and self._lists_tools:
            return self._render(messages, [tool.as_openai() for tool in tools])
        if not tools:
            return self._render(messages, [] if self._lists_tools else None)
        instructions, (first, *rest) = (
            describe_tools(tools, required=required, parallel=parallel, says_how=not self.is_native, brief=brief),
            messages,
        )
        if first["role"] != "system" and self._has_system_role:
            return self._render([{"role": "system", "content": instructions}, *messages])
        return self._render([first | {"content": f"{instructions}\n\n{first['content']}"}, *rest])

    def with_results(self, calls: Sequence[ToolCall], results: Sequence[str]) -> list[Message]:
        """The turns that make these calls and bring their results."""
        if not self.is_native:
            written = ", ".join(
                json.dumps({"name": one.name, "arguments": one.arguments}, ensure_ascii=False) for one in calls
            )
            told = "\n".join(f"{call.name} returned: {result}" for call, result in zip(calls, results, strict=True))
            return [
                {"role": "assistant", "content": written},
                {"role": "user", "content": f"{told}\nUse this to answer my question in one sentence."},
            ]
        return [as_message(calls, as_strings=self.call_format.takes_string_arguments)] + [
            {"role": "tool", "tool_call_id": call_id(call, index), "name": call.name, "content": result}
            for index, (call, result) in enumerate(zip(calls, results, strict=True))
        ]

    @cached_property
    def _lists_tools(self) -> bool:
        with suppress(TemplateError):
            return self.is_native and _SAMPLE.name in self._render(
                [{"role": "user", "content": "Hi"}], [_SAMPLE.as_openai()]
            )
        return False

    @cached_property
    def _has_system_role(self) -> bool:
        with suppress(TemplateError):  # some templates refuse a system message, and others drop it
            return "Quartz" in self._render(
                [{"role": "system", "content": "Quartz"}, {"role": "user", "content": "Hi"}]
            )
        return False

    def _render(self, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None) -> str:
        return render(self._source, messages, tools=tools, add_generation_prompt=True, variables=self._variables)
