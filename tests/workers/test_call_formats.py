"""From a vendor's template to a grammar, a parser and a response template, with no model."""

import json
import random
import re

import pytest
from transformers.utils.chat_parsing import parse_response

from chatplate.chat.catalogue import find_template
from chatplate.tools.call_format import DELIMITER
from chatplate.tools.calls import ToolCall, as_message
from chatplate.tools.derive import reply_in
from chatplate.tools.requests import ToolRequest
from chatplate.tools.response_template import response_template
from chatplate.tools.schemas import Tool, parse_tools
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.tooldec.guide import Guide
from tests.support.tiny import make_tokenizer
from tests.support.walks import random_walk

QUESTION = "Which way?"


def typed(kind, **more):
    return {"type": kind, "description": "It.", **more}


def tool(name, required, **properties):
    return Tool(name, "Does it.", {"type": "object", "properties": properties, "required": required})


TOOLS = [
    tool(
        "plan.trip",
        ["city"],
        city=typed("string"),
        code=typed("string"),
        days=typed("integer", minimum=1),
        fast=typed("boolean"),
        stops=typed("array", items=typed("object", properties={"cost": typed("number"), "name": typed("string")})),
    ),
    tool("plan", [], mode=typed("string", enum=["on foot", "by sea"])),
]
TRIP = {"city": 'St. John\'s "Old" Town, é\\\n{x}', "code": "007", "days": 12, "fast": False}
TURNS = [
    [ToolCall(name="plan.trip", arguments=TRIP)],
    [ToolCall(name="plan.trip", arguments={"city": "7", "stops": [{"cost": -1.5, "name": "a b"}, {}]})],
    [ToolCall(name="plan", arguments={})],
    [ToolCall(name="plan", arguments={"mode": "by sea"}), ToolCall(name="plan.trip", arguments={"city": "Oban"})],
]


def guide_for(source, *, delimiters_are_tokens):
    tokenizer = make_tokenizer()
    if delimiters_are_tokens:
        delimiters = [one for one in DELIMITER.findall(source.replace('\\"', '"')) if not set(one) & set("=+'~\\(")]
        tokenizer.add_tokens(sorted(set(delimiters)), special_tokens=True)
    return Guide(Vocabulary(tokenizer), source, [0])


@pytest.fixture(scope="module")
def sources(test_data):
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(test_data.glob("templates/*/*.jinja"))}


@pytest.fixture(scope="module")
def formats(sources):
    """One template for each call format, and the templates that are refused."""
    from chatplate.tools.prompting import ToolPrompts

    prompts = {name: ToolPrompts(source, {"bos_token": "<s>", "eos_token": "</s>"}) for name, source in sources.items()}
    return {name: one.call_format for name, one in prompts.items() if one.is_native}, [
        name for name, one in prompts.items() if one.refusal
    ]


def test_nine_in_ten_formats_are_derived_and_all_four_shapes(formats):
    derived, refused = formats
    assert len(derived) >= 9 * len(refused), refused
    assert {one.shape for one in derived.values()} == {"json", "name_then_json", "tags", "call_syntax"}


@pytest.mark.parametrize("delimiters_are_tokens", [True, False])
def test_a_rendered_call_is_accepted_and_read_back(sources, formats, delimiters_are_tokens):
    failures = []
    for call_format, name in {one: name for name, one in formats[0].items()}.items():
        guide = guide_for(sources[name], delimiters_are_tokens=delimiters_are_tokens)
        call_format = guide.call_format
        for calls in TURNS[: 3 if call_format.separator is None else 4]:
            turn = as_message(calls, as_strings=call_format.takes_string_arguments)
            messages = [{"role": "user", "content": QUESTION}, turn]
            offered = [one.as_openai() for one in TOOLS]
            text = guide.vocabulary.render(sources[name], messages, tools=offered, add_generation_prompt=False)
            reply = reply_in(text.rpartition(QUESTION)[2], call_format)
            # One template adds instructions after the turn, and one escapes what it should not.
            reply = reply.partition("<|START_OF_TURN_TOKEN|>")[0].rstrip().replace("\\u00e9", "é")
            expected = [(call.name, call.arguments) for call in calls]
            for choice in ("required", "auto"):
                request = ToolRequest.asking(QUESTION, TOOLS, choice)
                matcher = guide.matcher(request, call_format.header)
                ending = call_format.end if call_format.end in guide.stop_texts else ""
                if not (matcher.consume_tokens(guide.vocabulary.encode(reply + ending)) and matcher.is_accepting()):
                    failures.append((name, choice, reply, matcher.get_error()[:80]))
            read = guide.read(request, call_format.header, reply, finished=True)
            if [(call.name, call.arguments) for call in read.tool_calls] != expected or read.content:
                failures.append((name, "ours", read))
            template = response_template(call_format)
            # transformers reads Python's literals only in a list of calls, and there only with proper escapes.
            is_list = template["fields"]["tool_calls"]["content"] == "python-call-list"
            if not delimiters_are_tokens and ("John's" if is_list else "{'cost'") not in reply:
                try:
                    parsed = parse_response(reply + call_format.end, template, prefix=call_format.header, tools=offered)
                except ValueError as error:
                    parsed = {"error": error}
                if [tuple(call["function"].values()) for call in parsed.get("tool_calls", [])] != expected:
                    failures.append((name, "transformers", parsed))
    assert not failures, "\n".join(str(one)[:420] for one in {one[:2]: one for one in failures}.values())


def test_reasoning_and_text_come_apart_from_the_call(sources):
    for name, fields in (("Qwen-Qwen3-0.6B", {"content": "On it."}), ("openai-gpt-oss-120b", {}), ("Cohere2MoE", {})):
        guide = guide_for(sources[name], delimiters_are_tokens=True)
        turn = as_message(TURNS[2]) | {"reasoning_content": "Let me see.", **fields}
        messages = [{"role": "user", "content": QUESTION}, turn]
        text = guide.vocabulary.render(sources[name], messages, add_generation_prompt=False)
        reply = reply_in(text.rpartition(QUESTION)[2], guide.call_format)
        request = ToolRequest.asking(QUESTION, TOOLS, "auto" if fields else "required")
        assert guide.matcher(request, guide.call_format.header).consume_tokens(guide.vocabulary.encode(reply)), name
        read = guide.read(request, guide.call_format.header, reply, finished=True)
        assert (read.reasoning, read.content, len(read.tool_calls)) == ("Let me see.", fields.get("content"), 1)


@pytest.mark.parametrize(
    "name",
    ["chatml", "Qwen3-Coder", "google-gemma-4-31B-it", "lfm2_2_5", "ByteDance-Seed-OSS", "deepseek-ai-DeepSeek-V4"],
)
def test_no_walk_through_a_grammar_gives_an_invalid_call(sources, test_data, name):
    guide = guide_for(sources.get(name) or find_template(name).source, delimiters_are_tokens=name != "Qwen3-Coder")
    chooser = random.Random(0)
    for path in sorted(test_data.glob("schemas/*.json")):
        request = ToolRequest.asking(
            QUESTION, parse_tools(json.loads(path.read_text(encoding="utf-8"))), "required", False
        )
        walks = [random_walk(guide, request, chooser) for _ in range(6)]
        assert any(walk.tool_calls for walk in walks), (path.name, walks[0])
        for walk in walks:
            # No grammar can keep a free key from repeating, or an exponent from overflowing.
            is_beyond_grammar = walk.unenforced or re.search(r"repeated|\d[eE]\+?\d{3}", walk.error or "")
            assert walk.tool_calls or walk.finish_reason == "length" or is_beyond_grammar, walk


def test_the_probes_of_each_schema_are_told_apart(test_data):
    guide = guide_for(find_template("chatml").source, delimiters_are_tokens=False)
    for name, probes in json.loads((test_data / "schema_probes.json").read_text(encoding="utf-8")).items():
        request = ToolRequest.asking(
            QUESTION, parse_tools(json.loads((test_data / f"schemas/{name}.json").read_bytes())), "required"
        )
        for call in probes["valid"] + probes["invalid"]:
            read = guide.read(request, "", text := json.dumps(call, ensure_ascii=False), finished=True)
            assert bool(read.tool_calls) == (call in probes["valid"]), call
            if guide.matcher(request, "\n").consume_tokens(guide.vocabulary.encode(text)):
                assert read.tool_calls or read.unenforced, call
