"""Takes a JSON Schema apart into the plain forms that it allows."""

from collections.abc import Iterator
from functools import reduce
from itertools import islice
from typing import Any
from urllib.parse import unquote

from chatplate.errors import InvalidInputError
from chatplate.tools.schemas import MAX_DEPTH

MAX_ALTERNATIVES = 1000
TYPES = {
    "string": str,
    "boolean": bool,
    "integer": int,
    "number": float,
    "null": type(None),
    "array": list,
    "object": dict,
}

Schema = dict[str, Any]


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of one type each, with no reference or union at the top."""
    return list(islice(_alternatives(schema, root, 0), MAX_ALTERNATIVES))


def _alternatives(schema: Any, root: Schema, depth: int) -> Iterator[Schema]:
    if schema is False:
        return
    if depth > MAX_DEPTH:
        raise InvalidInputError("a $ref leads back to itself", code="invalid_tools")
    schema = {} if schema is True else schema
    if key := next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in schema), None):
        rest = {name: value for name, value in schema.items() if name != key}
        parts = [_follow(schema[key], root)] if key == "$ref" else schema[key]
        for merged in (
            [reduce(_merge, parts, rest)] if key in ("$ref", "allOf") else (_merge(rest, one) for one in parts)
        ):
            yield from _alternatives(merged, root, depth + 1)
        return
    named = schema.get("type") or [kind for kind in TYPES if kind != "integer" or "enum" in schema or "const" in schema]
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    for kind in [named] if isinstance(named, str) else named:
        form = {**schema, "type": kind}
        if choices is None:
            yield form
        elif of_kind := [one for one in choices if type(one) is TYPES[kind] or (kind, type(one)) == ("number", int)]:
            yield form | {"enum": of_kind}


def _follow(reference: str, root: Schema) -> Any:
    node: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError) as error:
        raise InvalidInputError(f"$ref {reference!r} leads nowhere", code="invalid_tools") from error
    return node


def _merge(first: Any, second: Any) -> Any:
    """Near enough to both at once. The finished call is checked against the real schema."""
    if not isinstance(first, dict) or not isinstance(second, dict):
        return False if False in (first, second) else second if first is True else first
    merged = first | second
    if "properties" in merged:
        merged["properties"] = first.get("properties", {}) | second.get("properties", {})
    return merged | {"required": [*dict.fromkeys([*first.get("required", []), *second.get("required", [])])]}
