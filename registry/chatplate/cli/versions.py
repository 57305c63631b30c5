"""`chatplate templates` and `chatplate tools`, which differ only in what they store."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from chatplate.cli.output import echo_table, printable
from chatplate.files import read_json, read_text

if TYPE_CHECKING:
    from chatplate.db.store import Store
    from chatplate.services.versions import Shelf


def _open(kind: str) -> tuple["Store", "Shelf[Any]"]:
    from chatplate.services.registry import Registry
    from chatplate.services.versions import SHELVES, publish_catalogue

    store = Registry().store
    publish_catalogue(store)
    return store, SHELVES[kind]


def _commands(kind: str, summary: str) -> click.Group:
    group = click.Group(kind, help=summary)

    @group.command()
    @click.argument("name")
    @click.argument("file", type=click.Path(path_type=Path))
    def push(name: str, file: Path) -> None:
        """Publish FILE as the next version of NAME."""
        from chatplate.services.versions import publish_template, publish_tools

        store, _ = _open(kind)
        is_template = kind == "templates"
        row, is_new = (
            publish_template(store, name, read_text(file))
            if is_template
            else publish_tools(store, name, read_json(file))
        )
        click.echo(f"{row.name}@{row.version} {'published' if is_new else 'is there already'}")

    @group.command("list")
    def list_latest() -> None:
        """List the latest version under each name."""
        from chatplate.services.paging import every

        store, shelf = _open(kind)
        with store.read() as session:
            rows = every(lambda page: shelf.latest(session, page))
            cells = ((row.name, row.version, row.origin, row.sha256[:12]) for row in rows)
            echo_table(["NAME", "VERSION", "ORIGIN", "SHA256"], cells)

    @group.command()
    @click.argument("reference", metavar="NAME[@VERSION]")
    def show(reference: str) -> None:
        """Print a version. Redirected to a file, these are its exact bytes."""
        store, shelf = _open(kind)
        with store.read() as session:
            source = shelf.get(session, reference).source
        on_terminal = sys.stdout.isatty()
        click.echo(printable(source) if on_terminal else source.encode(), nl=False)

    return group


templates = _commands("templates", "Publish and read chat templates.")
tools = _commands("tools", "Publish and read tool sets.")
