import json
import subprocess
import sys

import gguf
import pytest
from transformers import AutoTokenizer, GenerationConfig

from chatplate.chat.catalogue import find_template
from chatplate.hub.checkpoint import open_folder
from chatplate.hub.edit import edited_files
from chatplate.hub.template_files import in_checkpoint, in_file
from chatplate.report import Report
from chatplate_workers.round_trip import checked_record
from tests.support import tiny
from tests.support.commands import chatplate, edit_json
from tests.support.gguf_files import write_gguf

CHATML, ALPACA = (find_template(name).source for name in ("chatml", "alpaca"))
WITH_TOOLS = "{{ tools | tojson if tools else '' }}" + CHATML
WITH_IMAGES = CHATML.replace("raise_exception('Only text is supported.')", "'<image>'")


@pytest.fixture
def folder(tmp_path):
    tiny.make_tokenizer().save_pretrained(folder := tmp_path / "model")
    (folder / "config.json").write_text('{"model_type": "llama", "bos_token_id": 0, "eos_token_id": 0}')
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def applied(*arguments):
    result = chatplate("apply", *arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_it_is_the_bots_edit_and_needs_no_torch(folder):
    stops = {"stop_tokens": ["<|im_end|>"], "stop_token_ids": [2], "unconfigured_stop_tokens": ["<|im_end|>"]}
    report = Report(
        model="m", verdict="verified", template=find_template("chatml"), reasons=[], verifier_version=1, **stops
    )
    expected = contents(folder) | edited_files(open_folder(folder), report)
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None); from chatplate.cli.main import main; main()"
    )
    command = [sys.executable, "-c", script, "apply", folder, "--template", "chatml"]
    assert "+++ b/generation_config.json" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert contents(folder) == expected
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [0, 2]
    assert applied(folder, "--template", "chatml")["written"] == []


def test_every_copy_is_replaced_but_a_named_one_in_the_same_format(folder):
    named = {"default": ALPACA, "tool_use": WITH_TOOLS, "rag": ALPACA + "Documents"}
    edit_json(folder / "tokenizer_config.json", chat_template=[{"name": k, "template": v} for k, v in named.items()])
    applied(folder, "--template", "chatml")
    expected = {"default": CHATML, "tool_use": WITH_TOOLS, "rag": CHATML}
    assert AutoTokenizer.from_pretrained(folder).chat_template == expected
    assert {(copy.name, copy.source) for copy in in_checkpoint(open_folder(folder)).copies} == set(expected.items())


def test_a_models_named_templates_come_along(folder, tmp_path):
    applied(folder, "--template", write_gguf(tmp_path / "m.gguf", {"default": CHATML, "tool_use": WITH_TOOLS}))
    assert AutoTokenizer.from_pretrained(folder).chat_template == {"default": CHATML, "tool_use": WITH_TOOLS}


def test_files_saved_on_windows_give_the_same_template(folder, tmp_path):
    (file := tmp_path / "t.jinja").write_text(CHATML, encoding="utf-8-sig", newline="\r\n")
    config = folder / "tokenizer_config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    applied(folder, "--template", file)
    assert (folder / "chat_template.jinja").read_bytes() == CHATML.encode()
    assert AutoTokenizer.from_pretrained(folder).chat_template == CHATML


def test_a_refusal_or_a_dry_run_changes_nothing(folder, tmp_path):
    (misspelt := tmp_path / "t.jinja").write_text(CHATML.replace("<|im_end|>", "<|im_end>"))
    before = contents(folder)
    assert chatplate("apply", folder, "--template", misspelt).exit_code == 1
    assert "+++ b/chat_template.jinja" in applied(folder, "--template", "chatml", "--dry-run")["diff"]
    (folder / "tokenizer_config.json").chmod(0o444)
    for arguments, cause in [
        ([folder], "read-only"),
        ([folder, "--output", "x.gguf"], "is a folder"),
        (["owner/name"], "no folder or GGUF file"),
        ([tmp_path], "no tokenizer"),
    ]:
        result = chatplate("apply", *arguments, "--template", "chatml")
        assert (result.exit_code, cause in result.stderr) == (2, True), result.output
    assert contents(folder) == before


def test_a_stop_that_is_ordinary_text_is_named_and_never_added(folder):
    assert "stop string" in applied(folder, "--template", "vicuna-0")["notes"][0]
    assert not (folder / "generation_config.json").exists()


def test_an_adapter_gets_its_bases_tokenizer_and_stops_and_the_base_is_untouched(folder, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(folder)}))
    before = contents(folder)
    assert "eos_token_id=[2]" in applied(adapter, "--template", "chatml")["notes"][0]
    assert AutoTokenizer.from_pretrained(adapter).chat_template == CHATML
    assert (GenerationConfig.from_pretrained(adapter).eos_token_id, contents(folder)) == ([0, 2], before)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/on/another/machine")
    assert applied(adapter, "--template", "alpaca")["written"]


@pytest.mark.parametrize("shipped", [WITH_IMAGES, None])
def test_a_vision_language_model_never_gets_a_template_that_loses_images(folder, tmp_path, shipped):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    edit_json(folder / "config.json", vision_config={})
    if shipped:
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": shipped}))
    before, file = contents(folder), tmp_path / "t.jinja"
    for source in (CHATML, WITH_IMAGES.replace("<image>", ""), WITH_IMAGES.replace("<image>", "<img>")):
        file.write_text(source)
        assert "would lose each image" in chatplate("apply", folder, "--template", file).stderr
    report = Report(model="m", verdict="verified", template=find_template("chatml"), reasons=[], verifier_version=1)
    assert "would lose each image" in checked_record(open_folder(folder), report).fault
    assert contents(folder) == before
    file.write_text(new := "{# New #}" + WITH_IMAGES)
    applied(folder, "--template", file)
    assert {copy.source for copy in in_checkpoint(open_folder(folder)).copies} == {new}


@pytest.mark.parametrize("alignment", [None, 256])
def test_a_gguf_file_is_copied_with_its_tensors_and_other_keys_unchanged(tmp_path, alignment):
    old = write_gguf(tmp_path / "old.gguf", {"default": ALPACA, "tool_use": ALPACA}, alignment=alignment)
    before = old.read_bytes()
    new = tmp_path / "new.gguf"
    assert applied(old, "--template", "chatml", "--output", new)["stop_token_ids"] == [4]
    first, second = map(gguf.GGUFReader, (old, new))
    tensors = [[(one.name, one.data.tobytes()) for one in reader.tensors] for reader in (first, second)]
    keys = [{key: field.contents() for key, field in reader.fields.items()} for reader in (first, second)]
    changed = {"tokenizer.chat_template": CHATML, "tokenizer.chat_template.tool_use": CHATML}
    changed |= {"tokenizer.ggml.eot_token_id": 4, "GGUF.kv_count": keys[0]["GGUF.kv_count"] + 1}
    assert (tensors[1], keys[1], old.read_bytes()) == (tensors[0], keys[0] | changed, before)


def test_a_gguf_file_is_replaced_only_when_it_is_named_twice(tmp_path):
    file, other = write_gguf(tmp_path / "a.gguf"), write_gguf(tmp_path / "b.gguf")
    (cut := tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:-20_000])
    (tmp_path / "imatrix.gguf").write_bytes(b"")  # no model, so it is not counted
    before = contents(tmp_path)
    for arguments, cause in [
        ([file], "--output"),
        ([file, "--output", other], "exists already"),
        ([tmp_path, "--output", tmp_path / "c.gguf"], "3 GGUF files"),
        ([cut, "--output", tmp_path / "c.gguf"], "cut short"),
    ]:
        assert cause in chatplate("apply", *arguments, "--template", "chatml").stderr
    assert "eot_token_id" in applied(file, "--template", "chatml", "--dry-run")["diff"]
    assert contents(tmp_path) == before
    applied(file, "--template", "chatml", "--output", file)
    assert in_file(file).templates == {"default": CHATML}
