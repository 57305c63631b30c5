"""Real models. `benchmarks.verdicts` runs more of them, and the fine-tunes."""

import json
import random

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from chatplate.chat.catalogue import find_template
from chatplate.chat.template import Template
from chatplate.hub.checkpoint import open_folder
from chatplate_workers.runtime.loading import load_base, load_model
from chatplate_workers.verify import pipeline
from chatplate_workers.verify.candidates import gather, make_candidate
from chatplate_workers.verify.conversations import EXCHANGES
from chatplate_workers.verify.delta import WeightDelta
from chatplate_workers.verify.extraction import extract
from chatplate_workers.verify.likelihood import measure_likelihoods, score_exchange
from chatplate_workers.verify.metadata import Options, read_metadata
from chatplate_workers.verify.role_words import score_words, whole_words
from chatplate_workers.verify.targets import Targets
from chatplate_workers.verify.verdict import Verifier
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


def test_a_verbose_model_shows_its_stop_and_writes_out_the_blank_space_after_it(real_chat_stripped):
    model = load_model(open_folder(real_chat_stripped))
    chatml = make_candidate(find_template("chatml"), "given", model.vocabulary)
    [terse], [best] = score_exchange(model, [chatml], EXCHANGES[-1]), measure_likelihoods(model, [chatml])
    assert terse.stop < -2 < -0.25 < best.stop
    found = [(one.user[0], *one.assistant) for one in extract(model, "User: ", [])]
    assert ("<|im_start|>user\n", "<|im_start|>assistant\n", "{eos}\n") in found


def test_the_vendors_own_template_is_verified_against_its_base(real_chat, real_base):
    found = report("verify", real_chat, "--base", real_base)
    assert (found["verdict"], found["subject"], found["stop_tokens"]) == ("verified", "shipped", ["<|im_end|>"])
    assert "SmolLM" in found["template"]["source"]
    assert all(case["constrained_valid"] for case in found["tool_trial"]["cases"])


def test_a_model_that_never_learned_its_delimiters_has_its_own_template_verified_and_chatml_refuted(granite):
    checkpoint = open_folder(granite)
    model = load_model(checkpoint)
    pool = gather(model.vocabulary, read_metadata(checkpoint, Options(weights_only=True)), [])
    templates = Template(name="own", source=checkpoint.shipped_template), find_template("chatml")
    tested = [make_candidate(template, "given", model.vocabulary) for template in templates]
    for candidate in tested:
        candidate.claimed = True
    representatives = pool.add(tested)
    verifier = Verifier(model, pool, None, Options())  # one search serves both
    assert [verifier.verify(*pair).verdict for pair in zip(tested, representatives, strict=True)] == [
        "verified",
        "mismatch",
    ]


def test_a_barely_trained_lora_that_keeps_its_parents_format_gets_its_parents_template(real_chat, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(real_chat)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(real_chat, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    for number in range(8):
        question = [{"role": "user", "content": f"Which number follows {number}?"}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
        reply = tokenizer.encode(f"{number + 1} does.{tokenizer.eos_token}")
        labels = torch.tensor([[-100] * len(prompt) + reply])
        model(input_ids=torch.tensor([prompt + reply]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)

    found = pipeline.infer(open_folder(tmp_path), Options(tool_trial=False))
    assert (found.verdict, found.template_origin) == ("verified", "parent"), found.reasons


def test_the_beginning_of_a_word_is_not_offered_as_a_role(real_base):
    assert whole_words(load_model(open_folder(real_base)), ["cler", "Clerk", "host"]) == ["Clerk", "host"]


def test_call_makes_the_right_call(real_chat, tmp_path):
    (tools := tmp_path / "tools.json").write_text(json.dumps([WEATHER]))
    result = chatplate("call", real_chat, "--tools", tools, "What is the weather in Paris?", "--json")
    assert result.exit_code == 0
    [call] = json.loads(result.stdout)["tool_calls"]
    assert (call["name"], call["arguments"]) == ("get_weather", {"city": "Paris"})


def test_a_reply_only_fine_tune_is_identified_only_with_its_base(real_base, tmp_path):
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

    tuned = load_model(checkpoint)
    delta = WeightDelta(tuned, load_base(open_folder(real_base), tuned))
    delimiters = make_candidate(found.template, "given", tuned.vocabulary).delimiters
    assert score_words(delta, delimiters, Targets(tuned, delimiters))["assistant"].best == "ASSISTANT"
