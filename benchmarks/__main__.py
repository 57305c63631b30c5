"""`python -m benchmarks`."""

import compileall
import gc
import os
import platform
import random
import re
import tempfile
import time
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path

import click

from benchmarks import DATA, applying, jobs, lookups, models, publishing, table, templates
from benchmarks.bench import Bench
from benchmarks.timing import NotInstalledError, median_of

ROWS = [row for module in (templates, applying, publishing, lookups, jobs, models) for row in module.rows()]


@cache  # rows that share a peer share its times
def run_at(bench, side, size):
    return median_of(lambda: side(bench, size))


def run_side(bench, row, side, run=run_at):
    try:
        return [run(bench, side, size) for size in row.sizes]
    except NotInstalledError as error:
        click.echo(f"{row.name}: {error} is not installed.", err=True)
        return None
    finally:
        bench.end_side()


def measure(bench, row):
    gc.freeze()  # or a search of this process's own objects would land in a caller's time
    result = table.Result(row, run_side(bench, row, row.ours), row.peer and run_side(bench, row, row.peer))
    if result.is_steep:  # one stall can look like that, so it must show twice
        result = replace(result, ours=run_side(bench, row, row.ours, run_at.__wrapped__))
    for ours, theirs in zip(result.ours or [], result.theirs or [], strict=False):
        if ours.digest and theirs.digest and ours.digest != theirs.digest:
            raise click.ClickException(f"{row.name}: the two sides gave different output, so their times mean nothing.")
    return result


def describe_run(seed, seconds):
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return (
        f"Chatplate {version('chatplate')} on {datetime.now(UTC):%Y-%m-%d}, with Python {platform.python_version()} "
        f"and transformers {version('transformers')}, on {len(os.sched_getaffinity(0))} cores of an "
        f"{named[1] if named else platform.machine()} processor. Seed {seed}; the run took {seconds:.0f} s."
    )


@click.command()
@click.option("--only", metavar="PATTERN", multiple=True, help="Rows whose name matches, such as 'render.*REST'.")
@click.option("--largest", type=click.IntRange(1), help="Another size for the largest input of the chosen rows.")
@click.option("--seed", type=int, default=lambda: random.randrange(10**6), help="Of the inputs. Default: a new one.")
@click.option("--write", is_flag=True, help="Put the table in docs/performance.md.")
def main(only, largest, seed, write):
    """Time each feature through each interface, beside its peer. Exits with 1 if one grows faster than its input."""
    if write and (only or largest):
        raise click.UsageError("--write takes a whole run, so that all of the table's figures come from one.")
    if not (rows := [row for row in ROWS if not only or any(re.search(pattern, row.name) for pattern in only)]):
        raise click.UsageError("No row matches. They are: " + "; ".join(row.name for row in ROWS))
    if not DATA.is_dir():
        raise click.UsageError("Set CHATPLATE_TEST_DATA to the folder of test data.")
    for folder in ("registry", "workers", "migrations"):  # as installing does, and as pip did for the peers
        compileall.compile_dir(Path(__file__).parents[1] / folder, quiet=1)
    started, results = time.perf_counter(), []
    with tempfile.TemporaryDirectory() as folder, Bench(Path(folder), seed) as bench:
        click.echo(table.heading())
        for row in rows:
            results.append(measure(bench, replace(row, sizes=(*row.sizes[:-1], largest or row.sizes[-1]))))
            click.echo(results[-1].line())
    summary = f"{table.growth(results)}\n\n{describe_run(seed, time.perf_counter() - started)}"
    click.echo(f"\n{summary}")
    if write:
        table.write("\n".join([table.heading(), *(one.line() for one in results), "", summary]))
    raise SystemExit(any(one.is_steep for one in results))


if __name__ == "__main__":
    main()
