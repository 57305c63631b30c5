"""What was stored opens whole: after a migration, and after a move to another database."""

import gzip
import json
import sqlite3
from contextlib import closing

import pytest
from alembic import command
from sqlalchemy import event, select, text

from chatplate.chat.catalogue import find_template, formats
from chatplate.chat.template import sha256_of
from chatplate.db.models import Base
from chatplate.db.store import _create_engine, migration_config
from chatplate.errors import ChatplateError
from chatplate.services import proposals, publishing
from chatplate.services.registry import Registry
from chatplate.services.transfer import export_registry, import_registry
from chatplate.services.version_reads import publish_catalogue
from chatplate.settings import Settings
from chatplate.web.app import create_app
from tests.support.records import record

TIME = "2026-01-02 03:04:05"
SOURCE = find_template("chatml").source
# As the first release wrote them.
REPORT = {
    "model": "A/B",
    "verdict": "verified",
    "reasons": ["Because."],
    "verifier_version": 1,
    "stop_tokens": ["<|im_end|>"],
}
REPORT["samples"] = [{"prompt": "Hi", "reply": "Hello", "stopped": True}]
REPORT |= {"template": {"name": "mine", "version": 1, "source": SOURCE}, "tool_trial": {"cases": [], "skipped": "No."}}
FIRST_RELEASE = {
    "templates": {"name": "mine"},
    "template_versions": {
        "name": "mine",
        "version": 1,
        "source": SOURCE,
        "sha256": sha256_of(SOURCE),
        "origin": "published",
    },
    "api_tokens": {"name": "old", "scope": "admin", "sha256": sha256_of("secret")},
    "checkpoints": {"key": "a/b", "hub_id": "A/B", "restricted": False, "head": "c" * 40},
    "checkpoint_revisions": {"checkpoint_id": 1, "commit": "c" * 40, "shipped_template": "Theirs"},
    "jobs": {
        "id": "j",
        "model": "A/B",
        "ignore_template": True,
        "state": "done",
        "attempts": 1,
        "due_at": TIME,
        "step": "",
        "progress": 1,
    },
    "verifications": {
        "revision_id": 1,
        "template_version_id": 1,
        "job_id": "j",
        "subject": "inferred",
        "verdict": "verified",
        "verifier_version": 1,
        "evidence": json.dumps(REPORT),
    },
    "proposals": {
        "checkpoint_id": 1,
        "verification_id": 1,
        "state": "open",
        "note": "",
        "attempts": 0,
        "due_at": TIME,
        "url": "https://hub.example/A/B2/discussions/17",
    },
}


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    url = request.getfixturevalue("postgres_url") if request.param == "postgresql" else None
    return Settings(home=tmp_path / "other", database_url=url)


@pytest.mark.parametrize("schema", ["0001", "0002"])
def test_a_store_of_an_earlier_release_opens_whole(settings, schema):
    with _create_engine(settings.store_url()).begin() as connection:
        command.upgrade(migration_config(connection), "0001")
        for table, row in FIRST_RELEASE.items():
            row = row | {"created_at": TIME}
            columns, values = ", ".join(f'"{key}"' for key in row), ", ".join(f":{key}" for key in row)
            connection.execute(text(f"INSERT INTO {table} ({columns}) VALUES ({values})"), row)
        command.upgrade(migration_config(connection), schema)
    client = create_app(registry := Registry(settings)).test_client()

    def get(path):
        return client.get(f"/api/v1/{path}", headers={"Authorization": "Bearer secret"}).json

    assert get("models/a/b/template")["template"]["source"] == get("templates/mine/versions/1")["source"] == SOURCE
    assert get("verifications/j")["reasons"] == ["Because."]
    assert [row["model"] for row in get(f"hashes/{sha256_of('Theirs')}")["items"]] == ["A/B"]
    assert [row["state"] for row in get("pull-requests")["items"]] == ["open"]
    assert [row["model"] for row in get("models?q=b&verdict=verified")["items"]] == ["A/B"]
    assert "Because." in get("pull-requests/1")["description"]
    with registry.store.write() as session:
        assert (proposals.due(session, 9), proposals.get(session, 1).number) == ([1], 17)


def contents(store):
    with store.read() as session:
        tables = [table for table in Base.metadata.sorted_tables if table.name != "changes"]
        return {table.name: session.execute(select(table).order_by(table.c.id)).all() for table in tables}


def test_an_export_moves_everything_between_any_two_databases(settings, tmp_path):
    origin, file = Registry(), tmp_path / "registry.jsonl.gz"
    record(origin, "A/Secret", restricted=True, ships="é\r\n")
    record(origin)
    publishing.publish_tools(origin.store, "set", [{"name": "f"}], "test")
    export_registry(origin, file)
    assert file.stat().st_mode & 0o077 == 0
    target = Registry(settings)
    publish_catalogue(target.store)  # as any command would have done

    whole = file.read_bytes()
    for damaged in (whole[:-20], gzip.compress(b"[]\n"), b"text"):
        file.write_bytes(damaged)
        with pytest.raises(ChatplateError, match="Nothing was imported"):
            import_registry(target.store, file, "test")
    assert len(contents(target.store)["templates"]) == len(formats())

    file.write_bytes(whole)
    import_registry(target.store, file, "test")
    moved = contents(target.store)
    assert moved["events"].pop().action == "registry.import"
    assert moved == contents(origin.store)
    record(target, "A/New")
    export_registry(target, file)
    with pytest.raises(ChatplateError, match="already holds"):
        import_registry(origin.store, file, "test")
    back = Registry(Settings(home=tmp_path / "back"))
    import_registry(back.store, file, "test")
    assert contents(back.store)["jobs"] == contents(target.store)["jobs"]


def test_an_export_never_replaces_a_database(tmp_path):
    record(registry := Registry())
    home, before = registry.settings.home, contents(registry.store)
    (tmp_path / "link").symlink_to(home / "store.sqlite")
    with closing(sqlite3.connect(tmp_path / "another")) as another:
        another.execute("CREATE TABLE kept (one)")
    own = ("store.sqlite", "store.sqlite-wal", "store.sqlite-shm", "broker.sqlite", "../home/store.sqlite")
    for path in (*(home / name for name in own), tmp_path / "link", tmp_path / "another"):
        with pytest.raises(ChatplateError, match="a database's own file"):
            export_registry(registry, path)
    assert contents(Registry().store) == before


def test_an_export_is_private_and_holds_no_secret_key(tmp_path):
    key, file = create_app(registry := Registry()).secret_key, tmp_path / "old.gz"
    file.touch(0o644)
    export_registry(registry, file)
    assert (file.stat().st_mode & 0o077, key.encode() in gzip.decompress(file.read_bytes())) == (0, False)


def test_a_full_store_is_not_blamed_on_the_export(tmp_path):
    create_app(origin := Registry())
    export_registry(origin, file := tmp_path / "registry.gz")
    store = Registry(Settings(home=tmp_path / "full")).store
    store.engine.dispose()
    event.listen(store.engine, "connect", lambda connection, _: connection.execute("PRAGMA max_page_count = 1"))
    with pytest.raises(ChatplateError, match=r"Nothing was imported. The store failed: .* disk is full"):
        import_registry(store, file, "test")
    with pytest.raises(ChatplateError, match="Cannot read"):
        import_registry(store, tmp_path / "missing.gz", "test")
