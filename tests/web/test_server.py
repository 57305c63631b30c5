"""`chatplate serve` on a real port, under clients that stall, flood or send too much."""

import asyncio
import json
import os
import pty
import re
import select
import socket
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import httpx2
import psutil
import pytest

from chatplate.services.registry import Registry
from chatplate.web import server
from chatplate.web.api.app import MAX_REQUEST_BYTES
from chatplate.web.app import create_app
from tests.support.records import record
from tests.support.servers import Service, free_port, is_free, wait_for

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("server"), "--no-workers") as service:
        record(service.registry)
        yield service


def start_render(service, body, length, address):
    connection = socket.create_connection(("127.0.0.1", httpx2.URL(service.url).port))
    head = f"POST /api/v1/render HTTP/1.1\r\nHost: here\r\nX-Forwarded-For: {address}\r\n"
    connection.sendall(f"{head}Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n{body}".encode())
    return connection


def test_the_first_admin_token_is_shown_only_on_a_terminal(service, tmp_path):
    assert "chatplate_" not in service.log()
    assert "chatplate tokens create" in service.log()

    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "chatplate", "serve", "--no-workers", f"--port={free_port()}"]
    with subprocess.Popen(command, stdout=terminal) as process, os.fdopen(screen) as shown:
        os.close(terminal)
        try:
            line = next(line for line in shown if "token" in line)
        finally:
            process.terminate()
    assert re.search(r"Admin token.*chatplate_\S{43}", line)


@pytest.mark.parametrize(("extra", "status"), [(0, 200), (1, 413), (MAX_REQUEST_BYTES, 413)])
def test_a_chunked_body_has_the_same_limit(service, extra, status):
    body = json.dumps({"template": "chatml", "messages": HELLO}).encode().ljust(MAX_REQUEST_BYTES + extra)
    response = service.api.post("/render", content=iter([body]), headers={"Content-Type": "application/json"})
    assert (response.status_code, response.json().get("code", "too_large")) == (status, "too_large")
    assert service.api.get("/templates").status_code == 200  # the connection is not left half read


def test_a_refused_upload_that_stalls_is_hung_up_on(service):
    with start_render(service, "{", MAX_REQUEST_BYTES + 1, "10.0.0.1") as connection, connection.makefile() as answer:
        connection.settimeout(60)
        assert answer.read().startswith("HTTP/1.1 413")


def test_odd_paths_and_headers_reach_the_app_as_they_were_sent(service):
    assert "é" in service.api.get("/templates/%C3%A9/versions").json()["detail"]
    assert service.api.get("/templates/%FF%00/versions").status_code == 404
    assert service.api.get("/templates", headers={"User-Agent": b"caf\xe9"}).status_code == 200
    with socket.create_connection(("127.0.0.1", httpx2.URL(service.url).port)) as connection:
        connection.sendall("GET /api/v1/templates?q=语 HTTP/1.1\r\nHost: here\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 400"
    head = service.api.head("/templates/chatml/versions/1/raw")
    assert (head.content, int(head.headers["Content-Length"]) > 0) == (b"", True)
    etag = service.api.get("/models/owner/model/template").headers["ETag"]
    assert service.api.get("/models/owner/model/template", headers={"If-None-Match": etag}).status_code == 304


def test_a_flood_holds_up_no_one_else_and_nothing_outlives_a_killed_server(tmp_path):
    endless = json.dumps({"source": ENDLESS, "messages": HELLO})
    with Service(tmp_path, "--no-workers", CHATPLATE_PROXIES="1") as service, ExitStack() as stack:
        record(service.registry)
        stalled = [stack.enter_context(start_render(service, "{", 100, "10.0.0.1")) for _ in range(100)]
        running = [stack.enter_context(start_render(service, endless, len(endless), "10.0.0.1")) for _ in range(100)]
        flooder = {"X-Forwarded-For": "10.0.0.1"}
        for path in ("/healthz", "/readyz", "/api/v1/models/owner/model/template?first", "/templates/chatml"):
            assert service.api.get(service.url + path, headers=flooder).status_code == 200
        assert service.api.post("/lookup", json={"models": ["owner/model"]}, headers=flooder).status_code == 200
        assert "Hello" in service.api.post("/render", json={"template": "chatml", "messages": HELLO}).json()["prompt"]
        # Those were answered ahead of the flood, not after it.
        assert len(select.select(stalled + running, [], [], 0)[0]) < 50

        processes = service.processes()
        service.process.kill()
        wait_for(lambda: not [one for one in processes if one.is_running() and not is_zombie(one)], 60)
    # A process is a zombie once its main thread has ended, and its other threads may hold the port a moment longer.
    wait_for(lambda: is_free(httpx2.URL(service.url).port), 60)


@pytest.mark.parametrize(
    ("limit", "stalls", "expected"),
    [
        ("UPLOAD_SECONDS", True, (408, "request_timeout")),
        ("MAX_UNFINISHED", True, (429, "rate_limited")),
        ("WAIT_SECONDS", False, (503, "busy")),
    ],
)
def test_a_request_past_a_limit_is_told_which(limit, stalls, expected, monkeypatch):
    monkeypatch.setattr(server, limit, 0)
    monkeypatch.setattr(server, "LINGER_SECONDS", 0)
    application, replies = server.Server(create_app(Registry())), []
    application._slow_slots = asyncio.Semaphore(0)  # all are taken

    async def read():
        return await asyncio.Event().wait() if stalls else (b"{}", True)

    scope = SimpleNamespace(method="POST", path="/api/v1/render", query_string="", headers={}, scheme="http")
    vars(scope).update(client="[::1]:1", server="[::1]:2", http_version="1.1", authority=None)
    protocol = SimpleNamespace(reader=lambda: SimpleNamespace(read=read), write_bytes=lambda *one: replies.append(one))
    asyncio.run(application.__rsgi__(scope, protocol))
    assert [(status, json.loads(body)["code"]) for status, _, body in replies] == [expected]
    assert not application._unfinished


def is_zombie(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
