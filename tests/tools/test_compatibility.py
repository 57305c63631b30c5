import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chatplate.tools.compatibility import compare_tools
from chatplate.tools.schemas import Tool

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def tool(schema, **more):
    return Tool("f", "", {"properties": {"x": schema}, **more})


def node(leaf):
    return {"$defs": {"node": {"type": "object", "properties": {"leaf": leaf, "next": {"$ref": "#/$defs/node"}}}}}


@pytest.mark.parametrize(
    ("old", "new", "compatible"),
    [
        (tool(INTEGER), tool({"type": "number", "description": "Any."}), "yes"),
        (tool({"type": "number"}), tool(INTEGER), "no"),
        (tool(STRING), tool({"anyOf": [{"type": "null"}, STRING]}), "yes"),
        (tool({"type": ["string", "null"]}), tool(STRING), "no"),
        (tool({"enum": ["a"]}), tool({"enum": ["a", "b"]}), "yes"),
        (tool({"enum": ["a", "b"]}), tool({"enum": ["a"]}), "no"),
        (tool(INTEGER | {"exclusiveMinimum": 0}), tool(INTEGER | {"minimum": 1}), "yes"),
        (tool(STRING), tool(STRING | {"maxLength": 9}), "no"),
        (tool(STRING | {"pattern": "a"}), tool(STRING | {"pattern": "a|b"}), "unknown"),
        (tool({"enum": [0, 1]}), tool({"enum": [False, True]}), "no"),
        (tool({"enum": ["x"]}), tool({"enum": ["x"], "format": "email"}), "no"),
        (tool({"maximum": 100}), tool({"allOf": [{"maximum": 5}, {"maximum": 100}]}), "unknown"),
        (tool({"prefixItems": [INTEGER], "items": STRING}), tool({"items": STRING}), "unknown"),
        (tool({"type": "boolean"}), tool({"$dynamicRef": "#none"}), "no"),
        (tool({"enum": ["ab"]}), tool({"enum": ["ab"], "pattern": "^a"}), "yes"),
        (tool({"enum": ["ab"]}), tool({"enum": ["ab"], "pattern": "^b"}), "no"),
        (tool(INTEGER), tool(INTEGER | {"multipleOf": 1, "pattern": "a", "format": "int32"}), "yes"),
        (tool({"type": "array"}), tool({"type": "array", "uniqueItems": True}), "no"),
        (tool({"properties": {"example": STRING}}), tool({"properties": {"example": INTEGER}}), "no"),
        (tool({"const": {"title": "a"}}), tool({"const": {"title": "b"}}), "no"),
        (tool({"$ref": "#/parts/a"}, parts={"a": STRING}), tool({"$ref": "#/parts/a"}, parts={"a": INTEGER}), "no"),
        (tool(STRING), tool(STRING, required=["x"]), "no"),
        (tool(STRING), Tool("f", "", {"properties": {"y": STRING, "x": STRING}}), "yes"),
        (tool(STRING), Tool("f", "", {"properties": {"y": STRING}}), "no"),
        (tool(STRING), Tool("g", "", {"properties": {"x": STRING}}), "no"),
        (tool({"$ref": "#/$defs/node"}, **node(INTEGER)), tool({"$ref": "#/$defs/node"}, **node({})), "yes"),
        (tool({"$ref": "#/$defs/node"}, **node(INTEGER)), tool({"$ref": "#/$defs/node"}, **node(STRING)), "no"),
    ],
)
def test_a_change_is_judged(old, new, compatible):
    assert compare_tools([old], [new])[0] == compatible


@pytest.mark.parametrize(
    "note",
    [
        {"example": "a"},
        {"nullable": True},
        {"x-order": 1},
        {"uniqueItems": False},
        {"not": False, "if": STRING, "maxContains": 1},
        {"readOnly": True, "contentMediaType": "text/plain", "format": "password", "minProperties": 0},
    ],
    ids=str,
)
@pytest.mark.parametrize("schema", [STRING, {"type": "array"}, {"enum": [1]}, {"oneOf": [STRING, INTEGER]}], ids=str)
def test_a_keyword_that_rules_out_nothing_breaks_nothing(schema, note):
    plain, noted = tool({"items": schema, **schema}), tool({"items": schema | note, **schema, **note}, **note)
    assert compare_tools([plain], [noted])[0] == compare_tools([noted], [plain])[0] == "yes"


def test_a_change_beside_the_arguments_is_named():
    old, new = Tool("f", "", {}, {"title": "F", "strict": False}), Tool("f", "", {}, {"strict": True, "_meta": None})
    verdict, changes = compare_tools([old], [new])
    assert verdict == "yes"
    assert [one.change for one in changes] == ["`title` is removed", "`strict` is changed", "`_meta` is new"]


small = st.integers(0, 3)
values = st.recursive(
    st.none() | st.booleans() | small | st.sampled_from([0.5, "", "a", "abc"]),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)
kinds = st.sampled_from(["integer", "number", "string", "null", "boolean", "array"])
limits = dict.fromkeys(("minimum", "exclusiveMaximum", "maxLength", "minItems"), small)
schemas = st.recursive(
    st.fixed_dictionaries({}, optional={"type": kinds, "enum": st.lists(values, min_size=1, max_size=3), **limits}),
    lambda inner: (
        st.fixed_dictionaries({"items": inner})
        | st.dictionaries(
            st.sampled_from(["anyOf", "oneOf", "allOf"]), st.lists(inner, min_size=1, max_size=2), max_size=1
        )
    ),
    max_leaves=3,
)


@settings(max_examples=400)
@given(schemas, schemas)
def test_yes_is_never_said_of_a_change_that_breaks_a_call(old, new):
    if compare_tools([tool(old)], [tool(new)])[0] == "yes":
        for value in (None, True, False, 0, 1, 2, 3, -1, 0.5, 2.5, "", "a", "abc", "abcd", [], [0], ["a", None], {}):
            assert tool(old).fault_in({"x": value}) or not tool(new).fault_in({"x": value}), value
