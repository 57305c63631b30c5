"""Tool definitions: read from their common spellings, validated, and kept whole in one."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from referencing.exceptions import Unresolvable

from chatplate.budget import Budget, OverBudgetError
from chatplate.errors import InvalidInputError
from chatplate.tools.schema_faults import JsonPath, nodes, schema_faults
from chatplate.tools.validation import BoundedValidator, describe

MAX_TOOLS = 2000
MAX_DEPTH = 66  # a schema's 64, inside `function` and `parameters`
_NAME = re.compile(r"[\w.:/-]{1,128}")
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI, Anthropic, MCP
_RESULT_KEYS = ("outputSchema", "output_schema")
_LIKE_A_SCHEMA_KEY = re.compile(r"param|arg|input|schema$|properties$", re.IGNORECASE)
_UNUSABLE = (Unresolvable, RecursionError, AttributeError, TypeError, ValueError)


class ToolSchemaError(InvalidInputError):
    code = "invalid_tools"

    def __init__(self, path: JsonPath, cause: str, tool: str | None = None) -> None:
        steps = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in path)
        super().__init__(f"Invalid tool schema at tools{steps.removeprefix('.tools')}: {cause}.")
        self.path = path  # from the top of the document as it was given
        self.problem = f"In {tool}, {cause}." if tool else f"{cause[0].upper()}{cause[1:]}."


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    # The rest of the definition, which is stored but is no part of a prompt.
    extras: dict[str, Any] = field(default_factory=dict)  # such as `strict`, `outputSchema` and `annotations`
    outer_extras: dict[str, Any] = field(default_factory=dict)  # beside `function`, such as `cache_control`

    def as_function(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    def as_openai(self) -> dict[str, Any]:
        return {"type": "function", "function": self.as_function()}

    def as_stored(self) -> dict[str, Any]:
        return {"type": "function", "function": self.as_function() | self.extras} | self.outer_extras

    def fault_in(self, arguments: Any) -> str | None:
        """Why these arguments break the schema, or None."""
        try:
            error = best_match(self._validator.errors(arguments, Budget()))
        except ArithmeticError:
            return "a number is too large to check"
        except OverBudgetError as passed:
            return f"a pattern or $ref in the schema runs away: {passed}"
        except _UNUSABLE:
            return "a pattern or $ref in the schema is invalid"
        return describe(error) if error else None

    def accepts(self, key: str, value: Any) -> bool:
        """Whether one argument may have this value, whatever the others are."""
        with suppress(ArithmeticError, *_UNUSABLE):
            errors = self._validator.errors({key: value}, Budget())
            return not any(inner.absolute_path for error in errors for inner in (error, *error.context))
        return False

    @cached_property
    def _validator(self) -> BoundedValidator:
        return BoundedValidator(self.parameters)


def parse_tools(document: object) -> list[Tool]:
    """Validates a list of tools, an object with `tools`, or one tool."""
    top: JsonPath = ()
    if isinstance(document, dict) and "tools" in document:
        document, top = document["tools"], ("tools",)
    if isinstance(document, dict) and not top:
        entries: list[tuple[JsonPath, Any]] = [((), document)]
    elif isinstance(document, list) and 1 <= len(document) <= MAX_TOOLS:
        entries = [((*top, index), entry) for index, entry in enumerate(document)]
    else:
        raise ToolSchemaError(top, f"give a list of 1 to {MAX_TOOLS} tools")
    budget = Budget(sum(_size(entry, path) for path, entry in entries))
    tools: dict[str, Tool] = {}
    for path, entry in entries:
        tool = _parse_tool(entry, path, budget)
        if tool.name in tools:
            raise ToolSchemaError(path, f"two tools are named {tool.name}; give each its own name")
        tools[tool.name] = tool
    return list(tools.values())


def dump_tools(tools: list[Tool]) -> str:
    """Writes tools as JSON in OpenAI's form. Key order is kept, because it changes prompts."""
    return json.dumps([tool.as_stored() for tool in tools], ensure_ascii=False, indent=2)


def load_tools(source: str) -> list[Tool]:
    """Reads what `dump_tools` wrote, without validating it again, which takes milliseconds for each tool."""
    return [_tool(entry["function"], "parameters", entry) for entry in json.loads(source)]


def choose_tools(tools: Sequence[Tool], choice: str) -> list[Tool]:
    """The tools that a tool choice leaves on offer."""
    if choice == "none":
        return []
    offered = [tool for tool in tools if choice in ("auto", "required", tool.name)]
    if not offered:
        names = ", ".join(tool.name for tool in tools[:10])
        raise InvalidInputError(f"No tool is named {choice!r}. Choose auto, required, none, or one of: {names}.")
    return offered


def _size(entry: Any, path: JsonPath) -> int:
    if any(len(inner) > MAX_DEPTH for inner, _ in nodes(entry)):
        raise ToolSchemaError(path, f"a tool nests more than {MAX_DEPTH} levels deep")
    try:
        return len(json.dumps(entry, ensure_ascii=False, allow_nan=False).encode())
    except (ValueError, TypeError) as error:
        raise ToolSchemaError(path, "a tool holds what JSON cannot, such as NaN or an unpaired surrogate") from error


def _tool(function: dict[str, Any], schema_key: str | None, outer: dict[str, Any]) -> Tool:
    """Builds a Tool. Every key that its stored form would otherwise lose goes into the extras."""
    extras = {
        key: value
        for key, value in function.items()
        if key not in ("name", "description", schema_key)
        and (value or key not in _SCHEMA_KEYS)
        and (key, value) != ("type", "function")
    }
    return Tool(
        function["name"],
        function.get("description") or "",
        function[schema_key] if schema_key else {"type": "object", "properties": {}},
        extras,
        {key: value for key, value in outer.items() if key not in ("type", "function")},
    )


def _parse_tool(entry: object, path: JsonPath, budget: Budget) -> Tool:
    outer = {}
    if isinstance(entry, dict) and "function" in entry:
        outer, entry, path = entry, entry["function"], (*path, "function")
    if not isinstance(entry, dict):
        raise ToolSchemaError(path, "a tool must be an object with a name")
    if not isinstance(name := entry.get("name"), str) or not _NAME.fullmatch(name):
        raise ToolSchemaError((*path, "name"), "a tool needs a name of 1 to 128 letters, digits and _ . : / -")
    if not isinstance(entry.get("description") or "", str):
        raise ToolSchemaError((*path, "description"), "the description must be a string", name)
    key = next((key for key in _SCHEMA_KEYS if entry.get(key)), None)
    alike = list(filter(_LIKE_A_SCHEMA_KEY.match, map(str, entry)))
    if alike and entry.keys().isdisjoint(_SCHEMA_KEYS):
        raise ToolSchemaError((*path, alike[0]), "give the arguments as a JSON Schema under `parameters`", name)
    if key and (cause := _fault_as_arguments(entry[key])):
        raise ToolSchemaError((*path, key), cause, name)
    for one in (key, *_RESULT_KEYS):
        if one and isinstance(entry.get(one), dict) and (fault := next(schema_faults(entry[one], budget), None)):
            raise ToolSchemaError((*path, one, *fault.path), fault.cause, name)
    return _tool(entry, key, outer)


def _fault_as_arguments(schema: Any) -> str | None:
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        return 'the arguments must be a JSON Schema with "type": "object"'
    has_keyword = not schema.keys().isdisjoint(Draft202012Validator.VALIDATORS)
    if not has_keyword and any(isinstance(value, dict) and "type" in value for value in schema.values()):
        return "put the arguments under `properties`"  # as it stands, it would allow any object
    return None
