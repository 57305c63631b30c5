import json
import subprocess
import sys

import pytest

from chatplate.chat.catalogue import find_template
from chatplate.cli.output import printable
from chatplate.services import tokens
from chatplate.services.registry import Registry
from tests.support.commands import chatplate
from tests.support.gguf_files import write_gguf
from tests.support.records import record

HEAVY = {"torch", "transformers"}


def modules_after(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return result.stdout, set(result.stderr.split())


def test_help_lists_every_command_and_imports_no_model_library():
    text, modules = modules_after("from chatplate.cli.main import main; main(['--help'])")
    assert all(command in text for command in ("infer", "verify", "call", "serve", "worker", "tokens"))
    assert modules.isdisjoint({*HEAVY, "sqlalchemy", "huggingface_hub"})


def test_the_web_app_and_a_workers_main_process_import_no_model_library():
    web = "from chatplate.web.app import create_app; create_app().test_client().get('/')"
    assert modules_after(f"{web}; import chatplate_workers.app, chatplate_workers.tasks")[1].isdisjoint(HEAVY)


def test_bad_input_gets_a_message_and_status_2(hub, tmp_path, tiny_chatml):
    (broken := tmp_path / "broken.jinja").write_text("\n{% if %}")
    for arguments, cause in [
        (["infer", "owner/missing"], "The Hub has no model owner/missing"),
        (["infer", tmp_path], "is not a checkpoint"),
        (["infer", "~nobody-here/x"], "neither a folder nor"),
        (["verify", tiny_chatml, "--template", "{{ x }}" * 99], "neither a file nor"),
        (["infer", broken], "is a file"),
        (["infer", tiny_chatml, "--revision", "main"], "has no revisions"),
        (["infer", tiny_chatml, "--base", "owner/missing"], "no model owner/missing"),
        (["verify", tiny_chatml], "ships no template"),
        (["verify", tiny_chatml, "--template", "nothing"], "neither a file nor"),
        (["verify", tiny_chatml, "--template", broken], "line 2"),
        (["call", tiny_chatml, "--tools", broken, "Hi"], "is not valid JSON"),
        (["call", tiny_chatml, "--tools", tmp_path / "absent.json", "Hi"], "Cannot read"),
    ]:
        result = chatplate(*arguments, "--json")
        assert (result.exit_code, result.stdout) == (2, ""), arguments
        assert cause in result.stderr


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("CHATPLATE_BOT_MODE", "yes")
    assert "CHATPLATE_BOT_MODE" in chatplate("prs", "list").stderr


def test_a_token_is_printed_alone_and_stored_as_a_hash(tmp_path):
    token = chatplate("tokens", "create", "ci", "--scope", "admin").stdout.removesuffix("\n")
    with Registry().store.read() as session:
        tokens.authenticate(session, token).require("admin")
    assert not any(token.encode() in path.read_bytes() for path in (tmp_path / "home").iterdir())


@pytest.mark.parametrize(("kind", "text"), [("templates", "{{ messages }}"), ("tools", '[{"name": "f"}]\n')])
def test_a_file_saved_on_windows_is_the_same_version(tmp_path, kind, text):
    (clean := tmp_path / "clean").write_text(text)
    (windows := tmp_path / "windows").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert chatplate(kind, "push", "mine", clean).stdout == "mine@1 published\n"
    assert chatplate(kind, "push", "Mine", windows).stdout == "mine@1 is there already\n"
    assert "mine" in chatplate(kind, "list").stdout
    assert "The sources are the same" in chatplate(kind, "diff", "mine@1").stdout
    assert ("{{ messages }}" if kind == "templates" else '"f"') in chatplate(kind, "show", "mine@1").stdout


def test_proposals_can_be_read_and_decided():
    record(Registry())
    assert "Owner/Model  pending" in chatplate("prs", "list").stdout
    assert "+++ b/chat_template.jinja" in chatplate("prs", "show", 1).stdout
    assert "dry-run" in chatplate("prs", "approve", 1).stderr
    chatplate("prs", "reject", 1)
    assert "rejected" in chatplate("prs", "list").stdout


def test_escape_sequences_do_not_reach_the_terminal():
    assert printable("a\x1b[2J\rb\n") == "a\\x1b[2J\\rb\n"


def test_diff_takes_files_and_then_needs_no_store(tmp_path):
    chatml = find_template("chatml").source
    (same := tmp_path / "same.jinja").write_text(chatml, encoding="utf-8-sig", newline="\r\n")
    (other := tmp_path / "other").write_text(chatml.replace("assistant\\n", "assistant "))
    assert "The sources are the same" in chatplate("templates", "diff", "chatml", same).stdout
    assert json.loads(chatplate("templates", "diff", same, other, "--json").stdout)["changed_prompts"]
    assert "second file" in chatplate("templates", "diff", same).stderr
    for name in "fg":
        (tmp_path / f"{name}.json").write_text(json.dumps([{"name": name}]))
    assert chatplate("tools", "diff", tmp_path / "f.json", tmp_path / "g.json").exit_code == 1
    assert not (tmp_path / "home").exists()


def test_import_reads_a_folder_or_a_gguf_file_here_and_tells_nobody_its_path(tmp_path, hub, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "runs" / "My model").mkdir(parents=True)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    write_gguf(tmp_path / "runs" / "tiny.gguf", {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"})
    printed = [chatplate("templates", "import", f"runs/{name}", "--json").stdout for name in ("My model", "tiny.gguf")]
    rows = [(row["name"], row["licence"]) for text in printed for row in json.loads(text)]
    assert rows == [("my-model", "mit"), ("tiny", None), ("tiny-tool_use", None)]
    assert chatplate("templates", "show", "tiny-tool_use").stdout == "{{ 2 }}"
    for missing in ("./absent", "runs/absent", "other/absent.gguf"):
        assert "no folder or file" in chatplate("templates", "import", missing).stderr
    assert (hub.requests, "runs" in "".join(printed)) == ([], False)
