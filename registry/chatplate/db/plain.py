"""Plain SQL for the commonest reads.

Importing SQLAlchemy takes longer than all the rest of `chatplate lookup`, so this module does without it.
"""

import sqlite3
import weakref
from abc import ABC, abstractmethod
from collections import namedtuple
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from chatplate.errors import UnavailableError, summarize

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.orm import Session

    from chatplate.db.store import Store

# A wheel carries the migrations inside the package; a checkout has them at its top.
MIGRATIONS = next(filter(Path.is_dir, (Path(__file__).parents[depth] / "migrations" for depth in (1, 3))))
# The last migration. A store that has it is opened without Alembic, which is slow to import.
SCHEMA = max(path.name[:4] for path in MIGRATIONS.glob("versions/[0-9]*.py"))
SQLITE_TIMEOUT_SECONDS = 30

type SqlRow = Any  # a named tuple of the query's columns
Result = tuple[tuple[str, ...], Sequence[Sequence[Any]]]  # the columns' names, and the rows
type Source = Reader | Session


class Reader(ABC):
    """Runs SQL on a store. These reads write only to cache what they have computed."""

    may_wait = True  # false on an event loop, where a read must not wait for a template's checks

    @abstractmethod
    def run(self, sql: str, values: tuple[object, ...]) -> Result: ...

    @abstractmethod
    def write(self) -> AbstractContextManager["Session"]: ...


def query(source: Source, sql: str, *values: object) -> list[SqlRow]:
    """Runs SQL, where `?` takes a value or a list's items. A column whose name ends in `_at` comes as a time in UTC."""
    marks = [", ".join("?" * len(one)) or "NULL" if isinstance(one, list) else "?" for one in values]
    sql = "".join(part + mark for part, mark in zip(sql.split("?"), [*marks, ""], strict=True))
    flat = tuple(item for one in values for item in (one if isinstance(one, list) else [one]))
    names, rows = source.run(sql, flat) if isinstance(source, Reader) else run_on(source.connection(), sql, flat)
    make, times = _row_type(names)
    made = [list(row) for row in rows]
    for row in made:
        for index in times:
            row[index] = row[index] and _in_utc(row[index])
    return list(map(make, made))


@cache
def _row_type(names: tuple[str, ...]) -> tuple[Any, list[int]]:
    row_type: Any = namedtuple("SqlRow", names)  # type: ignore[misc]
    return row_type._make, [index for index, name in enumerate(names) if name.endswith("_at")]


def _in_utc(time: str | datetime) -> datetime:
    return datetime.fromisoformat(time).replace(tzinfo=UTC) if isinstance(time, str) else time.astimezone(UTC)


def run_on(connection: "Connection", sql: str, values: tuple[object, ...]) -> Result:
    result = connection.exec_driver_sql(sql if connection.dialect.name == "sqlite" else sql.replace("?", "%s"), values)
    return tuple(result.keys()), result.all()


def run_on_sqlite(connection: sqlite3.Connection, sql: str, values: tuple[object, ...]) -> Result:
    try:
        cursor = connection.execute(sql, values)
        return tuple(column[0] for column in cursor.description), cursor.fetchall()
    except sqlite3.Error as error:
        raise store_failure(error) from error


def store_failure(error: BaseException) -> UnavailableError:
    """A database error as a ChatplateError. Show it only to the operator, since it may name the database's host."""
    cause = summarize(getattr(error, "orig", None) or error)
    return UnavailableError(f"The store failed: {cause}. Check that it is up, and that its disk has free space.")


class SqliteReader(Reader):
    """Reads through sqlite3 alone, and opens the whole store only to write."""

    def __init__(self, url: str, connection: sqlite3.Connection, *, may_wait: bool) -> None:
        self._url, self._connection, self.may_wait = url, connection, may_wait
        weakref.finalize(self, connection.close)

    def run(self, sql: str, values: tuple[object, ...]) -> Result:
        return run_on_sqlite(self._connection, sql, values)

    def write(self) -> AbstractContextManager["Session"]:
        return self._store.write()

    @cached_property
    def _store(self) -> "Store":
        return _open_store(self._url)


def open_sqlite(url: str, *, may_wait: bool = True) -> SqliteReader | None:
    """Opens a SQLite store without SQLAlchemy. None if it is not SQLite, or has to be made or migrated first."""
    if url.startswith("sqlite:///") and "?" not in url and (path := Path(unquote(url[10:]))).is_file():
        with suppress(sqlite3.Error, UnavailableError):  # opening the whole store explains what is wrong
            connection = sqlite3.connect(
                path, timeout=SQLITE_TIMEOUT_SECONDS if may_wait else 0, check_same_thread=False
            )
            reader = SqliteReader(url, connection, may_wait=may_wait)
            if query(reader, "SELECT version_num FROM alembic_version") == [(SCHEMA,)]:
                return reader
    return None


def open_reader(url: str) -> Reader:
    return open_sqlite(url) or _open_store(url)


def _open_store(url: str) -> "Store":
    from chatplate.db.store import Store

    return Store(url)
