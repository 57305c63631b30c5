"""The tiny model knows nothing of JSON, so whatever is valid here is the grammar's doing."""

import json

import pytest
import torch
from jsonschema import validate
from transformers import AutoModelForCausalLM, AutoTokenizer

from chatplate.chat.catalogue import find_template
from chatplate.chat.template import Template
from chatplate.errors import InvalidInputError
from chatplate.hub.checkpoint import open_folder
from chatplate.tools.requests import ToolRequest
from chatplate.tools.schemas import Tool
from chatplate_workers.runtime.contexts import PackedContext, SeparateContexts
from chatplate_workers.runtime.loading import load_model
from chatplate_workers.tooldec import NoValidCallError, ToolDecLogitsProcessor, chat, load
from chatplate_workers.tooldec.decoder import ToolDecoder
from chatplate_workers.tooldec.examination import examine_tools
from chatplate_workers.tooldec.reply import Decoding
from tests.support.commands import chatplate

CHATML = find_template("chatml").source
# ChatML with a tag for each argument.
TAGGED = """\
{%- for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}
{%- for c in m.tool_calls or [] %}<call>{{ c.function.name }}
{%- for key, value in c.function.arguments | items %}<key>{{ key }}<is>
{{- value if value is string else value | tojson }}</is>
{%- endfor %}</call>{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
QUESTIONS = ["What is the capital of Peru?", "Name a red fruit.", "How far is the Moon?"]
DIGIT = {"type": "integer", "minimum": 1, "maximum": 9}


def tool(name="f", **properties):
    return Tool(name, "", {"type": "object", "properties": properties, "required": list(properties)})


@pytest.fixture(scope="module")
def model(tiny_chatml):
    return load_model(open_folder(tiny_chatml))


@pytest.fixture(scope="module", params=[CHATML, TAGGED], ids=["json", "tags"])
def decoder(model, request):
    return ToolDecoder(model, request.param)


def ask(decoder, questions, tools, choice="required", **decoding):
    requests = [ToolRequest.asking(question, tools, choice, parallel=False) for question in questions]
    return decoder.complete(requests, Decoding(**decoding))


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
def test_a_constrained_call_is_valid(decoder, tools):
    for completion in ask(decoder, QUESTIONS, tools):
        [call] = completion.tool_calls
        validate(call.arguments, next(one.parameters for one in tools if one.name == call.name))


@pytest.mark.parametrize("decoding", [{}, {"temperature": 1.0, "seed": 3}, {"constrained": False}])
def test_batching_sharing_and_drafts_change_no_answer(decoder, model, decoding):
    text = {"type": "string", "maxLength": 30}
    sets = [[tool("a", x=DIGIT, y=DIGIT), tool("b", text=text)], [tool("c", first=text, second=text)]]
    requests = [ToolRequest.asking(question, tools, "required", False) for question in QUESTIONS for tools in sets]
    decoding = Decoding(max_new_tokens=120, **decoding)
    plain = ToolDecoder(model, decoder.guide.prompts._source, spares_memory=True)
    plain._contexts[PackedContext] = SeparateContexts(model)
    expected = [plain.complete([request], decoding)[0] for request in requests]
    assert decoder.complete(requests, decoding) == expected
    assert [decoder.complete([request], decoding)[0] for request in requests] == expected
    assert isinstance(decoder._contexts[PackedContext], PackedContext)
    # One expected reply is right, and the others are wrong from some token on.
    drafted = [decoder.encode(one.request, one.text, expected[0].text) for one in map(decoder.prompt, requests)]
    assert decoder.decode(drafted, decoding) == expected


def test_a_seed_fixes_a_sample(decoder):
    tools = [tool(text={"type": "string", "minLength": 9, "maxLength": 12})]
    first, again, other = (ask(decoder, QUESTIONS[:1], tools, temperature=1.0, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_batch_that_runs_out_of_memory_is_halved(model, monkeypatch):
    decoder, read = ToolDecoder(model, CHATML), PackedContext.read

    def read_few(context, feeds):
        if len(feeds) > 1:
            raise torch.OutOfMemoryError
        return read(context, feeds)

    expected = ask(decoder, QUESTIONS, [tool(x=DIGIT)])
    monkeypatch.setattr(PackedContext, "read", read_few)
    assert ask(decoder, QUESTIONS, [tool(x=DIGIT)]) == expected


def test_steps_show_what_was_forced_and_overruled(decoder):
    tools = [tool("exp", x=DIGIT), tool("exp10", x=DIGIT)]
    [plain], [explained] = (ask(decoder, QUESTIONS[:1], tools, explain=explain) for explain in (False, True))
    assert explained.tool_calls == plain.tool_calls
    assert plain.tool_calls[0].name in "".join(step.text for step in explained.steps)
    assert {step.forced for step in explained.steps} == {True, False}
    assert any(step.overruled for step in explained.steps)
    assert 0.5 < explained.removed_probability <= 1


def test_a_call_that_breaks_an_unenforced_keyword_is_tried_again(decoder):
    pair = {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    for completion in ask(decoder, QUESTIONS, [tool(items=pair)]):
        assert len(set(completion.tool_calls[0].arguments["items"])) == 2
        assert completion.unenforced == ["uniqueItems"]


def test_what_the_grammar_cannot_enforce_is_caught_afterwards(decoder):
    impossible = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    [completion] = ask(decoder, QUESTIONS[:1], [tool(items=impossible)])
    assert (completion.tool_calls, completion.finish_reason) == ([], "invalid_call")
    assert "$.items" in completion.error


def test_a_cut_off_call_is_not_a_call(decoder):
    [completion] = ask(decoder, QUESTIONS[:1], [tool(text={"type": "string", "minLength": 900})], max_new_tokens=40)
    assert (completion.tool_calls, completion.finish_reason) == ([], "length")


def test_tool_choice(decoder):
    tools = [tool("a"), tool("b")]
    assert ask(decoder, QUESTIONS[:1], tools, choice="b")[0].tool_calls[0].name == "b"
    for options in ({"choice": "none"}, {"choice": "auto"}, {"constrained": False}):
        [completion] = ask(decoder, QUESTIONS[:1], tools, **options)
        assert completion.tool_calls == []
        assert completion.content


def test_a_schema_that_nothing_satisfies_is_refused_by_name(decoder):
    with pytest.raises(InvalidInputError, match="for never"):
        ask(decoder, QUESTIONS, [tool(), tool("never", x={"type": "integer", "minimum": 2, "maximum": 1})])


def test_call_infers_a_missing_template_and_never_guesses_one(tiny_chatml, tiny_base, tmp_path):
    (file := tmp_path / "tools.json").write_text(json.dumps([tool(x={"const": 7}).as_function()]), "utf-8-sig")
    assert chatplate("call", tiny_chatml, "--tools", file, "Go.", "--tool-choice", "f").stdout == 'f({"x": 7})\n'
    free = ("--unconstrained", "--template", "chatml", "--tool-choice", "required")
    assert chatplate("call", tiny_chatml, "--tools", file, "Go.", *free).exit_code == 1
    refused = chatplate("call", tiny_base, "--tools", file, "Go.")
    assert (refused.exit_code, "--template" in refused.stderr) == (2, True)


def test_call_takes_a_batch_whose_rows_have_their_own_tools(tiny_chatml, tmp_path):
    yaml = "- name: f\r\n  input_schema: {properties: {on: {const: no}}, required: [on]}\r\n"
    (tools := tmp_path / "tools.YML").write_text(yaml, "utf-8-sig")
    rows = [
        {"question": "Go."},
        {"messages": [{"role": "user", "content": "Go."}], "tools": [tool("g", x={"const": 7}).as_function()]},
    ]
    (batch := tmp_path / "batch.jsonl").write_text("\r\n\r\n".join(map(json.dumps, rows)), "utf-8-sig")
    options = ("--batch", batch, "--template", "chatml", "--no-parallel", "--tool-choice", "required")
    printed = json.loads(chatplate("call", tiny_chatml, "--tools", tools, *options, "--json").stdout)
    assert len({row["tool_calls"][0].pop("id") for row in printed}) == 2
    assert [row["tool_calls"] for row in printed] == [
        [{"name": "f", "arguments": {"on": "no"}}],
        [{"name": "g", "arguments": {"x": 7}}],
    ]
    assert "line 1: No tools are given" in chatplate("call", tiny_chatml, *options).stderr
    batch.write_text(json.dumps(rows, indent=2))
    cut_off = chatplate("call", tiny_chatml, "--tools", tools, *options, "--max-new-tokens", 2)
    assert (cut_off.exit_code, "No valid call for question 2 (length)" in cut_off.stderr) == (1, True)


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 3}])
def test_the_logits_processor_guides_generate(tiny_chatml, options):
    tokenizer = AutoTokenizer.from_pretrained(tiny_chatml, padding_side="left", pad_token="<|endoftext|>")
    tokenizer.chat_template, network = TAGGED, AutoModelForCausalLM.from_pretrained(tiny_chatml)
    tools = [tool("exp", x=DIGIT), tool("exp10", on={"type": "boolean"})]
    processor = ToolDecLogitsProcessor(tokenizer, [one.as_openai() for one in tools], "required", parallel=False)
    torch.manual_seed(0)
    for questions in (QUESTIONS, QUESTIONS[:1]):
        inputs = tokenizer(list(map(processor.prompt, questions)), padding=True, return_tensors="pt")
        output = network.generate(**inputs, logits_processor=[processor], max_new_tokens=80, **options)
        for row in output[:, inputs["input_ids"].shape[1] :]:
            assert processor.parse(row).finish_reason == "tool_calls"


@pytest.mark.parametrize(("template", "shape"), [(CHATML, None), (TAGGED, "tags")], ids=["json", "tags"])
def test_a_verification_tries_the_users_tools(model, template, shape):
    trial = examine_tools(model, Template(name="mine", source=template), "given", tools=[tool(x=DIGIT)])["tool_trial"]
    [case] = trial.cases
    assert (case.unconstrained_valid, case.constrained_valid, trial.call_format) == (False, True, shape)
    assert case.removed_probability > 0.5


@pytest.mark.parametrize("template", [CHATML, TAGGED], ids=["json", "tags"])
def test_a_loop_in_python_goes_on_from_the_command_line(tiny_chatml, template, tmp_path):
    model, tools = load(tiny_chatml, template=template), [tool(x={"const": 7}).as_openai()]
    messages = [{"role": "user", "content": "Go."}]
    for _ in range(2):
        messages.append(chat(model, messages, tools, tool_choice={"type": "function", "function": {"name": "f"}}))
        [call] = messages[-1]["tool_calls"]
        assert (call["type"], call["function"]) == ("function", {"name": "f", "arguments": '{"x": 7}'})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Done."})
    assert messages[2]["tool_call_id"] != messages[4]["tool_call_id"]
    answer = chat(model, messages, tools, max_new_tokens=8)
    assert (answer["role"], "tool_calls" in answer) == ("assistant", False)
    (file := tmp_path / "chat.json").write_text(json.dumps({"messages": messages, "tools": tools}), "utf-8-sig")
    (source := tmp_path / "mine.jinja").write_text(template)
    printed = chatplate("call", tiny_chatml, "--chat", file, "--template", source, "--max-new-tokens", 8, "--json")
    assert json.loads(printed.stdout)["content"] == answer["content"]
    with pytest.raises(NoValidCallError, match="Raise max_new_tokens"):
        chat(model, messages, tools, tool_choice="required", max_new_tokens=4)


def test_auto_on_a_real_model_with_no_tool_training(real_chat):
    weather = Tool("get_weather", "Get the weather in a city.", tool(city={"type": "string"}).parameters)
    requests = [
        ToolRequest.asking(question, [weather]) for question in ("What is the weather in Paris?", "Who wrote Hamlet?")
    ]
    called, answered = load(real_chat).complete(requests, Decoding(max_new_tokens=24))
    assert [(call.name, call.arguments) for call in called.tool_calls] == [("get_weather", {"city": "Paris"})]
    assert (answered.tool_calls, "Shakespeare" in answered.content) == ([], True)


def test_tools_that_would_fill_the_context_are_described_briefly_or_shortlisted(model):
    decoder, wordy = ToolDecoder(model, CHATML), DIGIT | {"description": "word " * 3000}
    assert ask(decoder, QUESTIONS[:1], [tool(x=wordy)])[0].tool_calls
    many = [tool(f"tool_{number}") for number in range(1000)] + [tool("capital")]
    assert (
        "capital"
        in decoder.prompt(ToolRequest(ToolRequest.asking(QUESTIONS[0], []).messages, many, shortlist=999)).text
    )
    assert ask(decoder, QUESTIONS[:1], many)[0].tool_calls
    with pytest.raises(InvalidInputError, match="Shorten the chat"):
        ask(decoder, ["word " * 3000], many)
