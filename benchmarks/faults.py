"""`python -m benchmarks.faults`: a long fault run, which must lose no job and double no pull request."""

import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click

from chatplate.chat.catalogue import formats
from tests.support import servers, tiny
from tests.support.fault_run import FaultRun


@click.command()
@click.option("--jobs", "count", default=200, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option(
    "--set-up", type=click.Choice(["embedded", "postgresql"]), multiple=True, default=["embedded", "postgresql"]
)
@click.option("--keep", type=click.Path(path_type=Path), help="A new folder in which to leave the stores and logs.")
def main(count, seed, set_up, keep):
    """Exits with 1 if a job is lost, or a pull request is doubled, forbidden or missing."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, failed = keep or Path(scratch), False
        base = tiny.pretrain(folder / "base")
        models = base, tiny.tune(base, folder / "chat", formats()["chatml"])
        for name in set_up:
            with ExitStack() as stack:
                url = name == "postgresql" and f"{stack.enter_context(servers.postgres())}/postgres"
                (folder / name).mkdir()
                started = time.monotonic()
                faults, facts = FaultRun(folder / name, models, count, seed, url or None).run()
            click.echo(json.dumps({"set-up": name, **faults, **facts, "seconds": round(time.monotonic() - started)}))
            failed |= any(faults.values())
    sys.exit(failed)


if __name__ == "__main__":
    main()
