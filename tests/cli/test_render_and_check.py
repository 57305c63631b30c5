import json
import shutil
import subprocess
import sys

import gguf
import pytest
from transformers import AutoTokenizer

from chatplate.chat.catalogue import find_template
from tests.support import tiny
from tests.support.commands import chatplate, edit_json

CHATML = find_template("chatml").source
NO_PROMPT = CHATML.replace("if add_generation_prompt", "if false")
MASKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
CHAT = [{"role": "user", "content": "Grüß dich"}, {"role": "assistant", "content": "Hello "}]


@pytest.fixture
def folder(tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "model/generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    (tmp_path / "chat.json").write_text(json.dumps(CHAT), "utf-8-sig")
    return tmp_path / "model"


def checked(*arguments):
    result = chatplate("check", *arguments, "--json")
    printed = json.loads(result.stdout)
    assert result.exit_code == any(one["severity"] == "error" for row in printed for one in row["findings"])
    return printed


def codes(row):
    return [finding["code"] for finding in row["findings"]]


def test_render_prints_the_exact_bytes(folder):
    chat = folder.parent / "chat.json"
    prefix = "<|im_start|>user\nGrüß dich<|im_end|>\n<|im_start|>assistant\nHello "
    assert chatplate("render", "chatml", chat).stdout == prefix + "<|im_end|>\n"
    assert chatplate("render", "chatml", chat, "--continue-final-message").stdout == prefix
    refused = chatplate("render", "chatml", chat, "--continue-final-message", "reasoning_content")
    assert (refused.exit_code, "has no 'reasoning_content'" in refused.stderr) == (2, True)


def test_render_takes_named_templates_variables_documents_and_a_date(folder, tmp_path):
    named = {"default": "{{ eos_token }}{{ mood }}{{ strftime_now('%Y') }}", "tool_use": "{{ tools | tojson }}"}
    named |= {"rag": "{{ documents[0].text }}"}
    edit_json(folder / "tokenizer_config.json", chat_template=[{"name": k, "template": v} for k, v in named.items()])
    (extra := tmp_path / "extra.yaml").write_text("- {text: 1e3, z: on}")

    def rendered(*options):
        return chatplate("render", folder, tmp_path / "chat.json", *options).stdout

    assert rendered("--var", "mood=false", "--date", "1999-12-31") == "<|endoftext|>False1999"
    assert rendered("--tools", extra) == '[{"text": 1000.0, "z": "on"}]'
    assert rendered("--documents", extra, "--name", "rag") == "1000.0"


def test_token_ids_and_the_loss_mask_are_those_of_transformers(real_chat, folder, tmp_path):
    (file := tmp_path / "masked.jinja").write_text(MASKED)
    for model in (folder, real_chat):
        tokenizer = AutoTokenizer.from_pretrained(model)
        expected = tokenizer.apply_chat_template(CHAT, chat_template=MASKED, return_assistant_tokens_mask=True)
        arguments = ("render", file, tmp_path / "chat.json", "--tokenizer", model, "--tokens")
        printed = json.loads(chatplate(*arguments, "--json").stdout)
        assert [printed[key] for key in ("input_ids", "assistant_masks")] == [
            expected["input_ids"],
            expected["assistant_masks"],
        ]
    assert chatplate(*arguments).stdout.splitlines()[-1].split()[1:] == ["2", "control", "loss", "'<|im_end|>'"]


def test_a_training_set_streams_and_its_bad_rows_are_listed(tmp_path):
    lost = [*CHAT, {"role": "tool", "content": "42"}]
    lines = [
        json.dumps({"messages": CHAT}),
        "",
        "{broken",
        json.dumps(lost),
        '[{"role": "user", "content": "\\ud800"}]',
    ]
    (data := tmp_path / "train.JSONL").write_text("\r\n".join(lines + lines[:1] * 300), "utf-8-sig")
    (file := tmp_path / "t.jinja").write_text("{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}")
    result = chatplate("render", file, data)
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert (result.exit_code, len(rows), rows[-1]["prompt"]) == (1, 304, "Grüß dichHello ")
    assert [row["line"] for row in rows if "error" in row] == [3, 5]
    found = [(one["code"], one["rows"]) for one in checked(file, "--data", data)[0]["findings"] if one["rows"]]
    assert sorted(found) == [("data_row_fails", [3]), ("data_row_fails", [5]), ("data_text_lost", [4])]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(map(json.dumps, [CHAT, CHAT[:1]])),
        json.dumps([{"messages": CHAT}, {"conversations": CHAT[:1]}], indent=2),
        json.dumps([CHAT, CHAT[:1]]),
    ],
    ids=["lines", "a list of objects", "a list of lists"],
)
def test_a_training_set_is_lines_or_one_list(tmp_path, text):
    (data := tmp_path / "train.jsonl").write_text(text)
    rows = [json.loads(line) for line in chatplate("render", "chatml", data).stdout.splitlines()]
    assert [(row["line"], "Hello" in row["prompt"]) for row in rows] == [(1, True), (2, False)]
    [result] = checked("chatml", "--data", data.rename(tmp_path / "train.json"))
    assert (codes(result), result["data_chats"]) == ([], 2)


def test_render_tells_a_list_of_chats_from_a_list_of_messages(tmp_path):
    (data := tmp_path / "train.json").write_text(json.dumps([{"messages": CHAT}, {"text": "Hi"}]))
    first, second = map(json.loads, chatplate("render", "chatml", data).stdout.splitlines())
    assert ("Grüß" in first["prompt"], "It has `text`, but no `messages`" in second["error"]) == (True, True)
    assert "train.json, row 2:" in checked("chatml", "--data", data)[0]["findings"][0]["message"]


def test_both_chats_of_a_preference_row_are_checked(tmp_path):
    row = {"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": [{"role": "assistant", "content": None}]}
    (data := tmp_path / "pairs.jsonl").write_text(json.dumps(row))
    [result] = checked("chatml", "--data", data)
    assert (codes(result), result["findings"][0]["rows"], result["data_chats"]) == (["data_text_lost"], [1], 2)


def test_a_role_that_a_template_would_write_blindly_is_noted(tmp_path):
    rows = [[{"role": role, "content": "Hi"}] for role in ("user", "gpt", "User", "narrator")]
    (data := tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (file := tmp_path / "t.jinja").write_text(MASKED + "{{ 'narrator' if false }}")
    findings = checked(file, "--data", data)[0]["findings"]
    assert [one["rows"] for one in findings if one["code"] == "data_role_unusual"] == [[3], [2]]


def test_a_lost_tool_call_or_thought_is_found_wherever_the_template_puts_the_rest(tmp_path):
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    reply = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hmm.", "tool_calls": [call]}
    (data := tmp_path / "train.jsonl").write_text(json.dumps({"messages": [CHAT[0], reply], "tools": [call]}))

    def lost(each, end=""):
        (file := tmp_path / "t.jinja").write_text("{% for m in messages | reverse %}" + each + "{% endfor %}" + end)
        return [
            one["message"].partition(": ")[2][:13]
            for one in checked(file, "--data", data)[0]["findings"]
            if one["rows"]
        ]

    assert lost("{{ m | tojson }}", "{{ tools }}") == []
    assert lost("{{ m | tojson }}") == ["A tool's defi"]
    assert lost("{{ m.content }}", "weather weather") == ["A tool call's", "A turn's reas"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("chat.json", b"", "it is empty"),
        ("chat.json", b"```json\n[]\n```", "line 1: Expecting value near '```json"),
        ("chat.json", b'[{"role": "user"},\n]', '"user"}, ]'),
        ("chat.json", b'[{"from": "human", "value": "Hi"}]', "ShareGPT"),
        ("chat.json", b'{"instruction": "Hi", "output": "Hello"}', "It has `instruction`, `output`, but no `messages`"),
        ("train.jsonl", b"prompt,completion\nHi,Hello", "it starts with 'prompt,completion'"),
        ("train.jsonl", json.dumps(CHAT).encode("utf-16"), "is not JSON in UTF-8"),
    ],
)
def test_a_file_in_another_form_is_refused_with_the_cause(tmp_path, name, content, cause):
    (file := tmp_path / name).write_bytes(content)
    result = chatplate("render", "chatml", file)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_a_doubtful_template_is_never_guessed(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jinja").write_text("\n", "utf-8-sig")
    assert "is empty" in chatplate("render", "empty.jinja", "chat.json").stderr
    assert "Did you mean chatml@1?" in chatplate("render", "chat-ml", "chat.json").stderr
    folder = folder.rename("alpaca")
    assert "### Instruction" in chatplate("render", "alpaca", "chat.json", "--var", "eos_token=.").stdout
    (folder / "chat_template.jinja").write_text(CHATML)
    assert "Write ./alpaca or alpaca@1." in chatplate("render", "alpaca", "chat.json").stderr
    assert "<|im_start|>" in chatplate("render", "./alpaca", "chat.json").stdout


def test_check_reads_every_kind_of_target(folder, tmp_path, hub):
    edit_json(folder / "tokenizer_config.json", chat_template=NO_PROMPT)
    remote = hub.add({file.name: file.read_bytes() for file in folder.iterdir()}).id
    (file := tmp_path / "alone.jinja").write_text(NO_PROMPT, "utf-8-sig")
    config = shutil.copy(folder / "tokenizer_config.json", tmp_path / "renamed.json")
    writer = gguf.GGUFWriter(binary := tmp_path / "model.GGUF", "llama")
    writer.add_chat_template(NO_PROMPT)
    writer.add_token_list(["a", "<|im_start|>", "<|im_end|>"])
    writer.add_token_types([1, 3, 3])
    writer.add_token_scores([0.0, 1.0, 2.0])
    writer.add_eos_token_id(2)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    targets = [folder, remote, file, config, folder / "tokenizer_config.json", binary]
    printed = checked(*targets)
    assert [row["target"] for row in printed] == list(map(str, targets))
    assert all(codes(row)[0] == "generation_prompt_ignored" for row in printed)
    binary.write_bytes(binary.read_bytes()[:200])
    assert "cut short" in chatplate("check", binary).stderr


def test_copies_that_disagree_and_a_bom_that_transformers_would_keep_are_found(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=NO_PROMPT)
    (folder / "chat_template.jinja").write_text(CHATML, "utf-8-sig")
    assert {"copies_disagree", "invisible_characters"} <= set(codes(checked(folder)[0]))


def test_fix_mends_every_copy_and_no_other_byte(folder):
    config = folder / "tokenizer_config.json"
    config.write_text(f'{{ "z" : 1.0,\n"chat_template": {json.dumps(NO_PROMPT)}, "eos_token": "<|im_end|>"}}')
    (folder / "chat_template.jinja").write_text(NO_PROMPT)
    result = chatplate("check", folder, "--fix")
    assert (result.exit_code, "+{%- if add_generation_prompt" in result.stdout) == (0, True)
    mended = (folder / "chat_template.jinja").read_text()
    assert config.read_text() == f'{{ "z" : 1.0,\n"chat_template": {json.dumps(mended)}, "eos_token": "<|im_end|>"}}'
    assert codes(checked(folder)[0]) == []


def test_checking_imports_no_model_library_and_creates_no_store(folder, tmp_path):
    (folder / "chat_template.jinja").write_text(CHATML)
    script = (
        "import sys; from chatplate.cli.main import main; main(['check', sys.argv[1]], standalone_mode=False); "
        "print({'torch', 'transformers', 'sqlalchemy', 'huggingface_hub'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True).endswith("set()\n")
    assert not (tmp_path / "home").exists()
