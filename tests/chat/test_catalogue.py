import re
from collections import defaultdict
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chatplate.chat.catalogue import find_template, formats
from chatplate.chat.formats import ChatFormat
from chatplate.chat.rendering import render
from chatplate.errors import TemplateError

TOKENS = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
TEXTS = ("Be brief.", "Name a colour.", "Teal.", "And another?")
LISTED = [name for name in formats() if not name.endswith("-no-preamble")]

every_format = pytest.mark.parametrize("name", formats())


def chat(contents=TEXTS):
    roles = ("system", "user", "assistant", "user")
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]


def in_parts(messages):
    def parts(text):
        return [{"type": "text", "text": text[:3]}, {"type": "text", "text": text[3:]}]

    return [{**message, "content": parts(message["content"])} for message in messages]


def written(name, messages, *, prompt=True, tokens=TOKENS):
    return render(find_template(name).source, messages, variables=tokens, add_generation_prompt=prompt)


def lookalikes(names, messages):
    groups = defaultdict(list)
    for name in names:
        groups[written(name, messages).removeprefix("<BOS>")].append(name)
    return [group for group in groups.values() if len(group) > 1]


class Vendor(NamedTuple):
    format: str
    file: str
    bos: str = ""
    eos: str = ""
    left_out: tuple[str, ...] = ()  # patterns for what the vendor writes and we do not


OPEN_THOUGHT = r"<think>\n\Z"
EMPTY_THOUGHT = "<think></think>"
LLAMA_DATES = r"Cutting Knowledge Date: .*\nToday Date: .*\n\n"
LLAMA = ("<|begin_of_text|>", "<|eot_id|>")
MISTRAL = ("<s>", "</s>")
GEMMA = ("<bos>", "<eos>")
COHERE = ("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>")
DEEPSEEK = ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>")  # noqa: RUF001

VENDORS = [
    Vendor("chatml", "llama.cpp/Qwen-Qwen2.5-7B-Instruct", eos="<|im_end|>"),
    Vendor("chatml", "llama.cpp/Qwen-Qwen3-0.6B", eos="<|im_end|>"),
    Vendor("chatml", "llama.cpp/Qwen3.5-4B", eos="<|im_end|>", left_out=(OPEN_THOUGHT,)),
    Vendor("chatml", "trl/nemotron_3_nano", "<s>", "<|im_end|>", (EMPTY_THOUGHT, OPEN_THOUGHT)),
    Vendor(
        "chatml",
        "llama.cpp/HuggingFaceTB-SmolLM3-3B",
        eos="<|im_end|>",
        left_out=(r"(?s)## Metadata\n.*## Custom Instructions\n\n", r"\n\n(?=<\|im_end\|>)"),
    ),
    Vendor("chatml-bos", "llama.cpp/LFM2-8B-A1B", "<|startoftext|>", "<|im_end|>"),
    Vendor("llama-3", "trl/llama3", *LLAMA),
    Vendor("llama-3", "llama.cpp/meta-llama-Llama-3.1-8B-Instruct", *LLAMA, (LLAMA_DATES,)),
    Vendor("llama-3", "llama.cpp/meta-llama-Llama-3.2-3B-Instruct", *LLAMA, (LLAMA_DATES,)),
    Vendor("gemma", "trl/gemma3", *GEMMA),
    Vendor("gemma-4", "trl/diffusion_gemma", *GEMMA),
    Vendor("gemma-4", "llama.cpp/google-gemma-4-31B-it", *GEMMA, (r"<\|channel>thought\n<channel\|>\Z",)),
    Vendor("phi-3", "llama.cpp/microsoft-Phi-3.5-mini-instruct", "<s>", "<|endoftext|>"),
    Vendor("command-r", "trl/cohere", *COHERE),
    Vendor("command-r7b", "trl/cohere2", *COHERE, (r"(?s)# System Preamble\n.*preamble instructions\.\n",)),
    Vendor("granite", "llama.cpp/ibm-granite-granite-3.3-2B-Instruct", eos="<|end_of_text|>"),
    Vendor("mistral-tekken", "llama.cpp/mistralai-Mistral-Nemo-Instruct-2407", *MISTRAL),
    Vendor("mistral-7-tekken", "llama.cpp/Mistral-Small-3.2-24B-Instruct-2506", *MISTRAL),
    Vendor("mistral-7-tekken", "llama.cpp/mistralai-Ministral-3-14B-Reasoning-2512", *MISTRAL),
    Vendor("deepseek-v3", "trl/deepseekv3", *DEEPSEEK, (OPEN_THOUGHT,)),
    Vendor("deepseek-v3", "llama.cpp/deepseek-ai-DeepSeek-R1-Distill-Llama-8B", *DEEPSEEK, (OPEN_THOUGHT,)),
    Vendor("deepseek-v4", "llama.cpp/deepseek-ai-DeepSeek-V3.1", *DEEPSEEK, ("<think>",)),
    Vendor("deepseek-v4", "llama.cpp/deepseek-ai-DeepSeek-V3.2", *DEEPSEEK, ("<think>",)),
    Vendor("deepseek-v4", "llama.cpp/deepseek-ai-DeepSeek-V4", *DEEPSEEK),
    Vendor("glm-4-5", "llama.cpp/GLM-4.6", eos="<|endoftext|>"),
    Vendor("glm-4-7", "llama.cpp/GLM-4.7-Flash", eos="<|endoftext|>"),
    Vendor(
        "glm-4-7",
        "llama.cpp/GLM-5.2",
        eos="<|endoftext|>",
        left_out=(r"<\|system\|>Reasoning Effort: Max", "<think>(?=</think>)"),
    ),
    Vendor(
        "harmony",
        "llama.cpp/openai-gpt-oss-120b",
        "<|startoftext|>",
        "<|return|>",
        (r"You are ChatGPT.*\nKnowledge cutoff: .*\nCurrent date: .*\n\n",),
    ),
    Vendor("kimi", "llama.cpp/moonshotai-Kimi-K2", "[BOS]", "[EOS]"),
    Vendor("kimi", "llama.cpp/Kimi-K2-Thinking", "[BOS]", "[EOS]", (EMPTY_THOUGHT,)),
    Vendor("seed", "llama.cpp/ByteDance-Seed-OSS", "<seed:bos>", "<seed:eos>"),
    Vendor("apertus", "llama.cpp/Apertus-8B-Instruct", "<s>", "<|assistant_end|>"),
    Vendor("rwkv-world", "llama.cpp/llama-cpp-rwkv-world", "<s>", "\n\n"),
]


@pytest.mark.parametrize("vendor", VENDORS, ids=lambda vendor: vendor.file)
def test_a_plain_chat_renders_as_the_vendor_renders_it(vendor, test_data):
    source = (test_data / "templates" / f"{vendor.file}.jinja").read_text(encoding="utf-8")
    tokens = {"bos_token": vendor.bos, "eos_token": vendor.eos}
    expected = render(source, chat(), variables=tokens, add_generation_prompt=True)
    for pattern in vendor.left_out:
        expected, removed = re.subn(pattern, "", expected)
        assert removed, pattern
    assert written(vendor.format, chat(), tokens=tokens) == expected


@every_format
def test_an_entry_says_who_uses_it_where_it_is_from_and_how_it_stops(name):
    chat_format = formats()[name]
    assert chat_format.used_by
    assert re.match(r"[\w.-]+/[\w.-]+", chat_format.source)
    assert chat_format.stop
    assert all(chat_format.stop)


def test_listed_formats_differ_by_more_than_a_preamble_or_bos():
    repeats = sum(len(group) - 1 for group in lookalikes(LISTED, chat()))
    assert len(LISTED) - repeats >= 64


def test_no_two_formats_are_the_same():
    renderings = {
        tuple(written(name, messages).removeprefix("<BOS>") for messages in (chat(), chat()[1:])) for name in formats()
    }
    assert len(renderings) == len(formats())


def test_a_variant_without_its_preamble_is_listed_only_when_it_is_new():
    assert {"alpaca-no-preamble", "vicuna-no-preamble"} <= formats().keys()
    assert "chatqa-no-preamble" not in formats()
    for group in lookalikes(formats(), chat()[1:]):
        assert set(group) <= set(LISTED)


@every_format
def test_every_stop_string_follows_a_reply(name):
    reply, question = TEXTS[2:]
    between_turns = written(name, chat()[1:]).partition(reply)[2].partition(question)[0]
    at_the_end = written(name, chat()[1:3], prompt=False).partition(reply)[2]
    for stop in formats()[name].stop:
        text = stop.replace("{eos}", "<EOS>")
        assert text in between_turns or text in at_the_end


@every_format
def test_the_generation_prompt_does_not_end_in_a_space(name):
    assert not written(name, chat()).endswith(" ")


@every_format
@settings(derandomize=True, max_examples=4, deadline=None, database=None)
@given(texts=st.lists(st.text(max_size=12), min_size=4, max_size=4))
def test_message_text_survives_verbatim(name, texts):
    texts = [f" {text}{{{{ 1 }}}} {{eos}}\r\n" for text in texts]
    replacements = dict(zip(TEXTS, texts, strict=True))
    pattern = "|".join(map(re.escape, TEXTS))
    expected, count = re.subn(pattern, lambda match: replacements[match[0]], written(name, chat()))
    assert count == len(TEXTS)
    assert written(name, chat(texts)) == expected


@every_format
def test_text_parts_render_like_a_string(name):
    assert written(name, in_parts(chat())) == written(name, chat())


@every_format
def test_tool_calls_and_unknown_roles_are_refused(name):
    call = {"type": "function", "function": {"name": "now", "arguments": {}}}
    with pytest.raises(TemplateError, match="Tool calls are not supported"):
        written(name, [*chat(), {"role": "assistant", "content": "", "tool_calls": [call]}])
    with pytest.raises(TemplateError, match=r"Only .*user and assistant messages"):
        written(name, [*chat(), {"role": "narrator", "content": "Later."}])


@pytest.mark.parametrize("messages", [chat(), chat()[1:]], ids=["system", "no system"])
def test_rounds_count_from_one(messages):
    assert re.findall(r"\[Round (\w+)\]", written("chatglm-2", messages)) == ["1", "2"]


def test_the_reply_that_ends_a_chat_can_close_differently():
    assert written("harmony", chat()[:3], prompt=False).endswith("Teal.<|return|>")
    assert written("harmony", chat()[:3]).endswith("Teal.<|end|><|start|>assistant")


def test_a_system_message_for_the_last_user_turn_survives_a_final_reply():
    expected = "<BOS>[INST]Be brief.\n\nName a colour.[/INST]Teal.<EOS>"
    assert written("mistral-tekken", chat()[:3], prompt=False) == expected


def test_a_required_system_turn_is_written_empty():
    assert written("nemotron-mini", chat()[1:]) == written("nemotron-mini", chat(("", *TEXTS[1:])))


def test_a_format_with_a_prefix_has_no_bos_variant():
    assert find_template("glm-4-bos") is None


def test_a_format_needs_only_a_name_and_delimiters():
    source = ChatFormat(name="bare", user=("Q: ", "\n"), assistant=("A: ", "\n")).template().source
    assert render(source, chat()[1:2], add_generation_prompt=True) == "Q: Name a colour.\nA:"
