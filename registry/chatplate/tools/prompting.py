"""Writes a conversation with tools for any template: in its own way if it has one, and in plain words if not."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from chatplate.chat.rendering import render
from chatplate.chat.shape import as_parts
from chatplate.chat.template import Message
from chatplate.errors import TemplateError
from chatplate.tools.call_format import JSON_CALLS, CallFormat
from chatplate.tools.derive import UnknownCallFormatError, derive_call_format
from chatplate.tools.history import with_calls_as_text, with_native_calls
from chatplate.tools.requests import ToolRequest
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
    """A system prompt that lists the tools. What all requests share comes first, for the prefix cache."""
    rules = [
        "Answer by calling a function." if required else "Call a function only if it fits; else answer in words.",
        "A call is one JSON object and nothing else." * says_how,
        "Put a comma between calls, if the request needs several." * (says_how and parallel),
        "Take the arguments from the request, and leave out optional ones that it does not mention.",
    ]
    listing = "\n".join(line for tool in tools for line in _signature(tool, brief))
    return f"{' '.join(filter(None, rules))}\n\n{_EXAMPLE * says_how}You have these functions:\n{listing}"


def _signature(tool: Tool, brief: bool) -> Iterator[str]:
    """A tool in words, which is shorter than its JSON. `brief` leaves out the parameters' descriptions."""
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
    """Renders prompts with tools for one template."""

    def __init__(
        self, source: str, variables: Mapping[str, Any], *, native: bool = True, in_parts: bool = False
    ) -> None:
        """`native=False` ignores the template's own tool syntax. `in_parts` gives content as lists of parts."""
        self._source, self._variables, self._in_parts = source, variables, in_parts
        self.refusal: str | None = None  # why the template's own calls are not used, though it has some
        try:
            own = derive_call_format(source, variables) if native else None
        except UnknownCallFormatError as error:
            own, self.refusal = None, str(error)
        self.is_native = own is not None
        self.call_format: CallFormat = own or JSON_CALLS

    def allows_parallel(self, request: ToolRequest) -> bool:
        # A model that was never taught to stop after a call tends to repeat it.
        is_wanted = self.is_native if request.parallel is None else request.parallel
        return is_wanted and request.choice in ("auto", "required")

    def prompt(self, request: ToolRequest, *, brief: bool = False) -> str:
        history, tools = request.history, request.offered
        messages = self.as_taken(history) if self.is_native else with_calls_as_text(history)
        if self._lists_tools or not tools:
            return self.render(messages, [tool.as_openai() for tool in tools] if self._lists_tools else None)
        instructions = describe_tools(
            tools,
            required=request.choice != "auto",
            parallel=self.allows_parallel(request),
            says_how=not self.is_native,
            brief=brief,
        )
        return self.render(self.instructed(messages, instructions))

    def as_taken(self, history: Sequence[Message]) -> list[Message]:
        return with_native_calls(history, as_strings=self.call_format.takes_string_arguments)

    def instructed(self, messages: Sequence[Message], instructions: str) -> list[Message]:
        """Adds instructions to the system message, or to the user's if the template has no place for one."""
        first, *rest = messages
        if first["role"] != "system" and self._has_system_role:
            return [{"role": "system", "content": instructions}, *messages]
        return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]

    @cached_property
    def _lists_tools(self) -> bool:
        with suppress(TemplateError):
            return self.is_native and _SAMPLE.name in self.render(
                [{"role": "user", "content": "Hi"}], [_SAMPLE.as_openai()]
            )
        return False

    @cached_property
    def _has_system_role(self) -> bool:
        with suppress(TemplateError):  # some templates refuse a system message, and others drop it
            return "Quartz" in self.render([{"role": "system", "content": "Quartz"}, {"role": "user", "content": "Hi"}])
        return False

    def render(
        self,
        messages: Sequence[Message],
        tools: list[dict[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        messages = as_parts(messages) if self._in_parts else messages
        return render(
            self._source, messages, tools=tools, add_generation_prompt=add_generation_prompt, variables=self._variables
        )
