"""Arguments, progress and template lookup that the model commands share."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import click

from chatplate.cli.output import printable

if TYPE_CHECKING:
    from chatplate_workers.verify.metadata import Options

model_argument = click.argument("model")
revision_option = click.option("--revision", metavar="R", help="A branch, tag or commit on the Hub.")
base_option = click.option(
    "--base",
    metavar="MODEL",
    help="The model that it was tuned from. Default: as its card says.",
    callback=lambda _context, _option, name: str(Path(name).absolute()) if name and os.path.isdir(name) else name,
)
weights_only_option = click.option("--weights-only", is_flag=True, help="Hide the card, the lineage and the name.")


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Shows progress on standard error: a bar on a terminal, and a line for each step elsewhere."""
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        Progress,
        SpinnerColumn,
        TaskProgressColumn,
        TextColumn,
        TimeElapsedColumn,
    )

    from chatplate.hub.client import be_quiet

    be_quiet()
    console = Console(stderr=True)
    if not console.is_terminal:
        # Each step, and each tenth of a long one, gets one line.
        line = cache(lambda step, tenths: click.echo(f"[{tenths / 10:4.0%}] {printable(step)}", err=True))
        yield lambda step, fraction: line(step, int(fraction * 10))
        return
    columns = SpinnerColumn(), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, TextColumn("{task.description}", markup=False), console=console, transient=True) as bar:
        task = bar.add_task("Inspecting the checkpoint", total=1)
        yield lambda step, fraction: bar.update(task, description=printable(step), completed=fraction)


def with_registry(options: "Options") -> "Options":
    """Adds the published and the yanked templates of this machine's store, if there is one."""
    from chatplate.settings import load_settings

    if not load_settings().has_store():
        return options
    from chatplate.services.publishing import published_candidates, yanked_templates
    from chatplate.services.registry import Registry

    with Registry().store.read() as session:
        return replace(options, published=published_candidates(session), yanked=yanked_templates(session))
