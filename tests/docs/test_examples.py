"""Runs the pages' examples, with tiny models on the stand-in Hub under the real ones' names, and one local service."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from chatplate.chat.catalogue import find_template
from chatplate.client import Client
from chatplate.services.registry import Registry
from chatplate.settings import Settings
from tests.docs.pages import blocks_of
from tests.support import servers
from tests.support.commands import chatplate
from tests.support.gguf_files import write_gguf
from tests.support.records import record

# The examples of the other pages install, deploy or measure, or need a service in a certain state.
NAMES = ("commands", "templates", "datasets", "applying", "tooldec", "client", "api")
RUN = ["README.md", *(f"docs/{name}.md" for name in NAMES)]
NOT_RUN = re.compile(r"(make|pip|git|cd|docker) |chatplate (serve|worker|scheduler)\b")  # tests/e2e runs the service
CHATML = find_template("chatml").source
CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "It is so."}]


@pytest.fixture
def folder(tmp_path, tiny_chatml):
    """The files that the examples name. Each page runs in a copy."""
    folder = tmp_path / "work"
    for name in ("my-finetune", "my-checkpoint"):
        shutil.copytree(tiny_chatml, folder / name)
    for path in (folder, folder / "my-checkpoint"):
        (path / "chat_template.jinja").write_text(CHATML)
    (folder / "my-checkpoint/generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    (folder / "chat.json").write_text(json.dumps(CHAT[:1]))
    (folder / "train.jsonl").write_text(json.dumps({"messages": CHAT}))
    write_gguf(folder / "model.gguf")
    return folder


@pytest.fixture
def service(hub, folder, tmp_path, monkeypatch, tiny_base, tiny_chatml):
    hub.add(tiny_base, "HuggingFaceTB/SmolLM2-135M")
    hub.add(folder / "my-checkpoint", "HuggingFaceTB/SmolLM2-135M-Instruct")
    larger = hub.add(folder / "my-checkpoint", "HuggingFaceTB/SmolLM2-360M-Instruct")
    hub.add(tiny_chatml, "owner/name")
    registry = Registry(Settings(home=tmp_path / "service/home"))
    record(registry, "owner/other", ref="v2")
    job = record(registry, larger.id, commit=larger.head)
    with servers.Service(tmp_path / "service") as service:
        monkeypatch.setenv("CHATPLATE_URL", service.url)
        monkeypatch.setenv("CHATPLATE_TOKEN", service.token)
        service.job_id = job.id
        yield service


def run_chatplate(command):
    """In this process, which has imported torch already."""
    words = shlex.split(command, comments=True)[1:]
    words, file = (words[:-2], words[-1]) if ">" in words else (words, None)
    result = chatplate(*words)
    assert result.exit_code == ("exits with 1" in command), result.output
    if file:
        with open(file, "wb") as output:  # noqa: PTH123
            output.write(result.stdout_bytes)
    return result.stdout


def run(command, service):
    if command.startswith("chatplate ") and " | " not in command:
        return run_chatplate(command)
    if command.startswith("curl "):
        assert "localhost:8000" in command, "An example may ask only the local service."
        command = re.sub("(http://)?localhost:8000", service.url, command).replace("/ID", f"/{service.job_id}")
        command = command.replace("curl ", f"{servers.program('curl')} -sS --fail-with-body ", 1)
    else:
        assert command.startswith(("printf ", "echo ")), "Teach this test to run it, or add it to NOT_RUN."
    result = subprocess.run(["bash", "-o", "pipefail", "-c", command], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_examples_run(service, folder, tmp_path, monkeypatch, subtests):
    for page in RUN:
        monkeypatch.chdir(shutil.copytree(folder, tmp_path / Path(page).stem))
        names = {}
        for block in blocks_of(page):
            if file := re.match(r"# (\S+\.\w+)\n", block.text):
                Path(file[1]).write_text(block.text)
            elif block.language == "python":
                with subtests.test(f"{page}: {block.text}"):
                    exec(block.text, names)
            for command in block.commands():
                with subtests.test(f"{page}: {command}"):
                    printed = "" if NOT_RUN.match(command) else run(command, service)
                    if verdict := re.search(r"^verified ", block.text, re.MULTILINE):
                        assert printed.startswith(verdict[0])
    assert (tmp_path / "commands/my-finetune/chat_template.jinja").read_text() == CHATML
    assert json.loads((tmp_path / "datasets/prompts.jsonl").read_text())["prompt"].endswith("It is so.<|im_end|>\n")
    assert "endgeneration" in (tmp_path / "README/my-checkpoint/chat_template.jinja").read_text()
    assert 'PARAMETER stop "<|im_end|>"' in (tmp_path / "applying/Modelfile").read_text()
    with Client() as client:
        assert client.lookup("owner/name").template.source == CHATML
