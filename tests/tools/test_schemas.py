import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from chatplate.errors import InvalidInputError
from chatplate.tools.alternatives import alternatives
from chatplate.tools.call_format import JSON_CALLS
from chatplate.tools.parse import read_reply
from chatplate.tools.schemas import Tool, ToolSchemaError, choose_tools, dump_tools, load_tools, parse_tools

SCHEMA = {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"type": "string"}}, "required": ["z"]}
BARE = {"name": "f", "description": "Does it.", "parameters": SCHEMA}
TOOLS = [Tool("f", "Does it.", SCHEMA)]


@pytest.mark.parametrize(
    "document",
    [
        [{"type": "function", "function": BARE}],
        [BARE],
        BARE,
        {"tools": [{"name": "f", "description": "Does it.", "inputSchema": SCHEMA}]},
        [{"name": "f", "description": "Does it.", "input_schema": SCHEMA}],
    ],
)
def test_every_spelling_gives_the_same_tools(document):
    assert parse_tools(document) == TOOLS


def test_stored_tools_keep_their_key_order():
    [tool] = parse_tools(json.loads(dump_tools(TOOLS)))
    assert list(tool.parameters["properties"]) == ["z", "a"]


def nested(depth):
    return {"properties": {"a": nested(depth - 1)}} if depth else {}


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ([], "list of 1 to"),
        ("f", "list of 1 to"),
        ([3], r"tools\[0\]: a tool must be an object"),
        ([{"function": {"name": "two words"}}], r"tools\[0\].function.name"),
        ([BARE, BARE], "two tools are named f"),
        ([{"name": "f", "parameters": {"type": "string"}}], '"type": "object"'),
        ([{"name": "f", "parameters": {"properties": {"x": {"type": "float"}}}}], r"parameters.properties.x.type"),
        ([{"name": "f", "parameters": {"properties": {"x": {"$ref": "other.json"}}}}], "points outside"),
        ([{"name": "f", "parameters": {"maximum": float("nan")}}], "NaN"),
        ([{"name": "f", "parameters": {"pattern": "a{99999999999999999999}"}}], "runs away"),
        ([{"name": "f", "parameters": {"patternProperties": {"(": {}}}}], "cannot be read"),
        ([{"name": "f", "parameters": {"required": "x"}}], '"required" must be a list'),
        ([{"name": "f", "parameters": {"$ref": "#"}}], "leads back to itself"),
        ([{"name": "f", "outputSchema": {"$ref": "#/$defs/gone"}}], r"outputSchema.\$ref: .* leads to no schema"),
        ([{"name": "f", "parameters": {"$ref": "#/x/y", "x": {"y": {"type": "str"}}}}], r"x.y.type: .* not a JSON"),
        ([{"name": "f", "parameters": nested(100)}], "levels deep"),
    ],
)
def test_a_bad_tool_is_refused_with_a_pointer(document, cause):
    with pytest.raises(InvalidInputError, match=cause):
        parse_tools(document)


def test_an_unknown_tool_choice_lists_the_known_ones():
    with pytest.raises(InvalidInputError, match="one of: f"):
        choose_tools(TOOLS, "g")


@pytest.mark.parametrize(
    ("text", "finished", "reason"),
    [
        ('{"name": "f", "arguments": {"z": 1}}', True, "tool_calls"),
        ('Sure.\n```json\n{"name": "f", "arguments": {"z": 1}}\n```', True, "tool_calls"),
        ('{"name": "f", "arguments": {"z": "1"}}', True, "invalid_call"),
        ('{"name": "g", "arguments": {"z": 1}}', True, "invalid_call"),
        ('{"name": "f", "arguments": {"z": 1', False, "length"),
        ('{"name": "f", "arguments": {"z": 1, "z": 2}}', True, "invalid_call"),
        ('{"name": "f", "arguments": {"z": 1}}, {"name": "f", "argu', False, "length"),
        ('[\n {\n  "name": "f",\n  "arguments": {"z": 1}\n }\n]', True, "tool_calls"),
        ("No tool helps.", True, "stop"),
    ],
)
def test_only_a_whole_and_valid_call_is_returned_as_one(text, finished, reason):
    completion = read_reply(text, TOOLS, JSON_CALLS, finished=finished)
    assert completion.finish_reason == reason
    assert bool(completion.tool_calls) == (reason == "tool_calls")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"parameters": {"city": {"type": "string"}}}, "under `properties`"),
        ({"Parameters": {"properties": {"city": {"type": "string"}}}}, "under `parameters`"),
        ({"args_schema": {"properties": {"city": {"type": "string"}}}}, "under `parameters`"),
    ],
)
def test_arguments_in_another_place_are_not_taken_for_none(entry, cause):
    with pytest.raises(InvalidInputError, match=cause):
        parse_tools([{"name": "weather", **entry}])


MCP = {"title": "F", "outputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}, "_meta": {"a": None}}


@pytest.mark.parametrize(
    ("entry", "function", "outer"),
    [
        ({"type": "function", "function": BARE | {"strict": False}}, {"strict": False}, {}),
        ({"type": "function", **BARE, "strict": True}, {"strict": True}, {}),
        ({"name": "f", "description": "Does it.", "inputSchema": SCHEMA, **MCP}, MCP, {}),
        ({"function": BARE, "cache_control": {"type": "ephemeral"}}, {}, {"cache_control": {"type": "ephemeral"}}),
    ],
)
def test_a_stored_tool_keeps_every_key_and_its_prompt_gains_none(entry, function, outer):
    source = dump_tools(tools := parse_tools([entry]))
    assert json.loads(source) == [{"type": "function", "function": BARE | function, **outer}]
    assert load_tools(source) == parse_tools(json.loads(source)) == tools
    assert tools[0].as_openai() == TOOLS[0].as_openai()


def test_a_set_with_no_other_keys_keeps_the_hash_that_it_had_in_0_3():
    source = dump_tools(parse_tools([{"type": "function", **BARE}, {"name": "é", "parameters": None}]))
    assert (
        hashlib.sha256(source.encode()).hexdigest()
        == "9a20557cc543ea9c197b998b85710ec24dca79418b0972cb3d59c04f19d987df"
    )
    assert dump_tools(load_tools(source)) == source


def test_an_error_has_its_place_in_the_document_and_a_plain_sentence():
    with pytest.raises(ToolSchemaError) as raised:
        parse_tools({"tools": [{"function": {"name": "f", "parameters": {"properties": {"x": {"type": "str"}}}}}]})
    assert raised.value.path == ("tools", 0, "function", "parameters", "properties", "x", "type")
    assert raised.value.problem.startswith('In f, "str" is not a JSON Schema type. Use string')


def parsed(**schema):
    return parse_tools({"name": "f", "parameters": schema})[0]


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\p{L}+$", "Grüß", "a1"),
        (r"^(?<y>\d{4})-\k<y>$", "2024-2024", "2024-2025"),
        (r"^(?P<y>\d+)\Z", "1", "1\n"),
        (r"^\u{1F600}\cI[^]$", "😀\t\n", "u"),
        (r"^\p{Script=Greek}{1,100000}$", "λ", "l"),
    ],
)
@pytest.mark.parametrize("dialect", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
def test_a_valid_pattern_is_taken_and_enforced_on_values_and_keys(pattern, good, bad, dialect):
    tool = parsed(properties={"x": {"pattern": pattern}, "inner": {"$ref": "#"}}, **dialect)
    assert [bool(tool.fault_in({"inner": {"x": text}})) for text in (good, bad)] == [False, True]
    for closing in ("additionalProperties", "unevaluatedProperties")[: 2 - bool(dialect)]:
        tool = parsed(patternProperties={pattern: {"type": "integer"}}, **{closing: False}, **dialect)
        assert [bool(tool.fault_in(one)) for one in ({good: 1}, {good: "1"}, {bad: 1})] == [False, True, True]


@given(
    st.dictionaries(st.sampled_from(["^a", "b$", ".", "^$"]), st.sampled_from([True, False, {"type": "integer"}])),
    st.sampled_from(["additionalProperties", "unevaluatedProperties"]),
    st.dictionaries(st.text("ab.|\n", min_size=1, max_size=2), st.sampled_from([1, "x"]), max_size=3),
)
def test_patterns_of_keys_are_judged_as_jsonschema_judges_them(patterns, closing, value):
    schema = {"patternProperties": patterns, closing: False}
    assert (Tool("f", "", schema).fault_in(value) is None) == Draft202012Validator(schema).is_valid(value)


@pytest.mark.parametrize("reference", ["#/$defs/gone", "#gone", "#/required", "#/required/0/x", "#/required/x"])
def test_a_reference_to_nothing_is_refused(reference):
    with pytest.raises(ToolSchemaError, match="leads to no schema"):
        parsed(required=["x"], **{"$defs": {"unused": {"items": {"$ref": reference}}}})


@pytest.mark.parametrize(
    ("reference", "rest"),
    [
        ("#/$defs/a~1b%20c", {"$defs": {"a/b c": {"type": "integer"}}}),
        ("#n", {"$defs": {"a": {"$anchor": "n", "type": "integer"}}}),
        ("#/components/schemas/N", {"components": {"schemas": {"N": {"type": "integer"}}}}),
        ("#/patternProperties/^n", {"patternProperties": {"^n": {"type": "integer"}}}),
    ],
)
def test_a_sound_reference_is_followed_and_data_is_not_taken_for_one(reference, rest):
    tool = parsed(properties={"x": {"$ref": reference, "default": {"$ref": "#/gone"}}, "$ref": {}}, **rest)
    assert (tool.accepts("x", 1), tool.accepts("x", "1")) == (True, False)


@pytest.mark.parametrize("reference", ["#/$defs/a%20day", "#day"])
def test_a_reference_expands_to_its_target_by_pointer_or_anchor(reference):
    root = {"type": "object", "$defs": {"a day": {"$anchor": "day", "type": "integer"}}}
    assert [form["type"] for form in alternatives({"$ref": reference}, root)] == ["integer"]
