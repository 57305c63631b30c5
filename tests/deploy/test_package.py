"""The wheel, installed with no extra, away from the checkout."""

import json
import re
import subprocess
from zipfile import ZipFile

import httpx2
import pytest

from tests.deploy.installs import CHECKOUT, install
from tests.support.servers import free_port, wait_for

SOURCE_ROOTS = {
    "registry/chatplate": "chatplate",
    "workers/chatplate_workers": "chatplate_workers",
    "migrations": "chatplate/migrations",
}
USE_THE_CLIENT = """
import importlib.util, sys, chatplate
assert chatplate.__file__.startswith(sys.prefix), chatplate.__file__
assert not any(map(importlib.util.find_spec, ["torch", "transformers", "numpy"]))
with chatplate.Client(sys.argv[1]) as client:
    print(client.templates.source("chatml"), end="")
"""


@pytest.fixture(scope="module")
def programs(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("plain"))


@pytest.fixture
def run(programs, tmp_path):
    def run(program, *arguments, status=0):
        result = subprocess.run([programs / program, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    return run


def test_it_holds_every_file_of_the_source_and_the_licence(wheel):
    expected = {
        f"{packaged}/{path.relative_to(CHECKOUT / root)}"
        for root, packaged in SOURCE_ROOTS.items()
        for path in (CHECKOUT / root).rglob("[!.]*")
        if path.is_file() and path.suffix != ".pyc"
    }
    with ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert {"chatplate/py.typed", "chatplate_workers/py.typed", "chatplate/chat/catalogue.toml"} <= names
    assert [name for name in names if name.endswith(".dist-info/licenses/LICENSE")]


def test_the_service_the_client_render_and_check_need_no_torch(programs, run, tmp_path):
    port = free_port()
    url, command = f"http://127.0.0.1:{port}", [programs / "chatplate", "serve", "--no-workers", f"--port={port}"]
    log = tmp_path / "log"
    with log.open("w") as output, subprocess.Popen(command, cwd=tmp_path, stdout=output, stderr=output) as server:
        try:
            wait_for(lambda: url in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            assets = re.findall(r'"(/static/[^"]+)"', httpx2.get(url).text)
            assert assets
            for path in [*assets, "/templates/chatml", "/models", "/pull-requests", "/api/v1/openapi.json"]:
                assert httpx2.get(url + path).status_code == 200, path
            (tmp_path / "chatml.jinja").write_text(run("python", "-c", USE_THE_CLIENT, url))
        finally:
            server.terminate()

    (tmp_path / "chat.json").write_text('[{"role": "user", "content": "Hi"}]')
    assert run("chatplate", "render", "chatml.jinja", "chat.json") == "<|im_start|>user\nHi<|im_end|>\n"
    assert json.loads(run("chatplate", "check", "chatml.jinja", "--json"))[0]["target"] == "chatml.jinja"


def test_what_runs_a_model_says_what_to_install(run):
    assert "infer" in run("chatplate", "--help")  # which imports every command
    for command in (["infer", "."], ["serve", f"--port={free_port()}"]):
        assert "pip install '.[worker]'" in run("chatplate", *command, status=2)
