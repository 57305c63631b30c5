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


def test_fix_repairs_every_copy_and_no_other_byte(folder):
    config = folder / "tokenizer_config.json"
    config.write_text(f'{{ "z" : 1.0,\n"chat_template": {json.dumps(NO_PROMPT)}, "eos_token": "<|im_end|>"}}')
    (folder / "chat_template.jinja").write_text(NO_PROMPT)
    result = chatplate("check", folder, "--fix")
    assert (result.exit_code, "+{%- if add_generation_prompt" in result.stdout) == (0, True)
    fixed = (folder / "chat_template.jinja").read_text()
    assert config.read_text() == f'{{ "z" : 1.0,\n"chat_template": {json.dumps(fixed)}, "eos_token": "<|im_end|>"}}'
    assert codes(checked(folder)[0]) == []


def test_checking_imports_no_model_library_and_creates_no_store(folder, tmp_path):
    (folder / "chat_template.jinja").write_text(CHATML)
    script = (
        "import sys; from chatplate.cli.main import main; main(['check', sys.argv[1]], standalone_mode=False); "
        "print({'torch', 'transformers', 'sqlalchemy', 'huggingface_hub'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True).endswith("set()\n")
    assert not (tmp_path / "home").exists()
