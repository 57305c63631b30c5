"""`check` on whole repositories: settings, GGUF files and adapters, --fix, and the gate for CI."""

import json
import re
import shutil
from pathlib import Path

import gguf
import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from chatplate import check_template
from chatplate.chat.catalogue import find_template
from chatplate.hub.checkpoint import Checkpoint
from chatplate.hub.template_files import in_checkpoint
from tests.support.commands import chatplate, edit_json

CHATML = find_template("chatml").source
MISSPELT = CHATML.replace("<|im_end|>", "<|im_end>")
SPACED = CHATML.replace("assistant\\n", "assistant ")
WORDS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, START, END = 256, 257, 258
CONFIG, GENERATION, TOKENIZER_CONFIG = "config.json", "generation_config.json", "tokenizer_config.json"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(WORDS[:256])}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(WORDS[256:])
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "bos_token": "<|im_start|>"}
    for name, settings in {
        CONFIG: {"model_type": "llama", "vocab_size": 259, "bos_token_id": START, "eos_token_id": END},
        GENERATION: {"eos_token_id": END, "pad_token_id": END_OF_TEXT},
        TOKENIZER_CONFIG: {"tokenizer_class": "PreTrainedTokenizerFast", **special},
    }.items():
        (folder / name).write_text(json.dumps(settings, indent=2))
    (folder / "chat_template.jinja").write_text(CHATML)
    return folder


def write_gguf(path, template=CHATML, eos=END, normal=()):
    path.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    if template:
        writer.add_chat_template(template)
    writer.add_token_list(WORDS)
    writer.add_token_types([1 if number < 256 or number in normal else 3 for number in range(len(WORDS))])
    writer.add_eos_token_id(eos)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def check(*arguments):
    result = chatplate("check", *arguments, "--json")
    assert result.exit_code in (0, 1), result.stderr
    return result.exit_code, json.loads(result.stdout)


def found(*arguments):
    """The exit status, and each finding's code and severity."""
    status, rows = check(*arguments)
    return status, {one["code"]: one["severity"] for row in rows for one in reversed(row["findings"])}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def load_in_transformers(folder):
    AutoTokenizer.from_pretrained(folder).apply_chat_template([{"role": "user", "content": "Hi"}])
    AutoConfig.from_pretrained(folder)
    GenerationConfig.from_pretrained(folder)


def test_a_sound_folder_has_no_findings_and_its_format_and_stops_are_named(folder):
    status, [row] = check(folder, "--strict")
    assert (status, row["findings"], row["format"], row["stop_tokens"]) == (0, [], "chatml", ["<|im_end|>"])
    assert re.search(r"Format +chatml\n +Stops +'<\|im_end\|>'", chatplate("check", folder).stdout)
    before = contents(folder)
    assert (found(folder, "--fix"), contents(folder)) == ((0, {}), before)


@pytest.mark.parametrize("file", [CONFIG, GENERATION, TOKENIZER_CONFIG, "tokenizer.json", "chat_template.jinja"])
def test_a_bom_is_an_error_and_is_removed(folder, file):
    before = contents(folder)
    (folder / file).write_bytes(b"\xef\xbb\xbf" + before[file])
    code = "invisible_characters" if file.endswith(".jinja") else "file_does_not_load"
    assert found(folder) == (1, {code: "error"})
    assert (found(folder, "--fix"), contents(folder)) == ((0, {}), before)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (TOKENIZER_CONFIG, {"eos_token": END}),
        (TOKENIZER_CONFIG, {"eos_token": {"content": "<|im_end|>"}}),
        (TOKENIZER_CONFIG, {"additional_special_tokens": "<|im_start|>"}),
        (TOKENIZER_CONFIG, {"padding_side": "Left"}),
        (TOKENIZER_CONFIG, {"model_max_length": "4096"}),
        (CONFIG, {"eos_token_id": str(END)}),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Unheard"}}),
    ],
)
def test_a_file_that_transformers_cannot_load_is_an_error(folder, file, changes):
    load_in_transformers(folder)
    edit_json(folder / file, **changes)
    with pytest.raises(Exception, match=r"."):
        load_in_transformers(folder)
    status, [row] = check(folder)
    assert (status, row["findings"][0]["code"], row["findings"][0]["file"]) == (
        1,
        "file_does_not_load",
        str(folder / file),
    )


@pytest.mark.parametrize(
    ("file", "changes", "code", "severity"),
    [
        (CONFIG, {"vocab_size": 257}, "token_beyond_embeddings", "error"),
        (CONFIG, {"text_config": {"vocab_size": 258}}, "token_beyond_embeddings", "error"),
        (CONFIG, {"pad_token_id": 300}, "token_beyond_embeddings", "error"),
        (TOKENIZER_CONFIG, {"pad_token": "[PAD]"}, "token_settings_disagree", "warning"),
        (CONFIG, {"bos_token_id": 1}, "token_settings_disagree", "warning"),
        (CONFIG, {"eos_token_id": 2}, "token_settings_disagree", "warning"),
        (GENERATION, {"pad_token_id": START}, "token_settings_disagree", "warning"),
        (TOKENIZER_CONFIG, {"eos_token": "<|endoftext|>"}, "token_settings_disagree", "warning"),
        (TOKENIZER_CONFIG, {"add_bos_token": True}, "token_settings_disagree", "warning"),
        (
            TOKENIZER_CONFIG,
            {"added_tokens_decoder": {"257": {"content": "<|go|>"}}},
            "token_settings_disagree",
            "warning",
        ),
        ("added_tokens.json", {"<|im_end|>": START}, "token_settings_disagree", "warning"),
        (GENERATION, {"eos_token_id": [END, 2]}, "token_settings_disagree", "warning"),
        (TOKENIZER_CONFIG, {"eos_token": None}, "token_settings_disagree", "warning"),
        (
            TOKENIZER_CONFIG,
            {"added_tokens_decoder": {}, "additional_special_tokens": ["assistant"]},
            "token_beyond_embeddings",
            "error",
        ),
        ("special_tokens_map.json", {"pad_token": "<|im_start|>"}, "token_settings_disagree", "warning"),
        (TOKENIZER_CONFIG, {"split_special_tokens": True}, "control_token_typed_normal", "error"),
        (TOKENIZER_CONFIG, {"pad_token": "<|im_end|>"}, "pad_is_stop_token", "info"),
    ],
)
def test_token_settings_that_disagree_are_found(folder, file, changes, code, severity):
    if not (folder / file).exists():
        (folder / file).write_text("{}")
    edit_json(folder / file, **changes)
    assert found(folder)[1][code] == severity


@pytest.mark.parametrize("file", [CONFIG, GENERATION, TOKENIZER_CONFIG, "tokenizer.json"])
def test_a_file_that_is_not_json_is_a_finding(folder, file):
    (folder / file).write_text('{"eos_token_id": 2,}')
    for options in ([], ["--fix"]):
        status, [row] = check(folder, *options)
        assert (status, [(one["code"], one["file"]) for one in row["findings"]]) == (
            1,
            [("file_does_not_load", str(folder / file))],
        )


def test_a_template_that_is_not_utf_8_is_a_finding(folder):
    (folder / "chat_template.jinja").write_text(CHATML, encoding="utf-16")
    assert found(folder) == (1, {"file_does_not_load": "error"})


def test_a_control_token_that_the_tokenizer_splits_before_a_word_is_found(folder):
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    edit_json(folder / "tokenizer.json", added_tokens=[one | {"single_word": one["id"] == START} for one in added])
    assert found(folder) == (0, {"control_token_typed_normal": "warning"})


def test_a_model_that_names_no_stop_id_anywhere_gets_one(folder):
    (folder / GENERATION).unlink()
    (folder / "model.safetensors").touch()
    edit_json(folder / CONFIG, eos_token_id=None)
    assert (found(folder), found(folder, "--fix")) == ((0, {"eos_mismatch": "warning"}), (0, {}))


def test_a_tokenizer_that_appends_eos_is_found(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("$A <|im_end|>", special_tokens=[("<|im_end|>", END)])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert found(folder) == (0, {"tokenizer_adds_eos": "warning"})


@pytest.mark.parametrize(
    ("old", "new"), [(END_OF_TEXT, [END_OF_TEXT, END]), (None, [END]), ([7], [7, END]), (str(END), [END])]
)
def test_fix_adds_the_stop_id(folder, old, new):
    edit_json(folder / GENERATION, eos_token_id=old)
    assert found(folder)[1]["eos_mismatch"] == "error"
    status, [row] = check(folder, "--fix")
    assert (status, row["fix"]["mended"], len(row["findings"])) == (0, ["eos_mismatch"], old == [7])  # 7 is plain text
    assert GenerationConfig.from_pretrained(folder).eos_token_id == new


def test_fix_repairs_several_faults_at_once_in_the_copy_in_use_whichever_was_named(folder):
    (folder / "chat_template.jinja").write_text(MISSPELT)
    edit_json(folder / TOKENIZER_CONFIG, chat_template=find_template("zephyr").source)
    edit_json(folder / GENERATION, eos_token_id=END_OF_TEXT)
    status, rows = check(folder / TOKENIZER_CONFIG)
    assert (status, [row["format"] for row in rows]) == (1, ["zephyr", None])
    status, [row] = check(folder / TOKENIZER_CONFIG, "--fix")
    assert (status, sorted(row["fix"]["mended"])) == (
        0,
        ["control_token_not_in_vocab", "copies_disagree", "eos_mismatch"],
    )
    assert (folder / "chat_template.jinja").read_text() == CHATML
    assert json.loads((folder / TOKENIZER_CONFIG).read_text())["chat_template"] == CHATML
    assert found(folder, "--strict") == (0, {})


def test_fix_keeps_a_sound_copy_while_the_one_in_use_is_broken(folder):
    (folder / "chat_template.jinja").write_text(CHATML.replace("endfor", "end"))
    edit_json(folder / TOKENIZER_CONFIG, chat_template=CHATML)
    before = contents(folder)
    assert (found(folder / TOKENIZER_CONFIG, "--fix")[0], contents(folder)) == (1, before)


def test_fix_never_writes_a_text_template_over_a_processors(folder):
    with_images = "{{ '<image>' if messages[0].content is not string }}" + CHATML
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": with_images}))
    (folder / "preprocessor_config.json").write_text("{}")
    before = contents(folder)
    assert [row["target"] for row in check(folder, "--fix")[1]] == [str(folder), f"{folder}#chat_template.json"]
    assert contents(folder) == before


def test_fix_leaves_what_is_ignored_and_what_only_the_weights_can_settle(folder):
    for source, options in ((MISSPELT, ["--ignore", "control_token_not_in_vocab"]), (SPACED, [])):
        (folder / "chat_template.jinja").write_text(source)
        check(folder, "--fix", *options)
        assert (folder / "chat_template.jinja").read_text() == source


def test_fix_fails_for_a_repository_on_the_hub(folder, hub):
    (folder / "chat_template.jinja").write_text(MISSPELT)
    status, [row] = check(hub.add(contents(folder)).id, "--fix")
    assert (status, row["fix"]["written"], row["fix"]["source"]) == (1, [], CHATML)


def test_every_gguf_file_is_checked_with_each_of_its_templates(tmp_path):
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": MISSPELT}]
    write_gguf(tmp_path / "a.gguf")
    write_gguf(tmp_path / "b.GGUF", named)
    write_gguf(tmp_path / "c.gguf", None)
    write_gguf(tmp_path / "large/d.gguf", normal=[START])
    (tmp_path / "e.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    status, rows = check(tmp_path)
    errors = {
        Path(row["target"]).name: [one["code"] for one in row["findings"] if one["severity"] == "error"] for row in rows
    }
    assert (status, errors) == (
        1,
        {
            "a.gguf": [],
            "b.GGUF": [],
            "b.GGUF#tool_use": ["control_token_not_in_vocab"],
            "c.gguf": ["template_missing"],
            "e.gguf": ["file_does_not_load"],
            "d.gguf": ["control_token_typed_normal"],
        },
    )
    [typed] = rows[-1]["findings"]
    assert "<|im_start|> (id 257), but typed as a normal token" in typed["message"]


def test_a_gguf_file_whose_eos_is_no_token_never_stops(tmp_path):
    assert found(write_gguf(tmp_path / "model.gguf", eos=999)) == (0, {"eos_mismatch": "warning"})


def test_a_gguf_repository_on_the_hub_is_checked_by_the_hubs_summary():
    summary = {"chat_template": CHATML, "eos_token": "<|im_end|>"}
    files = in_checkpoint(Checkpoint("owner/name", frozenset({"model-Q4_K_M.gguf"}), "0" * 40, hub_gguf=summary))
    result = check_template(files.templates["default"], files.load_tokenizer())
    assert (result.format, result.findings) == ("chatml", [])


def test_a_gguf_file_beside_a_checkpoint_is_checked_and_compared_with_it(folder):
    write_gguf(folder / "model.gguf", SPACED)
    assert [[one["code"] for one in row["findings"]] for row in check(folder)[1]] == [
        [],
        ["format_near_miss", "copies_disagree"],
    ]


@pytest.mark.parametrize("template", [CHATML, MISSPELT], ids=["the stop id", "and the template"])
def test_fix_fails_on_a_gguf_file_until_it_has_written_a_copy(tmp_path, template):
    path = write_gguf(tmp_path / "model.gguf", template, eos=END_OF_TEXT)
    before, fixed = path.read_bytes(), tmp_path / "fixed.gguf"
    result = chatplate("check", path, "--fix")
    assert (result.exit_code, "--output" in result.stdout, "generation_config" in result.stdout) == (1, True, False)
    assert found(path, "--fix", "--output", fixed) == found(fixed, "--strict") == (0, {})
    assert path.read_bytes() == before


@pytest.mark.parametrize("place", ["path", "relative", "hub"])
def test_an_adapter_is_checked_and_rendered_with_its_base(folder, tmp_path, hub, place):
    edit_json(folder / GENERATION, eos_token_id=END_OF_TEXT)
    base = {"path": str(folder), "relative": "../model", "hub": hub.add(contents(folder)).id}[place]
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    (chat := tmp_path / "chat.json").write_text('[{"role": "user", "content": "Hi"}]')
    printed = json.loads(chatplate("render", adapter, chat, "--tokens", "--json").stdout)
    assert (printed["prompt"], printed["input_ids"][0]) == ("<|im_start|>user\nHi<|im_end|>\n", START)
    assert found(adapter)[1]["eos_mismatch"] == found("chatml", "--tokenizer", adapter)[1]["eos_mismatch"] == "error"
    for file in ("tokenizer.json", TOKENIZER_CONFIG):
        shutil.copy(folder / file, adapter)
    (adapter / "chat_template.jinja").write_text(CHATML)
    assert found(adapter)[1]["eos_mismatch"] == "error"


def test_fix_of_an_adapter_leaves_its_base_alone_and_a_lost_base_is_named(folder, tmp_path):
    (folder / "chat_template.jinja").write_text(MISSPELT)
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(folder)}))
    before = contents(folder)
    assert (found(adapter, "--fix")[0], contents(folder)) == (1, before)
    shutil.rmtree(folder)
    result = chatplate("check", adapter)
    assert (result.exit_code, "base_model_name_or_path" in result.stderr) == (2, True)


def test_strict_fails_on_a_warning_unless_it_is_ignored(folder):
    (folder / "chat_template.jinja").write_text(SPACED)
    assert found(folder) == (0, {"format_near_miss": "warning"})
    assert found(folder, "--strict")[0] == 1
    assert found(folder, "--strict", "--ignore", "eos_mismatch,format_near_miss") == (0, {})


def test_annotations_point_at_the_file_and_line(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    (folder / "chat_template.jinja").write_text(MISSPELT)
    edit_json(folder / CONFIG, bos_token_id=1)
    line = MISSPELT[: MISSPELT.index("<|im_end>")].count("\n") + 1
    result = chatplate("check", folder, "--format", "github")
    assert result.exit_code == 1
    assert result.stdout.startswith(
        f"::error file=model/chat_template.jinja,line={line},title=control_token_not_in_vocab::"
    )
    assert "::warning file=model/config.json,line=1,title=token_settings_disagree::" in result.stdout
    [run] = json.loads(chatplate("check", folder, "--format", "sarif").stdout)["runs"]
    place = run["results"][0]["locations"][0]["physicalLocation"]
    assert place == {"artifactLocation": {"uri": "model/chat_template.jinja"}, "region": {"startLine": line}}
    assert {one["ruleId"] for one in run["results"]} == {rule["id"] for rule in run["tool"]["driver"]["rules"]}


def test_a_templates_words_cannot_start_a_workflow_command(tmp_path):
    (file := tmp_path / "a,b\n::c.jinja").write_text("{{ raise_exception('100%\\r::stop-commands::x') }}")
    lines = chatplate("check", file, "--format", "github").stdout.splitlines()
    assert all(re.match(r"::(error|warning) file=[^,:]*a%2Cb%0A%3A%3Ac.jinja,", line) for line in lines)
    assert "100%25%0D" in lines[0]


def test_the_pre_commit_hook_checks_a_checkpoint_once_for_all_its_files(folder):
    [hook] = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
    edit_json(folder / GENERATION, eos_token_id=END_OF_TEXT)
    files = [path for path in folder.iterdir() if re.search(hook["files"], str(path))]
    assert (hook["entry"], len(files)) == ("chatplate check", 3)
    status, [row] = check(*files)
    assert (status, row["findings"][0]["code"]) == (1, "eos_mismatch")
