"""jsonschema, made safe for untrusted schemas: it fetches nothing, and each use has a budget."""

import json
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.protocols import Validator
from jsonschema.validators import extend, validator_for
from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from chatplate.budget import Budget
from chatplate.errors import InvalidInputError
from chatplate.tools.patterns import matches

Schema = dict[str, Any]
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

_budget: ContextVar[Budget] = ContextVar("budget")


class Subschema(NamedTuple):
    schema: Schema
    resolver: Any  # for the references inside it
    targets: dict[str, Any]  # what each of its references leads to, by keyword; None if that is not a schema
    is_standard: bool  # false if only a reference makes it a schema, as under OpenAPI's `components`


def dialect_of(root: Schema) -> type[Validator]:
    return validator_for(root, Draft202012Validator)


def _specification(root: Schema) -> Specification[Any]:
    return specification_with(dialect_of(root).META_SCHEMA["$schema"])


def resolve(reference: str, root: Schema) -> Any:
    """The schema that a `$ref` leads to, by a JSON pointer or an anchor."""
    try:
        return Registry().resolver_with_root(_specification(root).create_resource(root)).lookup(reference).contents
    except (Unresolvable, AttributeError, TypeError, ValueError) as error:
        raise InvalidInputError(f"$ref {reference!r} leads nowhere", code="invalid_tools") from error


def subschemas(root: Schema) -> Iterator[Subschema]:
    """Yields each subschema once. A `default`, or an argument that has a keyword's name, is not taken for one."""
    specification = _specification(root)
    resource = specification.create_resource(root)
    waiting = [(root, Registry().resolver_with_root(resource))]
    referred, seen = list[tuple[Any, Any]](), set()
    while waiting or referred:
        is_standard = bool(waiting)
        schema, resolver = (waiting or referred).pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        targets: dict[str, Any] = {key: None for key in REFERENCES if isinstance(schema.get(key), str)}
        for key in targets:
            try:
                found = resolver.lookup(schema[key])
            except (Unresolvable, AttributeError, TypeError, ValueError):  # the rest from a pointer into plain data
                continue
            if isinstance(found.contents, dict | bool):
                targets[key] = found.contents
                referred.append((found.contents, found.resolver))
        yield Subschema(schema, resolver, targets, is_standard)
        for child in specification.subresources_of(schema):
            if isinstance(child, dict):
                waiting.append((child, resolver.in_subresource(specification.create_resource(child))))


class BoundedValidator:
    def __init__(self, root: Schema) -> None:
        self._root, self._dialect = root, _bounded(dialect_of(root))
        self._for_any_value: tuple[Any, list[Subschema]] | None = None

    def errors(self, value: Any, budget: Budget) -> list[ValidationError]:
        """Validates a value. Raises ValueError past the budget, and Unresolvable or RecursionError for a bad $ref."""
        _budget.set(budget)
        return list(self._prepare(value, budget)[0].iter_errors(value))

    def follow_references(self, budget: Budget) -> None:
        """Raises as `errors` does, if the references loop or multiply whatever the value is."""
        _budget.set(budget)
        validator, parts = self._prepare(None, budget)
        for part in parts:
            if part.targets:
                list(validator.descend(object(), part.schema, resolver=part.resolver))

    def _prepare(self, value: Any, budget: Budget) -> tuple[Any, list[Subschema]]:
        if self._for_any_value:
            return self._for_any_value
        parts = list(subschemas(root := json.loads(json.dumps(self._root))))
        for schema, *_ in parts:
            schema.pop("$schema", None)  # jsonschema would go on with its own class for that dialect
            if "patternProperties" in schema:
                schema["patternProperties"] = _MatchedKeys(schema["patternProperties"], set(_keys(value)), budget)
        # An empty registry keeps a `$ref` from fetching a URL.
        prepared = self._dialect(root, registry=Registry(), format_checker=self._dialect.FORMAT_CHECKER), parts
        if not any("patternProperties" in part.schema for part in parts):
            self._for_any_value = prepared
        return prepared


class _MatchedKeys(dict[str, Any]):
    """`patternProperties` with each pattern replaced by the keys that it matches.

    Three of jsonschema's keywords hand these patterns to `re`, which has another dialect and cannot be stopped.
    """

    def __init__(self, patterns: Schema, keys: set[str], budget: Budget) -> None:
        self._original = patterns
        for index, (pattern, schema) in enumerate(patterns.items()):
            matched = (re.escape(key) for key in keys if matches(pattern, key, budget))
            self[rf"(?#{index})\A(?:{'|'.join(['(?!)', *matched])})\Z"] = schema

    def __missing__(self, pattern: str) -> Any:
        return self._original[pattern]  # for a `$ref` that points here


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _keys(inner)


def _pattern(_validator: Validator, expected: str, value: Any, _schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not matches(expected, value, _budget.get()):
        yield ValidationError(f"{value!r} does not match {expected!r}")


@cache
def _bounded(dialect: type[Validator]) -> type[Validator]:
    def timed(keyword: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            _budget.get().seconds_left()
            return keyword(*arguments)

        return run

    keywords = {name: timed(keyword) for name, keyword in dialect.VALIDATORS.items()} | {"pattern": _pattern}
    bounded: type[Validator] = extend(dialect, keywords)  # type: ignore[no-untyped-call]
    return bounded


def describe(error: ValidationError) -> str:
    message = error.message
    if error.validator == "additionalProperties":
        message = re.sub(r"any of the regexes: .*", "any pattern of patternProperties", message)
    return f"{error.json_path}: {message}"
