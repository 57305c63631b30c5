"""Lookups under wrk on loopback, with 10,000 and with 1,000,000 checkpoints, beside two plain Flask routes.

python -m benchmarks.lookups [CHECKPOINTS...]     Set CHATPLATE_DATABASE_URL to an empty database for PostgreSQL.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import httpx2
import psutil
from flask import Flask
from sqlalchemy import func, insert, select

from chatplate.chat.catalogue import find_template
from chatplate.db.models import Job, Model, Revision, Verification, now
from chatplate.report import Report
from chatplate.services.publishing import publish_catalogue
from chatplate.services.registry import Registry
from chatplate.services.versions import TEMPLATES
from tests.support.servers import free_port, wait_for

SECONDS = 3
HOT_MODELS = 100


def model_id(number):
    return f"owner-{number * 7919 % 9973}/model-{number}"


# wrk's own spelling of the same ids. `cold` never asks for one twice within a run.
PATHS = {
    "hot": "'/api/v1/models/' .. id(math.random(1, HOT)) .. '/template'",
    "cold": "'/api/v1/models/' .. id(math.random(1, COUNT)) .. '/template?unique=' .. math.random(1, 1e9)",
    "list": "'/api/v1/models?page=' .. math.random(2, COUNT)",
    "page": "'/models?page=' .. math.random(2, COUNT)",
    "bare": "'/bare/' .. id(math.random(1, HOT))",
    "orm": "'/orm/' .. id(math.random(1, HOT))",
}


def fill(registry, count):
    """Each checkpoint has a job and a verdict. The evidence is cut to what a lookup serves, to spare the disk."""
    publish_catalogue(registry.store)
    template, commit, made = find_template("chatml"), "c" * 40, {"created_at": now()}
    evidence = Report(
        model="", verdict="verified", template=template, stop_tokens=["<|im_end|>"], reasons=[], verifier_version=2
    )
    verdict = {
        "subject": "inferred",
        "verdict": "verified",
        "verifier_version": 2,
        "evidence": evidence.model_dump_json(),
    }
    job = {"ignore_template": False, "restricted": False, "state": "done", "due_at": now()}
    with registry.store.write() as session:
        verdict["template_version_id"] = TEMPLATES.get(session, "chatml").id
        numbers = iter(range((session.scalar(select(func.max(Model.id))) or 0) + 1, count + 1))
        while batch := list(islice(numbers, 20_000)):
            for table, row in (
                (
                    Model,
                    lambda n: {"id": n, "key": model_id(n), "hub_id": model_id(n), "restricted": False, "head": commit},
                ),
                (Revision, lambda n: {"id": n, "checkpoint_id": n, "commit": commit}),
                (Job, lambda n: {"id": f"{n:032}", "model": model_id(n), **job}),
                (Verification, lambda n: {"id": n, "revision_id": n, "job_id": f"{n:032}", **verdict}),
            ):
                session.connection().execute(insert(table), [row(number) | made for number in batch])


def plain_app():
    app, store, body = Flask(__name__), Registry().store, b"x" * int(os.environ["BODY_BYTES"])

    @app.get("/bare/<owner>/<name>")
    def bare(owner, name):
        return body

    @app.get("/orm/<owner>/<name>")
    def orm(owner, name):
        with store.read() as session:
            return body if session.scalar(select(Model).filter_by(key=f"{owner}/{name}")) else b""

    return app


def serve(target, processes=1, **environment):
    """As `chatplate serve` starts it."""
    port = free_port()
    options = ["--interface=wsgi", "--factory", f"--port={port}", f"--workers={processes}", "--blocking-threads=4"]
    command = [sys.executable, "-m", "granian", *options, "--log-level=error", target]
    server = psutil.Popen(command, env=os.environ | environment)

    def answers():
        try:
            return httpx2.get(f"http://127.0.0.1:{port}/healthz")
        except httpx2.TransportError:
            return None

    wait_for(answers)
    return server, f"http://127.0.0.1:{port}"


def wrk(url, kind, count, folder, connections):
    script = folder / "paths.lua"
    script.write_text(
        f"COUNT, HOT = {count}, {HOT_MODELS}\n"
        "function id(n) return string.format('owner-%d/model-%d', n * 7919 % 9973, n) end\n"
        f"function request() return wrk.format('GET', {PATHS[kind]}) end\n"
    )
    command = ["wrk", "-t1", f"-c{connections}", f"-d{SECONDS}s", "--latency", "-s", script, url]
    output = subprocess.check_output(command, text=True)
    assert "Non-2xx" not in output, output
    rate, median = (re.search(f"{label} +(.+)", output)[1].strip() for label in ("Requests/sec:", "50%"))
    return f"{kind}: {float(rate):,.0f}/s, median {median}"


def time_to_show(registry):
    """From a yank to the last answer that a server of two processes gives as before."""
    server, url = serve("chatplate.web.app:create_app", processes=2)
    path = f"{url}/api/v1/models/{model_id(1)}/template"
    for _ in range(60):
        httpx2.get(path)
    with registry.store.write() as session:
        TEMPLATES.set_yanked(session, "chatml@1", "benchmark", yanked=True)
    started = stale = time.perf_counter()
    with httpx2.Client(headers={"Connection": "close"}) as client:
        while time.perf_counter() - started < 2:
            stale = time.perf_counter() if client.get(path).status_code == 200 else stale
    server.terminate()
    print(f"a yank showed in both processes within {stale - started:.2f} s")


def main(counts, folder):
    os.environ["CHATPLATE_HOME"] = str(folder)
    registry = Registry()
    for count in counts:
        fill(registry, count)
        server, url = serve("chatplate.web.app:create_app")
        size = len(httpx2.get(f"{url}/api/v1/models/{model_id(1)}/template").content)
        plain, plain_url = serve("benchmarks.lookups:plain_app", BODY_BYTES=str(size))
        print(f"{count:,} checkpoints on {registry.store.engine.name}; an answer has {size:,} bytes")
        for where, kind, connections in (
            *((plain_url, "bare", 16), (plain_url, "orm", 16), (url, "hot", 16)),
            *((url, "cold", 1), (url, "list", 1), (url, "page", 1)),
        ):
            print(f"  {wrk(where, kind, count, folder, connections)}", flush=True)
        started, many = time.perf_counter(), [model_id(number) for number in range(1, count, count // 1000)][:1000]
        httpx2.post(f"{url}/api/v1/lookup", json={"models": many}).raise_for_status()
        print(f"  1,000 in one request: {time.perf_counter() - started:.2f} s")
        print(f"  the web process: {max(child.memory_info().rss for child in server.children()) / 1e6:.0f} MB")
        server.terminate()
        plain.terminate()
    time_to_show(registry)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main([int(text) for text in sys.argv[1:]] or [10_000, 1_000_000], Path(temporary))
