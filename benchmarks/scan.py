"""`python -m benchmarks.scan`: the memory and the requests of `chatplate scan`, on stand-in Hubs of three sizes."""

import json
import os
import subprocess
import sys
import tempfile
import time

import click

from tests.support.large_hub import LargeHub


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
