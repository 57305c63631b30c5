"""Finds what keeps a JSON Schema from being published or used, and says where it is."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jsonschema import ValidationError
from jsonschema.exceptions import best_match

from chatplate.budget import Budget, OverBudgetError
from chatplate.errors import summarize
from chatplate.tools.patterns import compiled_size, matches
from chatplate.tools.validation import BoundedValidator, Schema, Subschema, dialect_of, subschemas

_KINDS = {"array": "a list", "object": "an object", "integer": "a whole number", "boolean": "true or false"}

JsonPath = tuple[str | int, ...]


class SchemaFault(NamedTuple):
    path: JsonPath
    cause: str


def nodes(node: Any, path: JsonPath = ()) -> Iterator[tuple[JsonPath, Any]]:
    """Every object and list in a document, each before those inside it."""
    if isinstance(node, dict | list):
        yield path, node
        for key, inner in node.items() if isinstance(node, dict) else enumerate(node):
            yield from nodes(inner, (*path, key))


def schema_faults(root: Schema, budget: Budget) -> Iterator[SchemaFault]:
    """Yields a schema's faults. Take only the first: each step relies on those before it."""
    if not isinstance(root.get("$schema", ""), str):
        yield SchemaFault(("$schema",), '"$schema" must be a string')
    paths = {id(node): path for path, node in nodes(root)}
    try:
        yield from _against_metaschema(root, root, (), budget)
        parts = []
        for part in subschemas(root):
            path = paths[id(part.schema)]
            yield from () if part.is_standard else _against_metaschema(root, part.schema, path, budget)
            yield from _reference_faults(part, path)
            yield from _pattern_faults(part.schema, path, budget)
            parts.append(part)
        if any(part.targets for part in parts):
            budget.spend(_referred_characters(parts))
            BoundedValidator(root).follow_references(budget)
    except OverBudgetError as error:
        yield SchemaFault((), f"its $refs multiply: {error}. Use fewer levels of them")
    except RecursionError:
        yield SchemaFault(
            (), "a $ref leads back to itself with no property or item between, or through too many others"
        )
    except (ValueError, AttributeError, TypeError) as error:
        yield SchemaFault((), f"its $schema or an $id cannot be read ({summarize(error)})")


def _against_metaschema(root: Schema, schema: Schema, path: JsonPath, budget: Budget) -> Iterator[SchemaFault]:
    dialect = dialect_of(root)
    with budget.paused():  # with no format checker, which would hold patterns to the dialect of `re`
        error = best_match(dialect(dialect.META_SCHEMA).iter_errors(schema))
    if error:
        yield SchemaFault((*path, *error.absolute_path), _plainly(error))


def _plainly(error: ValidationError) -> str:
    key = next((step for step in reversed(error.absolute_path) if isinstance(step, str)), "")
    shown = json.dumps(error.instance, ensure_ascii=False)[:60]
    is_keyword = "properties" not in list(error.absolute_path)[-2:-1]
    if key == "type" and is_keyword and error.validator != "uniqueItems":
        return f"{shown} is not a JSON Schema type. Use string, number, integer, boolean, array, object or null"
    if error.validator == "type":
        kind = error.validator_value[0] if isinstance(error.validator_value, list) else error.validator_value
        subject = f'"{key}"' if error.absolute_path[-1] == key else f'each item of "{key}"'
        return f"{subject} must be {_KINDS.get(str(kind), f'a {kind}')}, not {shown}"
    return f'"{key}" is invalid: {error.message[:200]}'


def _reference_faults(part: Subschema, path: JsonPath) -> Iterator[SchemaFault]:
    for key, target in part.targets.items():
        if not (reference := part.schema[key]).startswith("#"):
            yield SchemaFault(
                (*path, key), f"{key} {reference[:200]!r} points outside the schema; move its target into $defs"
            )
        if target is None:
            yield SchemaFault(
                (*path, key), f"{key} {reference[:200]!r} leads to no schema; add its target, or correct it"
            )


def _pattern_faults(schema: Schema, path: JsonPath, budget: Budget) -> Iterator[SchemaFault]:
    """Finds invalid and slow patterns, by trying each on the keys or values that the schema itself names."""
    keys = [*schema.get("properties", ()), *_listed(schema.get("required"))]
    values = [
        *_listed(schema.get("enum")),
        *_listed(schema.get("examples")),
        schema.get("const"),
        schema.get("default"),
    ]
    uses: list[tuple[JsonPath, str, list[Any]]] = [
        (("patternProperties", pattern), pattern, keys) for pattern in schema.get("patternProperties", ())
    ]
    for place, pattern, texts in uses + ([(("pattern",), schema["pattern"], values)] if "pattern" in schema else []):
        try:
            budget.spend(compiled_size(pattern))
            for text in ("", *(text for text in texts if isinstance(text, str))):
                matches(pattern, text, budget)
        except OverBudgetError as error:
            yield SchemaFault((*path, *place), f"the pattern {pattern[:80]!r} runs away: {error}. Simplify its repeats")
        except (ValueError, OverflowError, RecursionError) as error:
            yield SchemaFault((*path, *place), f"the pattern {pattern[:80]!r} cannot be read ({summarize(error)})")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _referred_characters(parts: list[Subschema]) -> int:
    """The size of all references' targets once expanded. Recursive ones are left out, as nothing expands them."""
    targets, sizes = {id(part.schema): list(part.targets.values()) for part in parts}, dict[int, float]()

    def size(node: Any) -> float:
        if not isinstance(node, dict | list):
            return len(str(node))
        if id(node) not in sizes:
            sizes[id(node)] = math.inf  # for a reference that leads back here
            inner = [*node, *node.values(), *targets.get(id(node), ())] if isinstance(node, dict) else node
            sizes[id(node)] = 2 + sum(map(size, inner))
        return sizes[id(node)]

    return sum(int(one) for group in targets.values() for one in map(size, group) if one != math.inf)
