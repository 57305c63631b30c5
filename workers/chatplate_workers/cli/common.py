"""Arguments, progress and template lookup that the model commands share."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from chatplate.cli.output import printable
from chatplate.files import read_document

if TYPE_CHECKING:
    from chatplate.chat.template import Template
    from chatplate.tools.schemas import Tool

model_argument = click.argument("model")
revision_option = click.option("--revision", metavar="R", help="A branch, tag or commit on the Hub.")
base_option = click.option(
    "--base", metavar="MODEL", help="The model that it was tuned from. Default: as its card says."
)
weights_only_option = click.option("--weights-only", is_flag=True, help="Hide the card, the lineage and the name.")


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """On standard error: a bar on a terminal, and a line for each step elsewhere."""
    from huggingface_hub.utils.tqdm import disable_progress_bars
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        Progress,
        SpinnerColumn,
        TaskProgressColumn,
        TextColumn,
        TimeElapsedColumn,
    )

    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda step, fraction: click.echo(f"[{fraction:4.0%}] {printable(step)}", err=True)
        return
    columns = SpinnerColumn(), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, TextColumn("{task.description}", markup=False), console=console, transient=True) as bar:
        task = bar.add_task("Inspecting the checkpoint", total=1)
        yield lambda step, fraction: bar.update(task, description=printable(step), completed=fraction)


def read_tools(path: Path) -> "list[Tool]":
    from chatplate.tools.schemas import parse_tools

    return parse_tools(read_document(path))


def published_templates() -> "list[Template]":
    """From this machine's store, if it has one. These commands never create it."""
    from chatplate.settings import load_settings

    if not load_settings().has_store():
        return []
    from chatplate.services.registry import Registry
    from chatplate.services.versions import published_candidates

    with Registry().store.read() as session:
        return published_candidates(session)
