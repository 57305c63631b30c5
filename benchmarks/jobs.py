"""The rows for finding checkpoints on the Hub, and for the queue of jobs."""

import json
import time
from functools import partial
from uuid import uuid4

from benchmarks import peers
from benchmarks.lookups import STORES, first_page
from benchmarks.timing import Row
from chatplate.chat.catalogue import find_template

LATENCY_SECONDS = 0.05  # assumed of a Hub across a network; the stand-in itself has none
ONE_LACKING_IN = 10  # of the listed checkpoints; the others have a template


def owner_of(bench, count):
    owner, chooser, template = f"owner-of-{count}", bench.inputs.chooser("listing"), find_template("chatml").source
    for number in range(count):
        config = {"chat_template": template} if number % ONE_LACKING_IN else {}
        files = {"config.json": b"{}", "model.safetensors": b"", "tokenizer_config.json": json.dumps(config).encode()}
        bench.hub.add(files, f"{owner}/model-{number}", downloads=chooser.randrange(10**6))
    return owner


def scan(bench, count):
    home = bench.home(0, uuid4().hex)  # one that has scanned before would read no files
    return bench.chatplate("scan", "--author", owner_of(bench, count), home=home)


def scan_by_script(bench, count):
    return bench.script(peers.find_lacking, owner_of(bench, count), count, bench.new_path())


def with_latency(side, bench, count):
    bench.hub.chaos = lambda _route: time.sleep(LATENCY_SECONDS)
    try:
        return side(bench, count)
    finally:
        bench.hub.chaos = lambda _route: None


def submit_by_command(bench, checkpoints):
    return bench.chatplate("jobs", "submit", f"owner/{uuid4().hex}", home=bench.home(checkpoints))


def submit_by_rest(bench, checkpoints):
    server = bench.service(checkpoints)
    return server.time(lambda: server.post("/api/v1/verifications", model=f"owner/{uuid4().hex}"))


def submit_by_client(bench, checkpoints):
    server = bench.service(checkpoints)
    return server.time(lambda: server.client.verify(f"owner/{uuid4().hex}"))


def list_by_command(bench, checkpoints):
    return bench.chatplate("jobs", "list", home=bench.home(checkpoints))


def rows():
    yield Row("scan", "command", "listed", (10, 100, 1000), scan, "a huggingface_hub script", scan_by_script)
    ours, script = partial(with_latency, scan), partial(with_latency, scan_by_script)
    yield Row("scan at 50 ms a request", "command", "listed", (10, 100, 1000), ours, "a huggingface_hub script", script)
    for action, interface, ours in (
        ("list", "command", list_by_command),
        ("list", "REST", partial(first_page, "/api/v1/verifications")),
        ("list", "page", partial(first_page, "/verifications")),
        ("submit", "command", submit_by_command),
        ("submit", "REST", submit_by_rest),
        ("submit", "client", submit_by_client),
    ):
        yield Row(f"jobs {action}", interface, "done", STORES, ours)
