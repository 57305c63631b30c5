"""`python -m benchmarks`."""

import compileall
import os
import platform
import random
import re
import shutil
import tempfile
import time
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path

import click

from benchmarks import DATA, applying, lookups, scanning, table, templates
from benchmarks.bench import Bench
from benchmarks.timing import in_turns

ROWS = [*templates.ROWS, *applying.ROWS, *lookups.ROWS, *scanning.ROWS]
PROGRAMS = ("time", "wrk", "chatlint")


def measure(bench, row):
    pairs = [in_turns(partial(row.ours, bench, size), partial(row.peer, bench, size)) for size in row.sizes]
    if any(ours.digest != theirs.digest for ours, theirs in pairs):
        raise click.ClickException(f"{row.name}: the two sides gave different output, so their times mean nothing.")
    return table.line(row, *zip(*pairs, strict=True))


def describe_run(seed, seconds):
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return (
        f"Chatplate {version('chatplate')} on {datetime.now(UTC):%Y-%m-%d}, with Python {platform.python_version()} "
        f"and transformers {version('transformers')}, on {len(os.sched_getaffinity(0))} cores of an "
        f"{named[1] if named else platform.machine()} processor. Seed {seed}; the run took {seconds:.0f} s."
    )


@click.command()
@click.option("--only", metavar="PATTERN", multiple=True, help="Rows whose name matches, such as 'lookup.*REST'.")
@click.option("--largest", type=click.IntRange(1), help="Another size for the largest input of the chosen rows.")
@click.option("--seed", type=int, default=lambda: random.randrange(10**6), help="Of the inputs. Default: a new one.")
@click.option("--write", is_flag=True, help="Put the table in docs/performance.md.")
def main(only, largest, seed, write):
    """Time Chatplate's main tasks, each beside what a user would pick instead."""
    if write and (only or largest):
        raise click.UsageError("--write takes a whole run, so that all of the table's figures come from one.")
    if not (rows := [row for row in ROWS if not only or any(re.search(pattern, row.name) for pattern in only)]):
        raise click.UsageError("No row matches. They are: " + "; ".join(row.name for row in ROWS))
    if not DATA.is_dir():
        raise click.UsageError("Set CHATPLATE_TEST_DATA to the folder of test data.")
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        raise click.UsageError(f"Put {' and '.join(missing)} on the PATH. See docs/performance.md.")
    for folder in ("registry", "workers", "migrations"):  # as installing does, and as pip did for the peers
        compileall.compile_dir(Path(__file__).parents[1] / folder, quiet=1)
    started, lines = time.perf_counter(), [table.HEADING]
    with tempfile.TemporaryDirectory() as folder, Bench(Path(folder), seed) as bench:
        click.echo(table.HEADING)
        for row in rows:
            lines.append(measure(bench, replace(row, sizes=(*row.sizes[:-1], largest or row.sizes[-1]))))
            click.echo(lines[-1])
    summary = describe_run(seed, time.perf_counter() - started)
    click.echo(f"\n{summary}")
    if write:
        table.write("\n".join([*lines, "", summary]))


if __name__ == "__main__":
    main()
