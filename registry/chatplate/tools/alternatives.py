"""Takes a JSON Schema apart into the plain forms that it allows."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

from jsonschema import Draft202012Validator

from chatplate.errors import InvalidInputError
from chatplate.tools.validation import Schema, resolve

MAX_STEPS = 5000
TYPES = ("string", "boolean", "integer", "number", "null", "array", "object")


def alternatives(schema: Any, root: Schema, *, exact: bool = False) -> list[Schema]:
    """Expands references and unions into schemas of one type each.

    Where two parts set one keyword, the last wins, which is near enough for a grammar. `exact` refuses instead.
    """
    forms: list[Schema] = []
    waiting = [schema]
    for _ in range(MAX_STEPS):
        if not waiting:
            return forms
        schema = {} if (schema := waiting.pop()) is True else schema
        if not isinstance(schema, dict):
            continue
        if key := next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in schema), None):
            rest = {name: value for name, value in schema.items() if name != key}
            parts = [resolve(schema[key], root)] if key == "$ref" else schema[key]
            groups = [parts] if key in ("$ref", "allOf") else [[part] for part in reversed(parts)]
            waiting += [reduce(partial(_merge, exact=exact), group, rest) for group in groups]
        else:
            forms += _by_type(schema)
    raise InvalidInputError(
        f"it has over {MAX_STEPS:,} alternatives, or a $ref leads back to itself", code="invalid_tools"
    )


def _by_type(schema: Schema) -> Iterator[Schema]:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    named = schema.get("type") or [kind for kind in TYPES if kind != "integer"]
    for kind in [named] if isinstance(named, str) else named:
        if choices is None:
            yield {**schema, "type": kind}
        elif of_kind := [one for one in choices if Draft202012Validator.TYPE_CHECKER.is_type(one, kind)]:
            yield {**schema, "type": kind, "enum": of_kind}


def _merge(first: Any, second: Any, *, exact: bool) -> Any:
    if not isinstance(first, dict) or not isinstance(second, dict):
        return False if first is False or second is False else second if first is True else first
    shared = first.keys() & second.keys() - {"description", "title", "default", "required"}
    if exact and any(first[key] != second[key] for key in shared):
        raise InvalidInputError("two of its parts set one keyword", code="invalid_tools")
    merged = first | second
    if "properties" in merged:
        merged["properties"] = first.get("properties", {}) | second.get("properties", {})
    return merged | {"required": [*dict.fromkeys([*first.get("required", []), *second.get("required", [])])]}
