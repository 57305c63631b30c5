import json

import pytest

from chatplate.errors import InvalidInputError
from chatplate.tools.call_format import JSON_CALLS
from chatplate.tools.parse import read_reply
from chatplate.tools.schemas import Tool, choose_tools, dump_tools, parse_tools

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
        ([{"name": "f", "parameters": {"pattern": "a{99999999999999999999}"}}], "cannot be read"),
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


def test_a_pattern_that_backtracks_without_end_is_given_up():
    tool = Tool("f", "", {"properties": {"x": {"pattern": "^(a|aa)+$"}}})
    assert "took over" in tool.fault_in({"x": "a" * 90 + "b"})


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
