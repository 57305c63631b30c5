"""The commonest local commands read the store directly, and answer as the REST API does."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from chatplate.chat.template import Template
from chatplate.client import Client
from chatplate.db.plain import open_sqlite
from chatplate.errors import ChatplateError, UnavailableError
from chatplate.services import answers
from chatplate.services.registry import Registry
from tests.support.records import record

WITH_CALLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def filled():
    record(registry := Registry(), template=Template(name="from-base", source=WITH_CALLS), template_origin="parent")
    record(registry, "A/Private", restricted=True, verdict="mismatch", tools_verdict="not_trained")
    with Client() as client:
        for text in ("One", "Two"):
            client.templates.push("mine", text, message=text)
        client.templates.tag("mine@1", "stable")
        client.templates.yank("mine@2", "Wrong.")
        client.tools.push("set", [{"name": "f"}])
    return registry


def test_these_commands_import_nothing_slow(filled, tmp_path):
    (listed := tmp_path / "models.txt").write_text("owner/model\n")
    commands = [
        "lookup owner/model",
        f"lock {listed}",
        "templates show mine --json",
        "templates list",
        "tools show set",
    ]
    script = (
        "import sys\nfrom chatplate.cli.main import main\n"
        "for command in sys.argv[1:]: assert not main(command.split(), standalone_mode=False)\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    result = subprocess.run([sys.executable, "-c", script, *commands], capture_output=True, text=True, check=True)
    slow = {"sqlalchemy", "flask", "httpx2", "jsonschema", "huggingface_hub", "asyncio", "chatplate.chat.sandbox"}
    assert slow & set(result.stderr.split()) == set()


def test_direct_reads_answer_as_the_routes_do(filled):
    def read_all(client):
        def attempt(read, *arguments):
            try:
                return read(*arguments)
            except ChatplateError as error:
                return error.code

        references = ["mine", "MINE@Stable", "mine@2", "mine@3", "chatml", "catalogue:chatml", "set", "a b", "mine@"]
        references.append(client.templates.get("mine").sha256)
        readers = (client.templates.get, client.templates.source, client.tools.get)
        return [
            *(attempt(read, reference) for read in readers for reference in references),
            *(attempt(client.lookup, model) for model in ("owner/model", "a/private", "a/unknown")),
            *(attempt(client.lookup_many, [model]) for model in ("owner/model@main", "a/\ud800", "a" * 301)),
            list(client.templates.latest()),
            list(client.tools.latest()),
        ]

    with Client() as direct, Client() as routed:
        routed._reads_directly = False
        assert read_all(direct) == read_all(routed)
        assert direct.lookup("owner/model").response_template
        assert direct.lookup("a/private").tools_verdict == "not_trained"


def test_a_direct_read_makes_up_what_an_upgrade_has_outdated(filled):
    with closing(sqlite3.connect(filled.settings.in_home("store.sqlite"), isolation_level=None)) as connection:
        connection.execute("UPDATE template_facts SET checks_version = 0")
    on_event_loop = open_sqlite(filled.settings.store_url(), may_wait=False)
    with pytest.raises(UnavailableError):
        answers.look_up(on_event_loop, "owner/model", None, signed_in=False)
    assert Client().lookup("owner/model") == answers.look_up(on_event_loop, "owner/model", None, signed_in=False)


def test_a_command_ends_quietly_with_the_triton_that_torchs_cuda_build_imports():
    script = "from importlib import import_module, util; util.find_spec('triton') and import_module('triton')\n"
    script += "from chatplate.cli.main import main; main(['templates', 'list'])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr == ""
