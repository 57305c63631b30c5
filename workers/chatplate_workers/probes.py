"""/healthz and /metrics of a worker or the scheduler, for a supervisor and for Prometheus."""

import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.multiprocess import MultiProcessCollector

from chatplate.errors import InvalidInputError

if TYPE_CHECKING:
    from wsgiref.types import StartResponse, WSGIEnvironment

STALLED_AFTER_SECONDS = 300


class Liveness:
    """The time of a worker's last heartbeat."""

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self._last = time.monotonic()

    def serve(self, host: str, port: int) -> None:
        MultiProcessCollector(collected := CollectorRegistry())  # type: ignore[no-untyped-call]
        metrics = make_wsgi_app(collected)

        def answer(request: "WSGIEnvironment", start: "StartResponse") -> Iterable[bytes]:
            if request["PATH_INFO"] == "/metrics":
                return list(metrics(request, start))
            is_alive = time.monotonic() - self._last < STALLED_AFTER_SECONDS
            found = "200 OK" if is_alive else "503 Service Unavailable"
            start(status := found if request["PATH_INFO"] == "/healthz" else "404 Not Found", [])
            return [f"{status}\n".encode()]

        try:
            server = make_server(host, port, answer, ThreadingWSGIServer, _Quiet)
        except OSError as error:
            raise InvalidInputError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Change --probe-port."
            ) from error
        threading.Thread(target=server.serve_forever, daemon=True).start()


class _Quiet(WSGIRequestHandler):
    def log_message(self, *_: object, **__: object) -> None:
        pass
