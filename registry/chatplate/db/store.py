"""Opens the store, brings it up to date, and hands out transactions."""

import sqlite3
import weakref
from contextlib import AbstractContextManager, closing, suppress
from typing import TYPE_CHECKING, Any, cast

from sqlalchemy import Connection, Engine, create_engine, event, func, inspect, make_url, select, text, update
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError
from sqlalchemy.orm import Session, sessionmaker

from chatplate.db.models import Changes, Row
from chatplate.db.plain import MIGRATIONS, SCHEMA, SQLITE_TIMEOUT_SECONDS, Reader, Result, run_on, run_on_sqlite
from chatplate.errors import InvalidInputError, UnavailableError, summarize

if TYPE_CHECKING:
    from alembic.config import Config

_POOL = {"pool_size": 5, "max_overflow": 30}  # each of a web process's threads may hold two connections
_SQLITE_OPTIONS = {"timeout": SQLITE_TIMEOUT_SECONDS, "isolation_level": None}
_MIGRATION_LOCK = 0x63686174


class Store(Reader):
    def __init__(self, url: str) -> None:
        self.engine = _create_engine(url)
        weakref.finalize(self, self.engine.dispose)  # also at exit, so that SQLite folds its log into the file
        self._writer = self.engine.execution_options(writes=True)
        self._sessions = sessionmaker(self._writer, expire_on_commit=False)
        self.own_changes = 0  # so that this process need not wait to see them
        event.listen(self._sessions, "before_commit", _count_change)
        event.listen(self._sessions, "after_commit", self._note_change)
        try:
            if not self._is_current():
                self._migrate()
        except DBAPIError as error:
            raise UnavailableError(
                f"Cannot open the store: {summarize(error.orig or error)}. "
                "Check CHATPLATE_DATABASE_URL and CHATPLATE_HOME, and that the store's disk has free space."
            ) from None

    def read(self) -> Session:
        return Session(self.engine)

    def write(self) -> AbstractContextManager[Session]:
        """A transaction that commits when its block ends."""
        return self._sessions.begin()

    def run(self, sql: str, values: tuple[object, ...]) -> Result:
        if self.engine.name == "sqlite":  # a transaction would take longer than the query
            with closing(self.engine.raw_connection()) as pooled:
                return run_on_sqlite(cast(sqlite3.Connection, pooled.driver_connection), sql, values)
        with self.engine.connect() as connection:
            return run_on(connection, sql, values)

    def snapshot(self) -> Connection:
        """A connection whose reads all see the store as it was at the first."""
        connection = self.engine.connect()
        is_postgresql = connection.dialect.name == "postgresql"
        return connection.execution_options(isolation_level="REPEATABLE READ") if is_postgresql else connection

    def changes(self) -> int:
        with self.engine.connect() as connection:
            return connection.execute(select(Changes.count)).scalar_one()

    def _note_change(self, session: Session) -> None:
        self.own_changes += bool(session.info.get("changed"))

    def _is_current(self) -> bool:
        with self.engine.connect() as connection:
            has_version = inspect(connection).has_table("alembic_version")
            return has_version and connection.scalar(text("SELECT version_num FROM alembic_version")) == SCHEMA

    def _migrate(self) -> None:
        from alembic import command
        from alembic.util import CommandError

        with self._writer.begin() as connection:
            if connection.dialect.name == "postgresql":
                connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            try:
                command.upgrade(migration_config(connection), "head")
            except CommandError as error:
                raise UnavailableError(f"The store is from a newer Chatplate ({error}). Upgrade this one.") from None


def mark_changed(session: Session) -> None:
    session.info["changed"] = True


def _count_change(session: Session) -> None:
    # Last of all, so that writers hold this row only for a moment and never wait on another while they do.
    if session.info.get("changed") and not session.in_nested_transaction():
        session.flush()
        session.execute(update(Changes).values(count=Changes.count + 1))


def migration_config(connection: Connection) -> "Config":
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    return config


def _create_engine(address: str) -> Engine:
    try:
        url = make_url(address)
        if url.drivername in ("postgres", "postgresql"):
            url = url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() != "sqlite":
            return create_engine(url, hide_parameters=True, pool_pre_ping=True, **_POOL)
        engine = create_engine(url, hide_parameters=True, connect_args=_SQLITE_OPTIONS, **_POOL)
    except (ArgumentError, ValueError, TypeError):
        raise InvalidInputError("CHATPLATE_DATABASE_URL must be a sqlite:///FILE or postgresql:// URL.") from None
    except ImportError as error:
        raise InvalidInputError(f"{error}. Install Chatplate with its postgres extra.") from None
    event.listen(engine, "connect", _configure_sqlite)
    event.listen(engine, "begin", _begin_sqlite)
    return engine


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    # Two processes that open a new file collide here without waiting. The mode lasts, so one is enough.
    with suppress(sqlite3.OperationalError):
        connection.execute("PRAGMA journal_mode = WAL")


def _begin_sqlite(connection: Connection) -> None:
    # A reader that turns writer fails at once when another wrote first. Writers take the lock up front.
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")


def lock_or_create[RowT: Row](session: Session, table: type[RowT], key: dict[str, Any], **values: Any) -> RowT:
    """The row with this unique key, locked until the transaction ends, so that racing writers take turns."""
    query = select(table).filter_by(**key).with_for_update(of=table)
    if row := session.scalar(query):
        return row
    with suppress(IntegrityError), session.begin_nested():
        session.add(table(**key, **values))
    return session.scalars(query).one()
