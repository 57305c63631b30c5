"""Whether the calls that one tool set accepts are all accepted by another.

As in a function's signature, a call holds only declared arguments, unless the schema says otherwise.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft3Validator, Draft7Validator, Draft202012Validator

from chatplate.budget import Budget
from chatplate.errors import InvalidInputError
from chatplate.tools.alternatives import TYPES, alternatives
from chatplate.tools.changes import Compatibility, ToolChange
from chatplate.tools.schemas import Tool
from chatplate.tools.validation import REFERENCES, BoundedValidator, Schema, subschemas

MAX_SECONDS = 5  # what is left then is `unknown`

_REMARKS = {"$schema", "$id", "$defs", "definitions", "$anchor", "$dynamicAnchor", "$recursiveAnchor"}
# What any draft lets limit a value, or lead to a schema. Any other keyword is an annotation.
_MEANINGFUL = {
    *(keyword for draft in (Draft3Validator, Draft7Validator, Draft202012Validator) for keyword in draft.VALIDATORS),
    *("then", "else", "minContains", "maxContains"),
    *REFERENCES,
    *_REMARKS,
}
# Those that every value passes.
_NEUTRAL: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "not": [False],
    "minProperties": [0],
    "pattern": ["", ".*"],
    **{keyword: [{}] for keyword in ("patternProperties", "dependentRequired", "dependentSchemas", "dependencies")},
    "propertyNames": [True, {}, {"type": "string"}],
}
# Those that do nothing without one of some others.
_NEEDS = {
    "if": ("then", "else"),
    **dict.fromkeys(("then", "else"), ("if",)),
    **dict.fromkeys(("minContains", "maxContains"), ("contains",)),
    "additionalItems": ("items",),
}
_STRING_FORMATS = {
    *("date-time", "date", "time", "duration", "email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6"),
    *("uri", "uri-reference", "iri", "iri-reference", "uuid", "uri-template", "json-pointer", "regex"),
    "relative-json-pointer",
}
_ONLY_FOR = {
    keyword: kinds
    for kinds, keywords in {
        ("string",): "pattern format",
        ("integer", "number"): "multipleOf",
        ("array",): "uniqueItems additionalItems contains minContains maxContains",
        ("object",): "minProperties maxProperties propertyNames dependentRequired dependentSchemas dependencies",
    }.items()
    for keyword in keywords.split()
}
_LIMITS = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}
_ALL_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_UNDERSTOOD = {"type", "enum", "const", "properties", "required", "additionalProperties", "items", *_BOUNDS}
_UNDERSTOOD |= {keyword for pair in _LIMITS.values() for keyword in pair} | _REMARKS
_ONLY_A_LIST = {"type", "enum", "const", "required"} | _REMARKS
# These change what other keywords mean.
_BEYOND_COMPARISON = re.compile(
    r'"(oneOf|prefixItems|patternProperties|unevaluated\w+|\$anchor|\$dynamicRef|\$recursiveRef)"'
    r'|"items"(?=: \[)|"exclusiveM\w+"(?=: (true|false))'
)

_Break = tuple[Compatibility, str, str]  # how sure, where, and what


def compare_tools(old: Sequence[Tool], new: Sequence[Tool]) -> tuple[Compatibility, list[ToolChange]]:
    budget = Budget(sum(len(json.dumps(tool.parameters)) for tool in (*old, *new)), MAX_SECONDS)
    before, after = ({tool.name: tool for tool in tools} for tools in (old, new))
    changes = [ToolChange(tool=name, change="added", compatible="yes") for name in after if name not in before]
    for name, tool in before.items():
        if name not in after:
            changes.append(ToolChange(tool=name, change="removed", compatible="no"))
        elif json.dumps(tool.as_stored()) != json.dumps(after[name].as_stored()):
            breaks = [*_Comparison(budget).run(tool.parameters, after[name].parameters), *_extras(tool, after[name])]
            for sure, path, what in breaks or [("yes", "", "changed")]:
                changes.append(ToolChange(tool=name, path=path, change=what, compatible=sure))
    worst: Compatibility = max((one.compatible for one in changes), key=("yes", "unknown", "no").index, default="yes")
    return worst, changes


def _extras(old: Tool, new: Tool) -> Iterator[_Break]:
    """Yields changes outside the schema, such as `strict`. None of them bears on which calls are valid."""
    before, after = (tool.outer_extras | tool.extras for tool in (old, new))
    for key in before | after:
        if key not in before or key not in after or before[key] != after[key]:
            yield "yes", "", f"`{key}` is {'new' if key not in before else 'changed' if key in after else 'removed'}"


def _constraints(parameters: Schema) -> Schema:
    """A copy without the keywords that rule out no value."""
    root: Schema = json.loads(json.dumps(parameters)) | {"type": "object"}
    parts = list(subschemas(root))
    pointers = (unquote(part.schema[key]).split("/") for part in parts for key in part.targets)
    kept = _MEANINGFUL | {step for pointer in pointers for step in pointer[1:2]}  # such as OpenAPI's `components`
    for schema, *_ in parts:
        for keyword, value in list(schema.items()):
            is_hint = keyword == "format" and value not in _STRING_FORMATS
            is_idle = keyword in _NEEDS and schema.keys().isdisjoint(_NEEDS[keyword])
            if keyword not in kept or is_hint or is_idle or value in _NEUTRAL.get(keyword, ()):
                del schema[keyword]
    return root


class _Comparison:
    def __init__(self, budget: Budget) -> None:
        self._open: set[tuple[str, str]] = set()  # pairs being compared, which a recursive schema leads back to
        self._budget = budget

    def run(self, before: Schema, after: Schema) -> list[_Break]:
        try:
            self._old_root, self._new_root = _constraints(before), _constraints(after)
            old, new = (json.dumps(root, sort_keys=True) for root in (self._old_root, self._new_root))
            if old == new:
                return []
            breaks = list(dict.fromkeys(self._compare(self._old_root, self._new_root, "$")))
        except (InvalidInputError, RecursionError, ArithmeticError, ValueError, AttributeError, TypeError):
            return [("unknown", "$", "the schemas are too tangled to compare")]
        beyond = _BEYOND_COMPARISON.search(old + new)
        return breaks + ([("unknown", "$", f"{beyond[0]} cannot be compared")] if beyond else [])

    def _compare(self, old: Any, new: Any, path: str) -> list[_Break]:
        pair = (json.dumps(old, sort_keys=True), json.dumps(new, sort_keys=True))
        if pair in self._open or new is True or (pair[0] == pair[1] and "$ref" not in pair[0]):
            return []
        self._open.add(pair)
        options, breaks = alternatives(new, self._new_root, exact=True), list[_Break]()
        for form in alternatives(old, self._old_root, exact=True):
            self._budget.seconds_left()
            breaks += self._best_fit(form, options, path)
        self._open.remove(pair)
        return breaks

    def _best_fit(self, form: Schema, options: list[Schema], path: str) -> list[_Break]:
        values: list[Any] = form.get("enum") or _ALL_VALUES.get(form["type"], [])
        is_testable = all(option.keys() <= _UNDERSTOOD | {"pattern", "multipleOf"} for option in options)
        if values and is_testable and form["type"] not in ("array", "object"):
            listed = {
                json.dumps(one) for option in options if option.keys() <= _ONLY_A_LIST for one in option.get("enum", [])
            }
            validators = list(map(BoundedValidator, options))
            unlisted = (value for value in values if json.dumps(value) not in listed)
            lost = islice(
                (value for value in unlisted if all(one.errors(value, self._budget) for one in validators)), 20
            )
            return [("no", path, f"{json.dumps(value)[:80]} is no longer allowed") for value in lost]
        kinds = {"integer": ("integer", "number")}.get(form["type"], (form["type"],))
        fits = [list(self._narrowings(form, option, path)) for option in options if option["type"] in kinds]
        if not fits:
            return [("no", path, f"it can no longer be any {form['type']}")]
        best = min(fits, key=len)
        # Several options may cover between them what none covers alone.
        return best if len(fits) == 1 else [("unknown", where, what) for _, where, what in best]

    def _narrowings(self, old: Schema, new: Schema, path: str) -> Iterator[_Break]:
        if "enum" in new and not (
            "enum" in old and set(map(json.dumps, old["enum"])) <= set(map(json.dumps, new["enum"]))
        ):
            yield "no", path, "it is now limited to certain values"
        for keyword in sorted(new.keys() - _UNDERSTOOD):
            if old["type"] not in _ONLY_FOR.get(keyword, TYPES):
                continue
            if (keyword, new[keyword], old["type"]) == ("multipleOf", 1, "integer"):
                continue
            if old.get(keyword) != new[keyword] or "$ref" in json.dumps(new[keyword]):
                is_new = keyword not in old
                yield "no" if is_new else "unknown", path, f"its {keyword} is {'new' if is_new else 'changed'}"
        (old_low, old_high), (new_low, new_high) = _range(old, old["type"]), _range(new, old["type"])
        if new_low > old_low or new_high < old_high:
            yield "no", path, "its range is narrower"
        if old["type"] == "array":
            yield from self._compare(old.get("items", True), new.get("items", True), f"{path}[]")
        elif old["type"] == "object":
            yield from self._members(old, new, path)

    def _members(self, old: Schema, new: Schema, path: str) -> Iterator[_Break]:
        before, after = old.get("properties", {}), new.get("properties", {})
        old_extra, new_extra = (one.get("additionalProperties", "properties" not in one) for one in (old, new))
        for key in new.get("required", []):
            if key not in old.get("required", []):
                yield "no", f"{path}.{key}", "it is now required"
        for key in before | after:
            if key not in after and new_extra is False:
                yield "no", f"{path}.{key}", "it is removed"
            else:
                yield from self._compare(before.get(key, old_extra), after.get(key, new_extra), f"{path}.{key}")
        if old_extra is not False and new_extra is False:
            yield "no", path, "it no longer takes other keys"
        else:
            yield from self._compare(old_extra, new_extra, f"{path}.*")


def _range(schema: Schema, kind: str) -> tuple[tuple[float, int], tuple[float, int]]:
    """The lower and upper bounds as sortable pairs, in which an exclusive bound lies inside the inclusive one."""
    if kind in _LIMITS:
        return (schema.get(_LIMITS[kind][0], 0), 0), (schema.get(_LIMITS[kind][1], math.inf), 0)
    bounds = {key: schema[key] for key in _BOUNDS if key in schema and kind in ("integer", "number")}
    lows = [(-math.inf, 0), *((bounds[key], inside) for inside, key in enumerate(_BOUNDS[:2]) if key in bounds)]
    highs = [(math.inf, 0), *((bounds[key], -inside) for inside, key in enumerate(_BOUNDS[2:]) if key in bounds)]
    if kind == "integer":
        lows = [(math.floor(end) + 1 if inside else math.ceil(end), 0) for end, inside in lows[1:]] or lows
        highs = [(math.ceil(end) - 1 if inside else math.floor(end), 0) for end, inside in highs[1:]] or highs
    return max(lows), min(highs)
