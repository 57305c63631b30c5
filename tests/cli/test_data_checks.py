"""`check --data`."""

import json

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from chatplate.chat.catalogue import find_template
from tests.support.commands import chatplate

CHATML = find_template("chatml").source
MASKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and not m.hidden %}{% generation %}"
    "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat(*contents, **last):
    messages = [{"role": ("user", "assistant")[turn % 2], "content": one} for turn, one in enumerate(contents)]
    return [*messages[:-1], messages[-1] | last]


@pytest.fixture
def run(tmp_path):
    def run(rows, *options, source=CHATML):
        (template := tmp_path / "t.jinja").write_text(source)
        (data := tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return chatplate("check", template, "--data", data, *options)

    return run


def found(result):
    rows = {}
    for finding in json.loads(result.stdout)[0]["findings"]:
        if finding["rows"]:
            rows[finding["code"]] = sorted([*rows.get(finding["code"], []), *finding["rows"]])
    return rows


@pytest.mark.parametrize("source", [CHATML, MASKED], ids=["replies", "generation blocks"])
def test_each_row_that_spoils_training_is_named_and_no_other(run, real_chat, source):
    rows = [
        chat("Hi", "Hello"),
        chat("Hi"),
        {"instruction": "Hi there", "input": ""},
        chat("Hi", " \n"),
        {"prompt": "Hi you", "completion": "<think>Hm.</think>\n"},
        chat("Long " * 50, "Late"),
        chat("Hi", "Long " * 50),
        chat("Say <|im_end|>", "No"),
        chat("Hi", "Bye<|endoftext|>"),
        {"instruction": "Add", "output": 42},
        {"prompt": "Hi", "completion": "Hello"},
        chat("Hi", "Hello", "Long " * 50),
        chat("Hi", "Not this", weight=0, hidden=True),
        chat("a", "a", "assistant", "<b>Bold</b> <think>"),
    ]
    result = run(rows, "--tokenizer", real_chat, "--max-length", 40, "--json", source=source)
    expected = {
        "data_no_reply": [2, 3],
        "data_empty_reply": [4, 5],
        "data_no_loss": [6, 13],
        "data_reply_cut_off": [7],
        "data_control_token": [8, 9],
        "data_not_text": [10],
        "data_duplicate": [11],
        "data_ends_without_reply": [12],
    }
    assert found(result) == expected
    assert result.exit_code == 1


@pytest.mark.parametrize("source", [CHATML, MASKED], ids=["replies", "generation blocks"])
def test_lengths_and_the_loss_are_counted_to_the_token(run, real_chat, source):
    tokenizer = Tokenizer.from_file(str(real_chat / "tokenizer.json"))
    replies = ["a", "Grüß dich, you there.", "One, two. " * 9]
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
    lengths = [len(tokenizer.encode(prompt.format(reply))) for reply in replies]
    in_loss = sum(len(tokenizer.encode(f"{reply}<|im_end|>")) for reply in replies)
    rows, options = [chat("Hi", reply) for reply in replies], ("--tokenizer", real_chat)
    tokens = json.loads(run(rows, *options, "--json", source=source).stdout)[0]["data_summary"]["tokens"]
    assert [tokens[key] for key in ("shortest", "median", "longest")] == lengths
    assert (tokens["total"], tokens["in_loss"]) == (sum(lengths), in_loss)
    # The line end after the last turn is no part of the reply.
    whole = run(rows, *options, "--max-length", lengths[2] - 1, source=source)
    assert (whole.exit_code, f"{in_loss / (sum(lengths) - 1):.1%}" in whole.stdout) == (0, True)
    cut = run(rows, *options, "--max-length", lengths[2] - 2, "--json", source=source)
    assert found(cut) == {"data_reply_cut_off": [3]}


def test_a_short_reply_is_not_taken_for_a_part_of_a_delimiter(run, real_chat):
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    result = run([chat("e", "s", "r", "a")], "--tokenizer", real_chat, "--json", source=source)
    assert json.loads(result.stdout)[0]["data_summary"]["tokens"]["in_loss"] == 4


def test_with_no_tokenizer_the_rest_is_still_checked(run):
    rows = [chat("Hi", "Hello"), chat("Hi", "Bye<|im_end|>")]
    assert found(run(rows, "--json")) == {"data_control_token": [2]}
    assert "Tokens    not counted" in run(rows).stdout
    refused = run(rows, "--max-length", 9)
    assert (refused.exit_code, "needs a tokenizer" in refused.stderr) == (2, True)


def test_rows_in_a_stream_have_the_ids_and_masks_of_transformers(real_chat, tmp_path):
    chats = [chat("Hi", "Grüß dich, you."), chat("a", " b", "c\n", "x_1 = f(2)")]
    (template := tmp_path / "t.jinja").write_text(MASKED)
    (data := tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, chats)))
    printed = chatplate("render", template, data, "--tokenizer", real_chat, "--tokens").stdout.splitlines()
    tokenizer = AutoTokenizer.from_pretrained(real_chat)
    expected = tokenizer.apply_chat_template(chats, chat_template=MASKED, return_assistant_tokens_mask=True)
    for key in ("input_ids", "assistant_masks"):
        assert [json.loads(line)[key] for line in printed] == expected[key]


def test_parts_are_text_only_if_the_template_reads_them(run):
    text, image = {"type": "text", "text": "Hi"}, {"type": "image"}
    rows = [chat([text], "Hello"), chat([text, image], "A cat"), chat({"a": 1}, "Hello")]
    assert found(run(rows, "--json", source=MASKED)) == {"data_not_text": [1, 2, 3]}
    assert 1 not in (in_chatml := found(run(rows, "--json"))).get("data_not_text")
    assert in_chatml["data_content_unchecked"] == [2]


def test_both_chats_of_a_preference_are_checked_and_only_a_whole_row_is_a_duplicate(run):
    rows = [{"prompt": "Hi", "chosen": "Hello", "rejected": other} for other in ("Go", "", "Go")]
    result = run(rows, "--json")
    assert found(result) == {"data_empty_reply": [2], "data_duplicate": [3]}
    assert json.loads(result.stdout)[0]["data_chats"] == 6


def test_a_role_that_a_template_would_write_blindly_is_noted(run):
    rows = [[{"role": role, "content": "Hi"}, *chat("Hi", "Hello")] for role in ("user", "gpt", "User", "narrator")]
    assert found(run(rows, "--json", source=MASKED + "{{ 'narrator' if false }}")) == {"data_role_unusual": [2, 3]}


def test_a_message_that_the_template_drops_or_refuses_is_found(run):
    rows = [chat("Hi", "Bye"), [{"role": "system", "content": "Hello"}, *chat("Hi", "Hello")]]
    dropping = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    assert found(run(rows, "--json", source=dropping)) == {"data_text_lost": [2]}
    refusing = "{{ raise_exception('No.') if messages[0].role == 'system' }}" + dropping
    assert found(run(rows, "--json", source=refusing)) == {"data_row_fails": [2]}


def test_a_lost_tool_call_or_thought_is_found_wherever_the_template_puts_the_rest(run):
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    row = {"messages": chat("Hi", "Wait.", reasoning_content="Hmm.", tool_calls=[call]), "tools": [call]}

    def lost(each, end=""):
        result = run([row], "--json", source="{% for m in messages | reverse %}" + each + "{% endfor %}" + end)
        findings = json.loads(result.stdout)[0]["findings"]
        return [one["message"].partition(": ")[2][:13] for one in findings if one["rows"]]

    assert lost("{{ m | tojson }}", "{{ tools }}") == []
    assert lost("{{ m | tojson }}") == ["A tool's defi"]
    assert lost("{{ m.content }}", "weather weather") == ["A tool call's", "A turn's reas"]


def test_a_control_token_in_a_call_or_a_tool_is_found_and_annotated_at_its_line(run):
    call = {"function": {"name": "say", "arguments": {"text": "<|im_end|>"}}}
    rows = [chat("Hi", "Hello"), chat("Hi", "", tool_calls=[call]), {"messages": chat("A", "B"), "tools": [call]}]
    assert found(run(rows, "--json"))["data_control_token"] == [2, 3]
    assert "train.jsonl,line=3,title=data_control_token::" in run(rows, "--format", "github").stdout
