"""Answers a repeated anonymous lookup from memory, before Flask sees it."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from http import HTTPStatus
from typing import NamedTuple
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from sqlalchemy.exc import SQLAlchemyError
from werkzeug.test import run_wsgi_app

from chatplate.db.store import Store
from chatplate.web.context import LOCAL_CALLER

MAX_BYTES = 32 * 2**20
ENTRY_BYTES = 1500  # its headers and bookkeeping
POLL_SECONDS = 0.25  # how long another process's write can go unseen


class Reply(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    body: bytes


def call(app: WSGIApplication, environ: WSGIEnvironment) -> Reply:
    chunks, status, headers = run_wsgi_app(app, environ, buffered=True)
    return Reply(int(status[:3]), list(headers), b"".join(chunks))


class LookupCache:
    def __init__(self, app: WSGIApplication, store: Store) -> None:
        self._app, self._store = app, store
        # Each reply with the state of the store from before it was worked out.
        self._entries: OrderedDict[str, tuple[object, Reply]] = OrderedDict()
        self._lock = threading.Lock()
        self._size = 0
        self._changes, self._polled_at = -1, -POLL_SECONDS

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if not (key := _key(environ)):
            return self._app(environ, start_response)
        state = self._poll()
        reply = self.get(environ) or _unless_held(self._fill(key, state, environ), environ)
        start_response(f"{reply.status} {HTTPStatus(reply.status).phrase}", reply.headers.copy())
        return [reply.body]

    def get(self, environ: WSGIEnvironment) -> Reply | None:
        """The stored reply, if it is known to be current. This never waits for the store."""
        entry = self._entries.get(_key(environ))
        if entry and entry[0] == self._state() and time.monotonic() - self._polled_at <= POLL_SECONDS:
            return _unless_held(entry[1], environ)
        return None

    def _state(self) -> object:
        return self._changes, self._store.own_changes

    def _poll(self) -> object:
        if (now := time.monotonic()) - self._polled_at > POLL_SECONDS:
            try:
                self._changes, self._polled_at = self._store.changes(), now
            except SQLAlchemyError:
                return object()  # equal to no other, so nothing is served that may be out of date
        return self._state()

    def _fill(self, key: str, state: object, environ: WSGIEnvironment) -> Reply:
        reply = call(self._app, {name: value for name, value in environ.items() if not name.startswith("HTTP_IF_")})
        if reply.status in (200, 404):
            with self._lock:
                self._forget(key)
                self._entries[key] = state, reply
                self._size += _size(key, reply)
                while self._size > MAX_BYTES:
                    self._forget(next(iter(self._entries)))
        return reply

    def _forget(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            self._size -= _size(key, entry[1])


def _key(environ: WSGIEnvironment) -> str:
    """Empty for any request but an anonymous lookup."""
    path = environ["PATH_INFO"]
    is_anonymous = "HTTP_AUTHORIZATION" not in environ and LOCAL_CALLER not in environ
    is_lookup = path.startswith("/api/v1/models/") and environ["REQUEST_METHOD"] == "GET"
    return f"{path}\n{environ.get('QUERY_STRING', '')}" if is_lookup and is_anonymous else ""


def _unless_held(reply: Reply, environ: WSGIEnvironment) -> Reply:
    """304 in its place, when the client has named its ETag."""
    held = environ.get("HTTP_IF_NONE_MATCH")
    if held and any(name == "ETag" and value in held for name, value in reply.headers):
        return Reply(304, [one for one in reply.headers if not one[0].startswith("Content-")], b"")
    return reply


def _size(key: str, reply: Reply) -> int:
    return len(key) + len(reply.body) + ENTRY_BYTES
