"""Tool definitions: read from their common spellings, validated, and kept in one."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import regex
from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import extend, validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from chatplate.errors import InvalidInputError, summarize

MAX_TOOLS = 2000
MAX_DEPTH = 64
PATTERN_SECONDS = 1
_NAME = re.compile(r"[\w.:/-]{1,128}")
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI, Anthropic, MCP
_LIKE_A_SCHEMA_KEY = re.compile(r"param|arg|input|schema$|properties$", re.IGNORECASE)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]

    def as_function(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    def as_openai(self) -> dict[str, Any]:
        return {"type": "function", "function": self.as_function()}

    def fault_in(self, arguments: Any) -> str | None:
        """Why these arguments break the schema, or None."""
        try:
            error = best_match(self._validator.iter_errors(arguments))
        except ArithmeticError:
            return "a number is too large to check"
        except (Unresolvable, RecursionError, AttributeError):
            return "a $ref in the schema does not lead to a schema"
        except TimeoutError:
            return f"a pattern in the schema took over {PATTERN_SECONDS} s to match"
        return f"{error.json_path}: {error.message}" if error else None

    def accepts(self, key: str, value: Any) -> bool:
        """Whether one argument may have this value, whatever the others are."""
        with suppress(Unresolvable, RecursionError, AttributeError, TimeoutError, ArithmeticError):
            errors = list(self._validator.iter_errors({key: value}))
            return not any(inner.absolute_path for error in errors for inner in (error, *error.context))
        return False

    @cached_property
    def _validator(self) -> Validator:
        kind = _with_bounded_patterns(validator_for(self.parameters, Draft202012Validator))
        # An empty registry keeps a `$ref` from fetching a URL.
        return kind(self.parameters, registry=Registry(), format_checker=kind.FORMAT_CHECKER)


@cache
def _with_bounded_patterns(kind: type[Validator]) -> type[Validator]:
    def pattern(_validator: Validator, expected: str, value: Any, _schema: Any) -> Iterator[ValidationError]:
        if isinstance(value, str) and not regex.search(expected, value, timeout=PATTERN_SECONDS):
            yield ValidationError(f"{value!r} does not match {expected!r}")

    extended: type[Validator] = extend(kind, {"pattern": pattern})  # type: ignore[no-untyped-call]
    return extended


def parse_tools(document: object) -> list[Tool]:
    """From a list of tools, an object with `tools`, or one tool."""
    if isinstance(document, dict):
        document = document.get("tools", [document])
    if not isinstance(document, list) or not 1 <= len(document) <= MAX_TOOLS:
        raise _invalid("tools", f"give a list of 1 to {MAX_TOOLS} tools")
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(document):
        tool = _parse_tool(entry, f"tools[{index}]")
        if tool.name in tools:
            raise _invalid(f"tools[{index}]", f"two tools are named {tool.name}; give each its own name")
        tools[tool.name] = tool
    return list(tools.values())


def dump_tools(tools: list[Tool]) -> str:
    """In the OpenAI spelling. Key order is kept, because it changes prompts."""
    return json.dumps([tool.as_openai() for tool in tools], ensure_ascii=False, indent=2)


def load_tools(source: str) -> list[Tool]:
    """From what `dump_tools` wrote. They are not validated again, which takes milliseconds for each."""
    return [Tool(**entry["function"]) for entry in json.loads(source)]


def choose_tools(tools: Sequence[Tool], choice: str) -> list[Tool]:
    """The tools that a tool choice leaves on offer."""
    if choice == "none":
        return []
    offered = [tool for tool in tools if choice in ("auto", "required", tool.name)]
    if not offered:
        names = ", ".join(tool.name for tool in tools[:10])
        raise InvalidInputError(f"No tool is named {choice!r}. Choose auto, required, none, or one of: {names}.")
    return offered


def _parse_tool(entry: object, where: str) -> Tool:
    if isinstance(entry, dict) and "function" in entry:
        entry, where = entry["function"], f"{where}.function"
    if not isinstance(entry, dict):
        raise _invalid(where, "a tool must be an object with a name")
    name, description = entry.get("name"), entry.get("description") or ""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise _invalid(f"{where}.name", "use 1 to 128 letters, digits and _ . : / -")
    if not isinstance(description, str):
        raise _invalid(f"{where}.description", "it must be a string")
    key = next((key for key in _SCHEMA_KEYS if entry.get(key)), None)
    alike = list(filter(_LIKE_A_SCHEMA_KEY.match, map(str, entry)))
    if alike and entry.keys().isdisjoint(_SCHEMA_KEYS):
        raise _invalid(f"{where}.{alike[0][:40]}", "give the arguments as a JSON Schema under `parameters`")
    schema = entry[key] if key else {"type": "object", "properties": {}}
    _check_schema(schema, f"{where}.{key}")
    try:
        json.dumps(entry, ensure_ascii=False, allow_nan=False).encode()
    except ValueError as error:
        raise _invalid(where, "it holds NaN, Infinity or an unpaired surrogate, which JSON cannot") from error
    return Tool(name, description, schema)


def _check_schema(schema: Any, where: str) -> None:
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise _invalid(where, 'it must be a JSON Schema with "type": "object"')
    has_keyword = not schema.keys().isdisjoint(Draft202012Validator.VALIDATORS)
    if not has_keyword and any(isinstance(value, dict) and "type" in value for value in schema.values()):
        raise _invalid(where, "put the arguments under `properties`")  # as it stands, it would allow any object
    for reference in _references(schema, where):
        if not reference.startswith("#"):
            raise _invalid(where, f"$ref {reference!r} points outside the schema; move its target into $defs")
    if not isinstance(schema.get("$schema", ""), str):
        raise _invalid(f"{where}.$schema", "it must be a string")
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise _invalid(where + error.json_path.removeprefix("$"), error.message[:200]) from error
    except (ValueError, OverflowError, RecursionError) as error:
        raise _invalid(where, f"its $schema or one of its patterns cannot be read ({summarize(error)})") from error


def _references(node: object, where: str, depth: int = 0) -> Iterator[str]:
    if depth > MAX_DEPTH:
        raise _invalid(where, f"it nests more than {MAX_DEPTH} levels deep")
    if isinstance(node, dict):
        yield from (node[key] for key in ("$ref", "$dynamicRef", "$recursiveRef") if isinstance(node.get(key), str))
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _references(child, where, depth + 1)


def _invalid(where: str, problem: str) -> InvalidInputError:
    return InvalidInputError(f"Invalid tool schema at {where}: {problem}.", code="invalid_tools")
