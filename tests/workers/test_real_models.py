"""The real 135M pair. benchmarks/real_models.py runs the larger ones."""

import json

from tests.support.commands import chatplate, report

WEATHER = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def test_a_base_model_is_not_a_chat_model(real_base):
    found = report("infer", real_base, "--weights-only")
    assert (found["verdict"], found["template"]) == ("not_chat", None)


def test_alpaca_is_a_mismatch_although_the_model_answers_in_it(real_chat_stripped):
    found = report("verify", real_chat_stripped, "--template", "alpaca")
    assert (found["verdict"], found["template"]) == ("mismatch", None)
    assert found["candidates"][0]["name"] == "chatml"


def test_the_vendors_own_template_is_verified_against_its_base(real_chat, real_base):
    found = report("verify", real_chat, "--base", real_base)
    assert (found["verdict"], found["subject"], found["stop_tokens"]) == ("verified", "shipped", ["<|im_end|>"])
    assert "SmolLM" in found["template"]["source"]
    assert all(case["constrained_valid"] for case in found["tool_trial"]["cases"])


def test_call_makes_the_right_call(real_chat, tmp_path):
    (tools := tmp_path / "tools.json").write_text(json.dumps([WEATHER]))
    result = chatplate("call", real_chat, "--tools", tools, "What is the weather in Paris?", "--json")
    assert result.exit_code == 0
    assert json.loads(result.stdout)["tool_calls"] == [{"name": "get_weather", "arguments": {"city": "Paris"}}]
