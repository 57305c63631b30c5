"""The client and the registry's commands, on the local store and against a running server."""

import json
import subprocess
import sys
import threading

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer
from werkzeug.serving import make_server

import chatplate as library
from chatplate.chat.catalogue import find_template
from chatplate.cli.references import resolve_tools
from chatplate.services import hub_state, tokens
from chatplate.services.registry import Registry
from chatplate.web.app import create_app
from tests.support import tiny
from tests.support.commands import chatplate
from tests.support.records import COMMIT, record
from tests.support.servers import free_port

CHATML = find_template("chatml")
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(params=["local", "remote"])
def served(request, monkeypatch, tmp_path):
    registry = Registry()
    if request.param == "local":
        yield registry
        return
    server = make_server("127.0.0.1", 0, create_app(registry), threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with registry.store.write() as session:
        monkeypatch.setenv("CHATPLATE_TOKEN", tokens.create(session, "ci", "admin", "test")[1] + "\n")
    monkeypatch.setenv("CHATPLATE_URL", f"http://127.0.0.1:{server.port}/")
    monkeypatch.setenv("CHATPLATE_HOME", str(unused := tmp_path / "unused"))
    yield registry
    server.shutdown()
    assert not unused.exists()


def test_a_templates_life(served, tmp_path):
    (chat := tmp_path / "chat.json").write_text(json.dumps(HELLO))
    for word in ("One", "Two"):
        (file := tmp_path / "t.jinja").write_text(word + "{% for m in messages %}{{ m.content }}{% endfor %}\r\n")
        assert "published" in chatplate("templates", "push", "mine", file, "-m", word, "--tag", word).stdout
    assert chatplate("render", "mine@one", chat).stdout == "OneHello"
    assert "new: 'TwoHello'" in chatplate("templates", "diff", "mine@1", "2").stdout.replace(
        "Which ferry leaves first?", "Hello"
    )
    assert chatplate("templates", "yank", "mine").exit_code == 2
    chatplate("templates", "yank", "mine@2")
    assert chatplate("render", "mine", chat).stdout == "OneHello"
    [newer, _] = json.loads(chatplate("templates", "list", "mine", "--json").stdout)
    assert chatplate("templates", "show", newer["sha256"]).stdout_bytes == file.read_bytes()
    chatplate("templates", "yank", "chatml@1")
    assert "is yanked" in chatplate("render", "chatml", chat).stderr
    assert "templates.yank" in chatplate("audit").stdout


def test_a_tool_set_diff_fails_when_calls_break(served, tmp_path):
    for name in "fg":
        (file := tmp_path / "tools.yaml").write_text(f"- name: {name}")
        chatplate("tools", "push", "set", file)
    result = chatplate("tools", "diff", "set@1")
    assert (result.exit_code, "f: removed" in result.stdout) == (1, True)
    assert [[tool.name for tool in resolve_tools(name)] for name in ("set@1", "set")] == [["f"], ["g"]]


def test_lookup_and_lock(served, tmp_path):
    record(served, stop_token_ids=[2])
    record(served, "Owner/Base", verdict="not_chat")
    assert "<|im_end|> (2)" in chatplate("lookup", "owner/model").stdout
    assert chatplate("lookup", f"owner/model@{COMMIT}", "--raw").stdout == CHATML.source
    assert chatplate("lookup", "owner/base", "--raw").exit_code == 1
    assert "Owner/Model" in chatplate("lookup", CHATML.sha256).stdout
    models, lock = tmp_path / "models.txt", tmp_path / "models.lock"
    models.write_text("# ours\r\n\r\n owner/MODEL # chat\r\nOwner/Base\r\n", "utf-8-sig")
    assert chatplate("lock", models).exit_code == chatplate("lock", models, "--check").exit_code == 0
    written = lock.read_text()
    assert [(pin["revision"], pin["sha256"]) for pin in json.loads(written)["models"]] == [
        (COMMIT, CHATML.sha256),
        (COMMIT, None),
    ]
    lock.write_text(written.replace("assistant", "helper"))
    assert "was edited" in chatplate("lock", models, "--check").stderr
    lock.write_text(written)
    with served.store.write() as session:
        hub_state.note_repository(session, "Owner/Model", restricted=False, head="b" * 40)
    models.write_text("owner/model\nowner/unknown")
    refused = chatplate("lock", models)
    assert (refused.exit_code, lock.read_text()) == (1, written)
    assert all(cause in refused.stderr for cause in ("has changed since", "has no verdict"))
    assert "not in the lock" in chatplate("lock", models, "--check").stderr


def test_attach_gives_a_tokenizer_the_template_of_its_own_commit(served, hub, tmp_path, monkeypatch):
    tiny.make_tokenizer().save_pretrained(tmp_path / "tokenizer")
    repo = hub.add({file.name: file for file in (tmp_path / "tokenizer").iterdir()})
    tokenizer = AutoTokenizer.from_pretrained(repo.id)
    record(served, repo.id)  # at another commit
    with pytest.raises(library.ChatplateError, match="has no verdict"):
        library.attach(tokenizer)
    assert tokenizer.chat_template is None
    record(served, repo.id, commit=repo.refs["main"])
    assert library.attach(tokenizer).stop_tokens == ["<|im_end|>"]
    assert tokenizer.apply_chat_template(HELLO, tokenize=False) == library.render(CHATML.source, HELLO)

    (models := tmp_path / "models.txt").write_text(repo.id)
    chatplate("lock", models)
    monkeypatch.setenv("CHATPLATE_URL", f"http://127.0.0.1:{free_port()}")
    tokenizer.chat_template = None
    with pytest.raises(library.ChatplateError, match="Cannot reach the registry"):
        library.attach(tokenizer)
    library.attach(tokenizer, lock=tmp_path / "models.lock")
    assert tokenizer.chat_template == CHATML.source


def test_checking_a_lock_notes_a_cached_model_of_another_commit(hub, tmp_path):
    repo = hub.add({"config.json": b"{}", "tokenizer.json": b"{}", "tokenizer_config.json": b"{}"})
    record(Registry(), repo.id, commit=repo.head)
    (models := tmp_path / "models.txt").write_text(f"https://huggingface.co/{repo.id}/")
    chatplate("lock", models)
    hf_hub_download(repo.id, "config.json")
    assert chatplate("lock", models, "--check").stderr == ""
    moved = repo.commit({"README.md": b"New"})
    hf_hub_download(repo.id, "config.json")
    result = chatplate("lock", models, "--check")
    assert (result.exit_code, f"cache has {repo.id} at {moved[:12]}" in result.stderr) == (0, True)


def test_tokens_are_listed_and_revoked(served):
    chatplate("tokens", "create", "reader", "--scope", "read")
    made = json.loads(chatplate("tokens", "list", "--json").stdout)[-1]
    assert chatplate("tokens", "revoke", made["id"]).stdout == "Revoked: reader\n"


def test_a_command_on_the_local_store_loads_only_its_own_routes():
    Registry()
    command = [sys.executable, "-X", "importtime", "-m", "chatplate", "templates", "list", "chatml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert CHATML.sha256[:12] in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "flask" in imported
    assert imported.isdisjoint({"alembic", "celery", "chatplate.services.jobs", "chatplate.web.dashboard"})
