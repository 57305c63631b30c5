"""Small inputs that would run away."""

import json

import pytest

from chatplate import budget
from chatplate.plain_yaml import load_yaml
from chatplate.tools.compatibility import compare_tools
from chatplate.tools.schemas import Tool, ToolSchemaError, parse_tools
from tests.support.commands import chatplate

BACKTRACKING, KEY = "^(a|aa)+$", "a" * 90 + "b"


@pytest.fixture
def short_time(monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0.1)


def doubling(level, last, levels=40):
    references = [{"$ref": f"#/$defs/{number}"} for number in range(levels + 1)]
    definitions = {str(number): level(references[number + 1]) for number in range(levels)}
    return {"properties": {"x": references[0]}, "$defs": definitions | {str(levels): last}}


def all_of(inner):
    return {"allOf": [inner, inner]}


@pytest.mark.parametrize(
    "schema",
    [
        {"patternProperties": {BACKTRACKING: {}}, "required": [KEY]},
        {"properties": {"x": {"pattern": BACKTRACKING, "enum": [KEY]}}},
        {"properties": {"x": {"pattern": "(((a{100}){100}){100}){100}"}}},
        {"properties": {"x": {"pattern": "(" * 40 + "a" + "+)" * 40}}},
        doubling(all_of, {"type": "string"}),
        doubling(lambda inner: {"properties": {"a": inner, "b": inner}}, {"type": "string"}),
        doubling(all_of, {"items": {"$ref": "#"}}),
    ],
    ids=range(7),
)
def test_a_schema_that_runs_away_is_refused(schema, short_time):
    with pytest.raises(ToolSchemaError, match=r"runs away|multiply"):
        parse_tools({"name": "f", "parameters": json.loads(json.dumps(schema))})


def nest(levels):
    return {"x": nest(levels - 1)} if levels else {}


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {"x": {"pattern": BACKTRACKING}}}, {"x": KEY}),
        ({"additionalProperties": False, "patternProperties": {BACKTRACKING: {}}}, {KEY: 1}),
        ({"unevaluatedProperties": False, "allOf": [{"patternProperties": {BACKTRACKING: {}}}]}, {KEY: 1}),
        ({"propertyNames": {"pattern": BACKTRACKING}}, {KEY: 1}),
        (
            {"$schema": "https://json-schema.org/draft/2020-12/schema", "properties": {"x": all_of({"$ref": "#"})}},
            nest(40),
        ),
    ],
    ids=range(5),
)
def test_a_schema_that_runs_away_only_on_some_arguments_refuses_those(schema, arguments, short_time):
    tool = Tool("f", "", schema)
    assert "runs away" in tool.fault_in(arguments)
    assert not tool.accepts(*arguments.popitem())


def test_stored_sets_that_run_away_are_not_compared(short_time):
    old, new = (
        Tool("f", "", doubling(lambda inner: {"properties": {"a": inner, "b": inner}}, {"type": kind}))
        for kind in ("integer", "number")
    )
    assert compare_tools([old], [new])[0] == "unknown"


def test_many_definitions_that_refer_to_each_other_are_within_the_budget():
    union = {"anyOf": [{"$ref": f"#/$defs/{number}"} for number in range(16)]}
    node = {"type": "object", "description": "A node of a syntax tree. " * 20, "properties": {"left": union}}
    schema = json.loads(json.dumps({"properties": {"x": union}, "$defs": dict.fromkeys(map(str, range(16)), node)}))
    assert parse_tools({"name": "f", "parameters": schema})[0].fault_in({"x": {"left": {}}}) is None


@pytest.mark.parametrize(
    "text",
    [
        f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 200}]",
        f"a: &a {{? {'x' * 100_000} : 1}}\nb: [{'*a, ' * 200}]",
        "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
        "a0: &a0 {}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)),
    ],
    ids=["a long string", "a long key", "lists", "merges"],
)
def test_aliases_that_run_away_are_refused(tmp_path, text):
    (file := tmp_path / "tools.yaml").write_text(text)
    result = chatplate("tools", "push", "set", file)
    assert (result.exit_code, "use fewer aliases" in result.stderr) == (2, True)


def test_aliases_in_ordinary_use_are_within_the_budget():
    assert load_yaml(f"- &a {'x' * 5000}\n" + "- *a\n" * 999) == ["x" * 5000] * 1000
