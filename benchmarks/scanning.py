"""The row for finding checkpoints with no template on the Hub."""

import json
import time
from unittest.mock import patch
from uuid import uuid4

from benchmarks import peers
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


def with_latency(hub):
    return patch.object(hub, "chaos", lambda _route: time.sleep(LATENCY_SECONDS))


def scan(bench, count):
    home = bench.home(0, uuid4().hex)  # one that has scanned before would read no files
    arguments = ("scan", "--json", "--author", owner_of(bench, count))
    with with_latency(bench.hub):
        return bench.chatplate(*arguments, home=home, read=lambda output: json.loads(output)["models"])


def scan_by_script(bench, count):
    with with_latency(bench.hub):
        return bench.script(peers.find_without_template, owner_of(bench, count), bench.new_path(), read=str.split)


ROWS = [Row("`scan`", "listed", (100, 3000), scan, "a huggingface_hub script", scan_by_script)]
