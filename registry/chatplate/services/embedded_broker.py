"""A kombu transport on one SQLite file, so that Celery runs with no server.

kombu's own SQL transport has no priorities, keeps every delivered message, and never recovers from losing its file.
"""

import json
import sqlite3
from contextlib import closing
from queue import Empty
from typing import Any

from kombu.transport import virtual

from chatplate.db.forks import no_fork

_TABLE = "CREATE TABLE IF NOT EXISTS messages (id INTEGER PRIMARY KEY, queue TEXT, priority INTEGER, body TEXT)"
_FIRST = "SELECT id FROM messages WHERE queue IN (SELECT value FROM json_each(?)) ORDER BY priority, id LIMIT 1"


class Channel(virtual.Channel):
    do_restore = False  # the sweep sends again what a worker held when it stopped

    def _execute(self, statement: str, *values: object) -> list[Any]:
        client: Any = self.connection.client
        path = client.transport_options["path"]
        with no_fork, closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as connection:
            connection.execute(_TABLE)
            return connection.execute(statement, values).fetchall()

    def _put(self, queue: str, message: dict[str, Any], **_: object) -> None:
        row = queue, self._get_message_priority(message), json.dumps(message)
        self._execute("INSERT INTO messages (queue, priority, body) VALUES (?, ?, ?)", *row)

    def _get_many(self, queues: list[str], timeout: float | None = None) -> None:
        first = self._execute(_FIRST, json.dumps(list(queues)))  # a read, so that an idle worker takes no write lock
        taken = first and self._execute(
            f"DELETE FROM messages WHERE id = ({_FIRST}) RETURNING queue, body", json.dumps(list(queues))
        )
        if not taken:
            raise Empty
        [(queue, body)] = taken
        self.connection._deliver(json.loads(body), queue)

    def _size(self, queue: str) -> int:
        return int(self._execute("SELECT count(*) FROM messages WHERE queue = ?", queue)[0][0])

    def _purge(self, queue: str) -> int:
        return len(self._execute("DELETE FROM messages WHERE queue = ? RETURNING id", queue))


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = driver_name = "sqlite"
    connection_errors = (*virtual.Transport.connection_errors, sqlite3.Error)
    polling_interval = 0.1

    def drain_events(self, connection: Any, timeout: float | None = None, **_: Any) -> None:
        # Celery acknowledges a task only between these calls, and takes no other until it has.
        super().drain_events(connection, timeout=self.polling_interval)
