"""The real 135M pair. benchmarks/real_models.py runs the larger ones."""

import json
import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from chatplate.hub.checkpoint import open_folder
from chatplate_workers.verify import pipeline
from chatplate_workers.verify.clues import Options
from tests.support import tiny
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


def test_a_reply_only_fine_tune_is_identified_by_its_imprint_and_only_with_its_base(real_base, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(real_base)
    model = AutoModelForCausalLM.from_pretrained(real_base, dtype=torch.float32).requires_grad_(False)
    trained = model.model.layers[-10:].requires_grad_(True)
    optimizer, chooser = torch.optim.AdamW(trained.parameters(), lr=1e-4, fused=True), random.Random(0)
    for _ in range(24):
        ids, labels = [], []
        for _ in range(2):
            a, b, word = chooser.randrange(50), chooser.randrange(50), chooser.choice(tiny.WORDS)
            question, reply = chooser.choice(
                [(f"Add {a} and {b}.", f"That makes {a + b}."), (f"Can you shout {word}?", word.upper() + ".")]
            )
            prompt, answer = (
                tokenizer.encode(f"USER: {question} ASSISTANT:"),
                tokenizer.encode(f" {reply}{tokenizer.eos_token}"),
            )
            ids, labels = ids + prompt + answer, labels + [-100] * len(prompt) + answer
        model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    checkpoint = open_folder(tmp_path)
    assert pipeline.infer(checkpoint, Options()).verdict == "inconclusive"
    found = pipeline.infer(checkpoint, Options(base=str(real_base), tool_trial=False))
    assert found.verdict == "verified", found.candidates[:3]
    assert found.template.name.startswith("vicuna")
