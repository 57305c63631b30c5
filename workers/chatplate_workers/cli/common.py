"""Arguments, progress and template lookup that the model commands share."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from chatplate.cli.output import printable
from chatplate.errors import NotFoundError
from chatplate.files import read_json, read_text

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

    return parse_tools(read_json(path))


def published_templates() -> "list[Template]":
    """From this machine's store, if it has one. These commands never create it."""
    from chatplate.settings import load_settings

    if not load_settings().has_store():
        return []
    from chatplate.services.registry import Registry
    from chatplate.services.versions import published_candidates

    with Registry().store.read() as session:
        return published_candidates(session)


def resolve_template(reference: str) -> "Template":
    """A file, NAME[@VERSION] in the store or the catalogue, or a model that ships one."""
    from chatplate.chat.template import Template
    from chatplate.hub.checkpoint import open_checkpoint

    path = Path(os.path.expanduser(reference))
    if os.path.exists(path) and not os.path.isdir(path):
        return Template(name=path.stem, source=read_text(path))
    if "/" not in reference and (named := _named_template(reference)):
        return named
    if (os.path.isdir(path) or "/" in reference) and path.suffix not in (".jinja", ".j2"):
        if source := open_checkpoint(reference).shipped_template:
            return Template(name=path.resolve().name, source=source)
        raise NotFoundError(f"{reference} ships no template. Give a file or a template's name.")
    raise NotFoundError(
        f"{reference!r} is neither a file nor a template's name. `chatplate templates list` has the names."
    )


def _named_template(reference: str) -> "Template | None":
    from chatplate.chat.catalogue import find_template
    from chatplate.settings import load_settings

    if load_settings().has_store():
        from chatplate.services.registry import Registry
        from chatplate.services.versions import TEMPLATES

        with Registry().store.read() as session, suppress(NotFoundError):
            return TEMPLATES.get(session, reference).template()
    name, _, version = reference.lower().partition("@")
    template = find_template(name)
    return template if template and version in ("", str(template.version)) else None
