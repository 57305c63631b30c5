"""Serves the Flask app on granian, so that slow requests cannot hold up others.

A body is received on the event loop, where a stalled one costs no thread. The request then runs in a thread pool:
one for each kind of lookup and probe, one for slow work such as running a template, and one for the rest.
"""

import asyncio
import gc
import io
import os
import sys
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from tempfile import SpooledTemporaryFile
from typing import IO, Any
from weakref import WeakValueDictionary
from wsgiref.types import WSGIEnvironment

from flask import Flask
from granian.rsgi import RSGIProtocolClosed, RSGIReadError, Scope
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge, RequestTimeout

from chatplate.chat import sandbox
from chatplate.db.plain import open_sqlite
from chatplate.errors import RateLimitError, UnavailableError
from chatplate.logs import start_logging
from chatplate.services.registry import Registry
from chatplate.settings import Settings
from chatplate.web import context
from chatplate.web.api.app import MAX_REQUEST_BYTES
from chatplate.web.app import create_app
from chatplate.web.limits import caller_address
from chatplate.web.lookup_cache import HttpResponse, LookupCache

UPLOAD_SECONDS = 30
LINGER_SECONDS = 2
WAIT_SECONDS = 30  # for a slow route's turn
MAX_UNFINISHED = 500  # uploads and slow requests from one address
THREADS = 4
SLOW_THREADS = max(sandbox.MAX_CHILDREN, THREADS)  # one address gets half of them
_BODY_BYTES_IN_MEMORY = 64 * 2**10
_PATHS_WITH_OWN_THREADS = ("/healthz", "/readyz", "/api/v1/models/", "/api/v1/lookup")


def create_server() -> "Server":
    start_logging((registry := Registry()).settings)
    server = Server(create_app(registry))
    gc.freeze()  # or a collection over everything imported would stall a request now and then
    return server


class Server:
    """An RSGI application, which is granian's own interface."""

    def __init__(self, app: Flask) -> None:
        self._app, self._routes = app, app.url_map.bind("")
        self._cache: LookupCache = app.extensions["lookup_cache"]
        settings: Settings = app.extensions["chatplate"].settings
        self._proxies = settings.proxies
        # A read of SQLite never waits for a writer, and takes less time than handing it to a thread.
        self._reader = open_sqlite(settings.store_url(), may_wait=False)
        self._own_threads = {start: ThreadPoolExecutor(THREADS) for start in _PATHS_WITH_OWN_THREADS}
        self._other_threads = ThreadPoolExecutor(THREADS)
        self._slow_threads, self._slow_slots = ThreadPoolExecutor(SLOW_THREADS), asyncio.Semaphore(SLOW_THREADS)
        self._slots_by_address: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._unfinished: Counter[str] = Counter()

    async def __rsgi__(self, scope: Scope, protocol: Any) -> None:
        environ = _environ(scope)
        upload = None if scope.method in ("GET", "HEAD") else protocol.reader()
        with suppress(RSGIProtocolClosed, RSGIReadError):  # the client has gone
            reply = self._cache.reply_without_blocking(environ, self._reader) or await self._reply(environ, upload)
            if not (environ.pop(context.REFUSAL, None) and upload):
                protocol.write_bytes(*reply)
                return
            protocol.write_bytes(reply.status, [*reply.headers, ("Connection", "close")], reply.body)
            # Closing while the client still sends would reset the connection, and it would lose the answer.
            with suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    while not (await upload.read())[1]:
                        pass

    def __rsgi_del__(self) -> None:
        """granian has stopped serving. Its threads may still call Python, and would panic while that shuts down."""
        os._exit(0)

    async def _reply(self, environ: WSGIEnvironment, upload: Any) -> HttpResponse:
        own = next((pool for start, pool in self._own_threads.items() if environ["PATH_INFO"].startswith(start)), None)
        threads, is_slow = own or self._other_threads, not own and self._is_slow(environ)
        async with AsyncExitStack() as held:
            try:
                if upload or is_slow:
                    address = caller_address(environ, self._proxies)
                    await held.enter_async_context(self._counted(address))
                if upload:
                    environ["wsgi.input"] = body = held.enter_context(SpooledTemporaryFile(_BODY_BYTES_IN_MEMORY))  # noqa: SIM115
                    environ["CONTENT_LENGTH"] = str(await _receive(upload, environ.get("CONTENT_LENGTH"), body))
                if is_slow:
                    await self._wait_for_turn(address, held)
                    threads = self._slow_threads
            except (HTTPException, RateLimitError, UnavailableError) as error:
                error.__traceback__ = error.__context__ = None  # these hold the upload, and so the connection, open
                environ[context.REFUSAL] = error  # the app writes the answer, as JSON or as a page
            return await asyncio.get_running_loop().run_in_executor(threads, self._cache.reply, environ)

    def _is_slow(self, environ: WSGIEnvironment) -> bool:
        try:
            endpoint, _ = self._routes.match(environ["PATH_INFO"], environ["REQUEST_METHOD"])
        except HTTPException:
            return False
        return hasattr(self._app.view_functions[endpoint], "is_slow")

    @asynccontextmanager
    async def _counted(self, address: str) -> AsyncIterator[None]:
        if self._unfinished[address] >= MAX_UNFINISHED:
            raise RateLimitError(f"{MAX_UNFINISHED} of your requests are unfinished.", retry_after=UPLOAD_SECONDS)
        self._unfinished[address] += 1
        try:
            yield
        finally:
            self._unfinished[address] -= 1
            if not self._unfinished[address]:
                del self._unfinished[address]

    async def _wait_for_turn(self, address: str, held: AsyncExitStack) -> None:
        own = self._slots_by_address.setdefault(address, asyncio.Semaphore(SLOW_THREADS // 2))
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await held.enter_async_context(own)
                await held.enter_async_context(self._slow_slots)
        except TimeoutError:
            raise UnavailableError(
                f"This request waited {WAIT_SECONDS} s behind others. Send fewer at once, or try again.", code="busy"
            ) from None


async def _receive(upload: Any, declared_length: str | None, body: IO[bytes]) -> int:
    """Fills `body`, and returns its length."""
    if int(declared_length or 0) > MAX_REQUEST_BYTES:
        raise RequestEntityTooLarge
    length, is_whole = 0, False
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            while not is_whole:
                chunk, is_last = await upload.read()
                if (length := length + len(chunk)) > MAX_REQUEST_BYTES:
                    raise RequestEntityTooLarge
                body.write(chunk)
                is_whole = is_last or str(length) == declared_length
        body.seek(0)
    except TimeoutError:
        raise RequestTimeout(f"The request's body did not arrive within {UPLOAD_SECONDS} s. Send it again.") from None
    except OSError as error:
        raise UnavailableError(f"The server cannot hold this request: {error.strerror}. Try again later.") from error
    return length


def _environ(scope: Scope) -> WSGIEnvironment:
    host, _, port = scope.server.rpartition(":")
    environ: WSGIEnvironment = {
        "REQUEST_METHOD": scope.method,
        "SCRIPT_NAME": "",
        "PATH_INFO": scope.path.encode().decode("latin-1"),
        "QUERY_STRING": scope.query_string.encode().decode("latin-1"),
        "REMOTE_ADDR": scope.client.rpartition(":")[0].strip("[]"),
        "SERVER_NAME": host,
        "SERVER_PORT": port,
        "SERVER_PROTOCOL": f"HTTP/{scope.http_version}",
        "wsgi.url_scheme": scope.scheme,
        "wsgi.input": io.BytesIO(),
        "wsgi.errors": sys.stderr,
    }
    for name, value in scope.headers.items():
        # X_Forwarded_For would pass for the header that a proxy sets. A chunked body is passed on whole.
        if "_" not in name and name != "transfer-encoding":
            key = name.upper().replace("-", "_")
            key = key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"
            environ[key] = f"{environ[key]}{'; ' if name == 'cookie' else ','}{value}" if key in environ else value
    if scope.authority:  # HTTP/2 has this in place of a Host header
        environ["HTTP_HOST"] = scope.authority
    return environ
