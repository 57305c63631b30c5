"""`python -m benchmarks.scan`: the memory and the requests of `chatplate scan`, on stand-in Hubs of three sizes."""

import json
import os
import subprocess
import sys
import tempfile
import time

import click

from tests.support.hub import StandInHub

FILES = {"config.json": b"{}", "model.safetensors": b"", "tokenizer.json": b"{}", "tokenizer_config.json": b"{}"}
SHORTLISTED_ONE_IN = 200
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}" * 40
_RULED_OUT = [
    {"config": {"tokenizer_config": {"chat_template": _TEMPLATE}}},
    {"config": {"chat_template_jinja": _TEMPLATE}},
    {"gguf": {"chat_template": _TEMPLATE}},
    {"siblings": [{"rfilename": name} for name in (*FILES, "chat_template.jinja")]},
    {"siblings": [{"rfilename": "README.md"}]},
    {"pipeline_tag": "text-to-image"},
    {"config": {"architectures": ["BertForMaskedLM"]}},
    {"gated": "manual"},
]


class LargeHub(StandInHub):
    """Only the repositories that the listing cannot rule out have files."""

    def __init__(self, size, one_in=SHORTLISTED_ONE_IN):
        super().__init__()
        self.size = size
        self.real = {at: self.add(FILES, f"real/{at}", downloads=size - at) for at in range(0, size, one_in)}

    def entries(self, start):
        for at in range(start, self.size):
            plain = {"id": f"other/{at}", "sha": f"{at:040x}", "downloads": self.size - at}
            plain["siblings"] = [{"rfilename": name} for name in FILES]
            yield self.real[at].listed() if at in self.real else plain | _RULED_OUT[at % len(_RULED_OUT)]


def measure(hub, home):
    environment = os.environ | {"CHATPLATE_HOME": home, "HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_TELEMETRY": "1"}
    hub.requests.clear()
    started, command = time.monotonic(), [sys.executable, "-m", "chatplate", "scan", "--json"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as scan:
        result = json.load(scan.stdout)
        peak = os.wait4(scan.pid, 0)[2].ru_maxrss
    paths = [path for _, path in hub.requests]
    return {
        **{key: result[key] for key in ("listed", "queued", "unchanged")},
        "pages": paths.count("/api/models"),
        "requests for the shortlisted": sum("/real/" in path for path in paths),
        "requests for the ruled out": sum("/other/" in path for path in paths),
        "peak MB": round(peak / 1024),
        "seconds": round(time.monotonic() - started, 1),
    }


@click.command()
@click.argument("sizes", nargs=-1, type=int)
def main(sizes):
    for size in sizes or (1000, 10_000, 100_000):
        hub = LargeHub(size)
        with tempfile.TemporaryDirectory() as home:
            for run in ("first", "again"):
                click.echo(json.dumps({"run": run, **measure(hub, home)}))
        hub.close()


if __name__ == "__main__":
    main()
