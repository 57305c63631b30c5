"""A tool's JSON Schema, reshaped into what a grammar can be built from."""

from typing import Any

from chatplate.tools.call_format import CallFormat, Notation
from chatplate.tools.schemas import Tool
from chatplate.tools.validation import Schema, subschemas

_ONE_SCHEMA = ("items", "additionalProperties")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_BEYOND_ANY_GRAMMAR = {
    *("uniqueItems", "not", "if", "contains", "minContains", "maxContains", "propertyNames", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
}
_BEYOND_PAIRS = {"patternProperties", "minProperties", "maxProperties", "prefixItems"}
_JSON_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}


def closed(schema: Schema) -> Schema:
    """Forbids undeclared keys, which JSON Schema allows by default but a function would refuse."""
    declared = schema.get("properties")
    is_composed = schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"}
    is_whole = declared is not None and not is_composed and set(schema.get("required", [])) <= declared.keys()
    return {**schema, "type": "object"} | (
        {"additionalProperties": schema.get("additionalProperties", False)} if is_whole else {}
    )


def is_plain_pattern(expression: str) -> bool:
    """Whether llguidance can compile it: no look-around, back-references or word boundaries."""
    return not any(
        piece in expression
        for piece in ("(?=", "(?!", "(?<", "\\b", "\\B", "\\1", "\\2", "\\Z", "(?P=", "\\k<", "\\c", "[^]", "[]")
    )


def unenforced_keywords(tool: Tool, call_format: CallFormat) -> list[str]:
    """The schema's keywords that the grammar cannot enforce. jsonschema checks them once a call is finished."""
    beyond = _BEYOND_ANY_GRAMMAR | {"oneOf"} | (_BEYOND_PAIRS if call_format.pairs else set())
    formats = {"date", "email"} if call_format.pairs else _JSON_FORMATS
    found: set[str] = set()
    for schema, *_ in subschemas(tool.parameters):
        found |= {key for key in schema.keys() & beyond if schema[key] is not False}
        found |= {"format"} if "format" in schema and schema["format"] not in formats else set()
        found |= set() if is_plain_pattern(schema.get("pattern", "")) else {"pattern"}
    return sorted(found)


def _enforceable(schema: Any, sorts_keys: bool) -> Any:
    if not isinstance(schema, dict):
        return [_enforceable(one, sorts_keys) for one in schema] if isinstance(schema, list) else schema
    kept: Schema = {}
    for key, value in schema.items():
        if key in _SCHEMA_MAPS:
            kept[key] = {
                name: _enforceable(value[name], sorts_keys) for name in (sorted(value) if sorts_keys else value)
            }
        elif key in _ONE_SCHEMA or key in _SCHEMA_LISTS:
            kept[key] = _enforceable(value, sorts_keys)
        elif key not in (*_BEYOND_ANY_GRAMMAR, "description", "x-guidance") and (
            key != "pattern" or is_plain_pattern(value)
        ):
            kept[key] = value
    if kept.get("type") == "object" and kept.get("properties"):
        kept = closed(kept)
    return kept


def for_json_grammar(schema: Any, root: Schema, notation: Notation, sorts_keys: bool) -> Schema:
    """The schema for llguidance's %json, with fixed spacing so that more tokens are forced."""
    options: Schema = {"whitespace_flexible": notation.is_indented, "coerce_one_of": True, "lenient": True}
    if not notation.is_indented:
        options |= {"item_separator": notation.item_separator, "key_separator": notation.key_separator}
    if schema is not root and "$ref" in str(schema):  # references lead into the root, so that comes along
        schema = _rebased({"allOf": [schema], "$defs": {"root": root}})
    return {**_enforceable({} if schema is True else schema, sorts_keys), "x-guidance": options}


def _rebased(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_rebased, node))
    if not isinstance(node, dict):
        return node
    return {
        key: f"#/$defs/root{value[1:]}" if key == "$ref" and isinstance(value, str) else _rebased(value)
        for key, value in node.items()
    }


def members(schema: Schema, sorts_keys: bool) -> tuple[list[tuple[str, Any, bool]], Any]:
    """An object's keys in order, each with its schema and whether it is required; and the schema of any others."""
    required, extra = schema.get("required", []), schema.get("additionalProperties", not schema.get("properties"))
    declared = schema.get("properties", {}) | {
        key: extra or True for key in required if key not in schema.get("properties", {})
    }
    keys = sorted(declared, key=str.lower) if sorts_keys else declared
    return [(key, declared[key], key in required) for key in keys if declared[key] is not False], extra
