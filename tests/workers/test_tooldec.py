"""The tiny model knows nothing of JSON, so whatever is valid here is the grammar's doing."""

import json

import pytest
from jsonschema import validate

from chatplate.chat.catalogue import find_template
from chatplate.errors import InvalidInputError
from chatplate.hub.checkpoint import open_folder
from chatplate.tools.schemas import Tool
from chatplate_workers.runtime.loading import load_model
from chatplate_workers.runtime.stops import Stop
from chatplate_workers.tooldec.caller import ToolCaller
from tests.support.commands import chatplate

QUESTIONS = ["What is the capital of Peru?", "Name a red fruit.", "How far is the Moon?"]
DIGIT = {"type": "integer", "minimum": 1, "maximum": 9}


def tool(name="f", **properties):
    return Tool(name, "", {"type": "object", "properties": properties, "required": list(properties)})


@pytest.fixture(scope="module")
def caller(tiny_chatml):
    model = load_model(open_folder(tiny_chatml))
    return ToolCaller(model, find_template("chatml").source, Stop("<|im_end|>", 2, 10))


@pytest.mark.parametrize(
    "tools",
    [
        [tool()],
        [tool("exp", x=DIGIT), tool("exp10", x=DIGIT), tool("expand", on={"type": "boolean"})],
        [tool(choice={"enum": ['a "b"', "ü\\", "日本"]})],
        [tool(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2}$"}, day={"type": "string", "format": "date"})],
        [tool(items={"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 3})],
        [tool(maybe={"type": ["boolean", "null"]}, short={"type": "string", "maxLength": 5})],
        [Tool("f", "", {"properties": {"a": {"$ref": "#/$defs/d"}}, "required": ["a"], "$defs": {"d": DIGIT}})],
    ],
    ids=["empty", "prefixes", "enum", "pattern", "array", "nullable", "ref"],
)
def test_a_constrained_call_is_valid(caller, tools):
    for completion in caller.ask(QUESTIONS, tools):
        [call] = completion.tool_calls
        validate(call.arguments, next(one.parameters for one in tools if one.name == call.name))


def test_a_shared_prefix_changes_no_answer(caller):
    tools = [tool("a", x=DIGIT), tool("b", text={"type": "string", "maxLength": 12})]
    alone = [caller.ask([question], tools)[0] for question in QUESTIONS]
    assert caller.ask(QUESTIONS, tools) == alone


def test_what_the_grammar_cannot_enforce_is_caught_afterwards(caller):
    impossible = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    [completion] = caller.ask(QUESTIONS[:1], [tool(items=impossible)])
    assert (completion.tool_calls, completion.finish_reason) == ([], "invalid_call")
    assert "$.items" in completion.error


def test_a_cut_off_call_is_not_a_call(caller):
    [completion] = caller.ask(QUESTIONS[:1], [tool(text={"type": "string", "minLength": 900})], max_new_tokens=40)
    assert (completion.tool_calls, completion.finish_reason) == ([], "length")


def test_tool_choice(caller):
    tools = [tool("a"), tool("b")]
    assert caller.ask(QUESTIONS[:1], tools, choice="b")[0].tool_calls[0].name == "b"
    for options in ({"choice": "none"}, {"choice": "auto"}, {"constrained": False}):
        [completion] = caller.ask(QUESTIONS[:1], tools, **options)
        assert completion.tool_calls == []
        assert completion.content


def test_a_schema_that_nothing_satisfies_is_refused_by_name(caller):
    with pytest.raises(InvalidInputError, match="for never"):
        caller.ask(QUESTIONS, [tool(), tool("never", x={"type": "integer", "minimum": 2, "maximum": 1})])


def test_call_infers_a_missing_template_and_never_guesses_one(tiny_chatml, tiny_base, tmp_path):
    (file := tmp_path / "tools.json").write_text(json.dumps([tool(x={"const": 7}).as_function()]), "utf-8-sig")
    assert chatplate("call", tiny_chatml, "--tools", file, "Go.").stdout == 'f({"x": 7})\n'
    assert (
        chatplate("call", tiny_chatml, "--tools", file, "Go.", "--unconstrained", "--template", "chatml").exit_code == 1
    )
    refused = chatplate("call", tiny_base, "--tools", file, "Go.")
    assert (refused.exit_code, "--template" in refused.stderr) == (2, True)
