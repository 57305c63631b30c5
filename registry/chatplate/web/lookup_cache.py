"""Answers a repeated anonymous lookup from memory, before Flask sees it."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from sqlalchemy.exc import SQLAlchemyError
from werkzeug.wrappers import Response

from chatplate.db.store import Store
from chatplate.web.context import LOCAL_CALLER

MAX_BYTES = 32 * 2**20
ENTRY_BYTES = 1500  # its headers and bookkeeping
POLL_SECONDS = 0.25  # how long another process's write can go unseen


@dataclass(frozen=True, slots=True)
class _Entry:
    state: object  # of the store, from before the answer was worked out
    status: str
    headers: list[tuple[str, str]]
    body: bytes
    etag: str | None


class LookupCache:
    def __init__(self, app: WSGIApplication, store: Store) -> None:
        self._app, self._store = app, store
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._lock = threading.Lock()
        self._size = 0
        self._changes, self._polled_at = -1, -POLL_SECONDS

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        is_anonymous = "HTTP_AUTHORIZATION" not in environ and LOCAL_CALLER not in environ
        if not (path.startswith("/api/v1/models/") and environ["REQUEST_METHOD"] == "GET" and is_anonymous):
            return self._app(environ, start_response)
        key, state = f"{path}\n{environ.get('QUERY_STRING', '')}", self._state()
        entry = self._entries.get(key)
        if entry is None or entry.state != state:
            entry = self._fill(key, state, environ)
        if entry.etag and entry.etag in environ.get("HTTP_IF_NONE_MATCH", ""):
            start_response("304 Not Modified", [one for one in entry.headers if not one[0].startswith("Content-")])
            return []
        start_response(entry.status, entry.headers.copy())
        return [entry.body]

    def _state(self) -> object:
        if (now := time.monotonic()) - self._polled_at > POLL_SECONDS:
            try:
                self._changes, self._polled_at = self._store.changes(), now
            except SQLAlchemyError:
                return object()  # equal to no other, so nothing is served that may be out of date
        return self._changes, self._store.own_changes

    def _fill(self, key: str, state: object, environ: WSGIEnvironment) -> _Entry:
        unconditional = {name: value for name, value in environ.items() if not name.startswith("HTTP_IF_")}
        response = Response.from_app(self._app, unconditional, buffered=True)
        entry = _Entry(
            state, response.status, list(response.headers), response.get_data(), response.headers.get("ETag")
        )
        if response.status_code in (200, 404):
            with self._lock:
                self._forget(key)
                self._entries[key] = entry
                self._size += _size(key, entry)
                while self._size > MAX_BYTES:
                    self._forget(next(iter(self._entries)))
        return entry

    def _forget(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            self._size -= _size(key, entry)


def _size(key: str, entry: _Entry) -> int:
    return len(key) + len(entry.body) + ENTRY_BYTES
