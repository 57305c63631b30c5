"""Moves a whole registry through a file: JSON Lines, gzipped. It works between SQLite and PostgreSQL."""

import gzip
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import groupby, islice
from pathlib import Path
from typing import Any, BinaryIO

from alembic import command
from alembic.migration import MigrationContext
from alembic.util import CommandError
from pydantic_core import from_json, to_json
from sqlalchemy import Connection, DateTime, MetaData, func, select, text
from sqlalchemy.exc import DBAPIError, OperationalError, StatementError

from chatplate.db.models import Base
from chatplate.db.plain import store_failure
from chatplate.db.store import Store, migration_config
from chatplate.errors import ConflictError, InvalidInputError, UnavailableError, summarize
from chatplate.files import replace_files
from chatplate.services import audit
from chatplate.services.registry import Registry

FORMAT = "chatplate-export"
BATCH_ROWS = 1000
_NOT_EXPORTED = {"secrets", "sign_ins"}  # whoever reads an export must not be able to sign in with it
_REMADE_AT_ANY_START = {"templates", "template_facts", "changes", "workers", *_NOT_EXPORTED}
_SQLITE_HEADER = b"SQLite format 3\0"


def export_registry(registry: Registry, path: Path) -> Counter[str]:
    """Writes a snapshot of the store. It holds tokens' hashes and private evidence, so only its owner may read it."""
    if _is_database(path, registry):
        raise InvalidInputError(f"{path} is a database's own file. Nothing was written. Name another file.")
    counts: Counter[str] = Counter()

    def write(raw: BinaryIO) -> None:
        os.fchmod(raw.fileno(), 0o600)  # it has the mode of the file that it replaces
        with registry.store.snapshot() as connection, gzip.GzipFile("", "wb", 3, raw) as file:
            revision = MigrationContext.configure(connection).get_current_revision()
            file.write(to_json({"format": FORMAT, "revision": revision}) + b"\n")
            for table in (one for one in Base.metadata.sorted_tables if one.name not in _NOT_EXPORTED):
                name, keys = str(table.name), list(map(str, table.c.keys()))
                for rows in connection.execute(select(table).execution_options(yield_per=BATCH_ROWS)).partitions():
                    file.write(b"".join(to_json([name, dict(zip(keys, row, strict=True))]) + b"\n" for row in rows))
                    counts[name] += len(rows)

    mask = os.umask(0o077)
    try:
        replace_files({path: write})
    except DBAPIError as error:
        raise store_failure(error) from error
    finally:
        os.umask(mask)
    return counts


def _is_database(path: Path, registry: Registry) -> bool:
    """Whether it is any SQLite database, or one of the files that this store and its broker have or will make."""
    url, home = registry.store.engine.url, registry.settings.home.expanduser()
    own = [home / "store.sqlite", home / "broker.sqlite", *([url.database] if url.drivername == "sqlite" else [])]
    target = re.sub(r"-(wal|shm|journal)$", "", os.path.realpath(path))
    if target in [os.path.realpath(str(one)) for one in own]:
        return True
    with suppress(OSError), Path(target if os.path.isfile(target) else os.devnull).open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
    return False


def import_registry(store: Store, path: Path, actor: str) -> Counter[str]:
    """Loads an export into a store that holds only the catalogue, in one transaction. An older one is upgraded."""
    try:
        with gzip.open(path, "rt", encoding="utf-8") as file, store.write() as session:
            header = from_json(file.readline())
            if header["format"] != FORMAT:
                raise ValueError("it has another format")
            counts = _load(session.connection(), header["revision"], map(from_json, file))
            audit.record(session, actor, "registry.import", path.name, f"{counts.total()} rows")
            return counts
    except CommandError as error:
        raise InvalidInputError(f"{path} is from a newer Chatplate. Upgrade this one.") from error
    except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError, StatementError) as error:
        if isinstance(error, OperationalError):
            raise UnavailableError(f"Nothing was imported. {store_failure(error)}") from error
        if isinstance(error, OSError) and error.errno:
            raise InvalidInputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        raise InvalidInputError(
            f"{path} is not a whole export ({summarize(error)}). Nothing was imported. Run `chatplate export` again."
        ) from error


def _load(connection: Connection, revision: str, rows: Iterator[Any]) -> Counter[str]:
    _clear(connection)
    command.upgrade(migration_config(connection), revision)
    (tables := MetaData()).reflect(connection)
    counts: Counter[str] = Counter()
    for name, group in groupby(rows, lambda row: row[0]):
        table = tables.tables[name]
        if name == "changes":  # the migration has put in its one row
            connection.execute(table.delete())
        times = [column.key for column in table.c if isinstance(column.type, DateTime)]
        while batch := [_with_times(values, times) for _, values in islice(group, BATCH_ROWS)]:
            connection.execute(table.insert(), batch)
            counts[name] += len(batch)
        if connection.dialect.name == "postgresql" and table.c.id.type.python_type is int:
            connection.execute(select(func.setval(func.pg_get_serial_sequence(name, "id"), func.max(table.c.id))))
    command.upgrade(migration_config(connection), "head")
    return counts


def _with_times(values: dict[str, Any], times: list[str]) -> dict[str, Any]:
    return values | {key: datetime.fromisoformat(values[key]).astimezone(UTC) for key in times if values[key]}


def _clear(connection: Connection) -> None:
    tables = Base.metadata.sorted_tables
    is_postgresql = connection.dialect.name == "postgresql"
    if is_postgresql:
        connection.execute(text(f"LOCK TABLE {', '.join(table.name for table in tables)}"))
    for table in tables:
        own = select(table).where(table.c.origin != "catalogue") if "origin" in table.c else select(table)
        if table.name not in _REMADE_AT_ANY_START and connection.execute(own.limit(1)).first():
            raise ConflictError(
                f"This store already holds {table.name.replace('_', ' ')}. Import into a new one: "
                "set CHATPLATE_HOME or CHATPLATE_DATABASE_URL.",
                code="not_empty",
            )
    Base.metadata.drop_all(connection)
    connection.execute(text("DELETE FROM alembic_version"))
    for table in tables if is_postgresql else []:
        connection.execute(text(f"DROP FUNCTION IF EXISTS keep_{table.name}"))
