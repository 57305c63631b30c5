"""What `infer` and `verify` write, record and print, and that what they print runs."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from chatplate.chat.catalogue import find_template
from chatplate.chat.template import Template
from chatplate.hub.checkpoint import open_checkpoint
from chatplate.hub.packaging import packaging_of
from chatplate.packaging import Packaging
from chatplate.report import VERIFIER_VERSION, Report
from chatplate.snippets import Snippets
from chatplate_workers.cli import outcome
from chatplate_workers.verify import pipeline
from tests.support import runtimes
from tests.support.commands import chatplate, edit_json
from tests.support.gguf_files import write_gguf

CHATML = find_template("chatml").source


def verified(**fields):
    defaults = {"model": "m", "verdict": "verified", "template": find_template("chatml"), "reasons": ["Because."]}
    return Report(**defaults | fields, verifier_version=VERIFIER_VERSION)


def run_python(script):
    """What it leaves in its variables."""
    exec(script, variables := {})
    return variables


def test_verify_write_replaces_a_mismatched_template_and_then_has_nothing_to_do(checkpoint_copy):
    chatplate("apply", checkpoint_copy, "--template", "vicuna")
    assert chatplate("verify", checkpoint_copy, "--template", "alpaca", "--write").exit_code == 1
    assert AutoTokenizer.from_pretrained(checkpoint_copy).chat_template == find_template("vicuna").source
    result = chatplate("verify", checkpoint_copy, "--write", "--json")
    printed = json.loads(result.stdout)
    assert (result.exit_code, len(printed["written"]), "mismatch" in printed["reasons"][1]) == (0, 3, True)
    assert AutoTokenizer.from_pretrained(checkpoint_copy).chat_template == CHATML
    assert json.loads(chatplate("verify", checkpoint_copy, "--write", "--json").stdout)["written"] == []


@pytest.mark.parametrize(
    ("tools", "status"), [("mismatch", 1), ("verified", 0), ("not_trained", 0), ("inconclusive", 0)]
)
def test_only_a_tools_mismatch_fails_verify_and_a_plain_template_never_replaces_it(
    tmp_path, monkeypatch, tools, status
):
    monkeypatch.setattr(pipeline, "verify", lambda *_: verified(subject="shipped", tools_verdict=tools))
    monkeypatch.setattr(pipeline, "infer", lambda *_, **__: verified())
    (folder := tmp_path / "model").mkdir()
    for flags in ([], ["--write"]):
        result = chatplate("verify", folder, *flags)
        assert (result.exit_code, f"Tools        {tools}" in result.stdout) == (status, True)
    assert not any(folder.iterdir())


def test_the_lines_that_infer_prints_for_a_hub_model_run(hub, tiny_chatml, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    repo = hub.add(tiny_chatml)
    printed = chatplate("infer", repo.id).stdout
    steps = dict(re.findall(r"\n\n# (.+)\n((?s:.*?))(?=\n\n# |\Z)", printed))
    assert not (tmp_path / "home").exists()
    _, *arguments, _, file = shlex.split(steps["Save the template"])
    Path(file).write_text(chatplate(*arguments).stdout)
    left = run_python(steps["transformers"])
    assert capsys.readouterr().out.strip()
    assert left["tokenizer"].decode(left["output"][0, -1]) == "<|im_end|>"
    assert steps["vLLM"].startswith(f"vllm serve {repo.id} --revision {repo.head} ")


def test_with_a_store_the_verdict_is_there_for_lookup_lock_and_attach(hub, tiny_base, tiny_chatml, tmp_path):
    repo = hub.add(tiny_chatml)
    chatplate("migrate")
    assert chatplate("infer", repo.id, "--base", tiny_base).exit_code == 0
    assert chatplate("lookup", repo.id, "--raw").stdout == CHATML
    (models := tmp_path / "models.txt").write_text(repo.id)
    assert chatplate("lock", models).exit_code == 0
    left = run_python(Snippets(repo.id, repo.head, ["<|im_end|>"], [2]).attach())
    assert (left["tokenizer"].chat_template, int(left["output"][0, -1])) == (CHATML, 2)
    job = json.loads(chatplate("lookup", repo.id, "--json").stdout)["evidence"].rpartition("/")[2]
    evidence = chatplate("jobs", "show", job, "--json").stdout
    assert ("a local folder" in evidence, str(tiny_base) in evidence, hub.writes()) == (True, False, [])


def test_a_template_with_no_name_is_saved_by_a_line_that_keeps_it_as_text(tmp_path, capsys):
    template = Template(name="extracted", source="$(touch made) `x` '\\n\"\nEOF\n")
    options = {"write": False, "as_json": False, "revision": None, "base": None}
    outcome.conclude(open_checkpoint(str(tmp_path)), verified(template=template), **options)
    line = capsys.readouterr().out.partition("# Save the template\n")[2].partition("\n\n#")[0]
    subprocess.run(["sh", "-c", line], cwd=tmp_path, check=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"verified.jinja": template.source}


def test_a_pull_requests_lines_run_for_an_adapter(hub, tiny_chatml, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)  # PEFT asks through this shared client
    monkeypatch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")
    lora = LoraConfig(r=24, target_modules=["q_proj"])
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_chatml), lora).save_pretrained(folder := tmp_path / "lora")
    base = hub.add(tiny_chatml)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=base.id)
    repo = hub.add(folder)
    repo.open_pull_request("Template", {"chat_template.jinja": CHATML.encode()})
    snippets = Snippets(repo.id, repo.head, ["<|im_end|>", "###"], [2, None], packaging_of(open_checkpoint(repo.id)))
    left = run_python(snippets.pull_request(1))
    assert (left["model"].peft_config["default"].r, int(left["output"][0, -1])) == (24, 2)
    programs = f'vllm() {{ printf "%s\\n" "$@"; }}; hf() {{ "{sys.executable}" -m huggingface_hub.cli.hf "$@"; }}'
    words = subprocess.check_output(["sh", "-c", f"{programs}; {snippets.vllm()}"], text=True).splitlines()
    assert words[:6] == ["serve", base.id, "--enable-lora", "--max-lora-rank", "32", "--lora-modules"]
    assert Path(words[6].removeprefix("adapter="), "adapter_model.safetensors").is_file()


@pytest.mark.parametrize("is_applied", [False, True])
def test_llama_cpp_stops_at_a_control_token_by_the_printed_line_or_after_apply(tmp_path, is_applied):
    # llama.cpp knows <|im_end|> by name, so this stop is one that it cannot guess.
    file = write_gguf(tmp_path / "my model.gguf", always_says="<|done|>")
    (template := tmp_path / "chat_template.jinja").write_text(CHATML.replace("<|im_end|>", "<|done|>"))
    line = Snippets(str(file), None, ["<|done|>"], [5], Packaging(gguf_file=file.name)).llama_cpp()
    request = json.loads("{" + line.rpartition("each request: ")[2] + "}")
    if is_applied:
        assert chatplate("apply", file, "--template", template, "--output", tmp_path / "new.gguf").exit_code == 0
        line, request = "llama-server --model new.gguf --jinja", {}
    with runtimes.llama_server(line, tmp_path) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "temperature": 0, **request}
        [choice] = server.post("/v1/chat/completions", json=body).json()["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("stop", "")
