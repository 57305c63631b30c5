"""Answers an anonymous lookup before Flask sees it: from memory when it is repeated, and else from the store."""

import re
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import parse_qs
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from sqlalchemy.exc import SQLAlchemyError
from werkzeug.http import generate_etag
from werkzeug.test import run_wsgi_app

from chatplate.db.plain import Reader
from chatplate.db.store import Store
from chatplate.errors import ChatplateError
from chatplate.services import answers

MAX_BYTES = 32 * 2**20
ENTRY_BYTES = 1500  # its headers and bookkeeping
POLL_SECONDS = 0.25  # how long another process's write can go unseen
_TEMPLATE_PATH = re.compile(r"/api/v1/models/([^/]+/[^/]+)/template")


class HttpResponse(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    body: bytes


def _call(app: WSGIApplication, environ: WSGIEnvironment) -> HttpResponse:
    chunks, status, headers = run_wsgi_app(app, environ, buffered=True)
    return HttpResponse(int(status[:3]), list(headers), b"".join(chunks))


class LookupCache:
    """WSGI middleware. An entry is served only while the store's count of changes stays the same."""

    def __init__(self, app: WSGIApplication, store: Store, headers: Mapping[str, str]) -> None:
        """`headers` are those that the app adds to every answer."""
        self._app, self._store = app, store
        self._headers = [("Content-Type", "application/json"), ("Cache-Control", "no-cache"), *headers.items()]
        # Each reply with the state of the store from before it was computed.
        self._entries: OrderedDict[str, tuple[object, HttpResponse]] = OrderedDict()
        self._lock = threading.Lock()
        self._size = 0
        self._changes, self._polled_at = -1, -POLL_SECONDS

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if not _key(environ):
            return self._app(environ, start_response)
        reply = self.reply(environ)
        start_response(f"{reply.status} {HTTPStatus(reply.status).phrase}", reply.headers.copy())
        return [reply.body]

    def reply(self, environ: WSGIEnvironment) -> HttpResponse:
        """Answers any request. All but anonymous lookups go to the app."""
        if not (key := _key(environ)):
            return _call(self._app, environ)
        state = self._poll()
        if not (reply := self._get(key, state)):
            unconditional = {name: value for name, value in environ.items() if not name.startswith("HTTP_IF_")}
            reply = self._put(key, state, self._look_up(self._store, environ) or _call(self._app, unconditional))
        return _or_not_modified(reply, environ)

    def reply_without_blocking(self, environ: WSGIEnvironment, reader: Reader | None) -> HttpResponse | None:
        """Answers on an event loop, from memory or through this reader. None if that cannot be done."""
        if not (key := _key(environ)) or time.monotonic() - self._polled_at > POLL_SECONDS:
            return None
        reply = self._get(key, state := self._state())
        if not reply and reader and (reply := self._look_up(reader, environ)):
            self._put(key, state, reply)
        return _or_not_modified(reply, environ) if reply else None

    def _get(self, key: str, state: object) -> HttpResponse | None:
        entry = self._entries.get(key)
        return entry[1] if entry and entry[0] == state else None

    def _state(self) -> object:
        return self._changes, self._store.own_changes

    def _poll(self) -> object:
        if (now := time.monotonic()) - self._polled_at > POLL_SECONDS:
            try:
                self._changes, self._polled_at = self._store.changes(), now
            except SQLAlchemyError:
                return object()  # equal to no other, so nothing is served that may be out of date
        return self._state()

    def _put(self, key: str, state: object, reply: HttpResponse) -> HttpResponse:
        if reply.status in (200, 404):
            with self._lock:
                self._forget(key)
                self._entries[key] = state, reply
                self._size += _size(key, reply)
                while self._size > MAX_BYTES:
                    self._forget(next(iter(self._entries)))
        return reply

    def _look_up(self, reader: Reader, environ: WSGIEnvironment) -> HttpResponse | None:
        """The route's answer, without Flask. None for an unusual request or an error, which the route handles."""
        path, query = _TEMPLATE_PATH.fullmatch(environ["PATH_INFO"]), environ.get("QUERY_STRING", "")
        revision, *others = parse_qs(query, keep_blank_values=True).get("revision", [""])
        if path and query.isascii() and not others:
            with suppress(ChatplateError, SQLAlchemyError):
                body = answers.look_up(reader, path[1], revision, signed_in=False).model_dump_json().encode()
                own = [("Content-Length", str(len(body))), ("ETag", f'"{generate_etag(body)}"')]
                return HttpResponse(200, self._headers + own, body)
        return None

    def _forget(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            self._size -= _size(key, entry[1])


def _key(environ: WSGIEnvironment) -> str:
    """The cache key, which is empty for any request but an anonymous lookup."""
    path = environ["PATH_INFO"]
    is_anonymous = "HTTP_AUTHORIZATION" not in environ
    is_lookup = path.startswith("/api/v1/models/") and environ["REQUEST_METHOD"] == "GET"
    return f"{path}\n{environ.get('QUERY_STRING', '')}" if is_lookup and is_anonymous else ""


def _or_not_modified(reply: HttpResponse, environ: WSGIEnvironment) -> HttpResponse:
    """Returns 304 in the reply's place, when the client has named its ETag."""
    held = environ.get("HTTP_IF_NONE_MATCH")
    if held and any(name == "ETag" and value in held for name, value in reply.headers):
        return HttpResponse(304, [one for one in reply.headers if not one[0].startswith("Content-")], b"")
    return reply


def _size(key: str, reply: HttpResponse) -> int:
    return len(key) + len(reply.body) + ENTRY_BYTES
