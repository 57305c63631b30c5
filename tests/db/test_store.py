from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError

from chatplate.db.models import Base
from chatplate.db.plain import SCHEMA
from chatplate.db.store import Store
from chatplate.errors import ChatplateError
from chatplate.services.publishing import publish_template, publish_tools
from chatplate.services.registry import Registry
from chatplate.settings import Settings
from tests.support.records import record
from tests.support.servers import free_port


def test_the_models_match_the_migrations(registry):
    with registry.store.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []
        assert MigrationContext.configure(connection).get_current_revision() == SCHEMA


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE template_versions SET source = 'other'",
        "UPDATE tool_set_versions SET source = 'other'",
        "UPDATE verifications SET verdict = 'mismatch'",
        "DELETE FROM tool_set_versions",
    ],
)
def test_the_database_itself_keeps_versions_and_verdicts_unchanged(registry, statement):
    record(registry)
    publish_tools(registry.store, "tools", [{"name": "f"}], "test")
    with pytest.raises(IntegrityError, match="immutable"), registry.store.write() as session:
        session.execute(text(statement))


def test_racing_writers_get_distinct_numbers_and_the_same_bytes_get_one(registry):
    sources = [f"template {number % 8}" for number in range(16)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda source: publish_template(registry.store, "race", source, "test"), sources))
    assert sorted(row.version for row, is_new in results if is_new) == list(range(1, 9))
    assert len({(row.source, row.version) for row, _ in results}) == 8


def test_a_store_from_a_newer_release_is_refused(registry):
    with registry.store.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(ChatplateError, match="newer Chatplate"):
        Store(registry.settings.store_url())


@pytest.mark.parametrize("url", ["not a url hunter2", "sqlite://", "postgresql://me:hunter2@127.0.0.1:{port}/db"])
def test_a_bad_url_is_explained_without_its_password(url):
    with pytest.raises(ChatplateError, match="CHATPLATE_DATABASE_URL") as raised:
        Store(url.format(port=free_port()))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("name", ["a?b", "a%20b", "a#b é;c"])
def test_the_store_lies_in_its_home_whatever_that_is_called(tmp_path, name):
    Registry(Settings(home=tmp_path / name))
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert (tmp_path / name / "store.sqlite").stat().st_size
