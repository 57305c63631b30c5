"""`chatplate tokens`, `audit`, `migrate`, `export` and `import`."""

from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from chatplate.cli.output import json_option, printable
from chatplate.cli.registry import connect, echo_rows
from chatplate.errors import InvalidInputError

if TYPE_CHECKING:
    from chatplate.services.registry import Registry

_TIME = "%Y-%m-%d %H:%M:%S"
file_argument = click.argument("file", type=click.Path(path_type=Path, dir_okay=False))


@click.group()
def tokens() -> None:
    """Make, list and revoke API tokens."""


@tokens.command()
@click.argument("name")
@click.option("--scope", type=click.Choice(["read", "write", "admin"]), default="write", show_default=True)
def create(name: str, scope: str) -> None:
    """Print a new token. Only its hash is stored, so it cannot be shown again."""
    from chatplate.schemas import CreatedToken

    click.echo(connect().ask(CreatedToken, "POST", ["tokens"], {"name": name, "scope": scope}).token)


@tokens.command("list")
@json_option
def list_tokens(as_json: bool) -> None:
    """List the tokens, without their secrets."""
    from chatplate.schemas import Token

    def cells(row: Token) -> list[object]:
        return [row.id, row.name, row.scope, f"{row.created_at:{_TIME}}", "revoked" if row.revoked_at else "valid"]

    echo_rows(connect().every(Token, ["tokens"]), "ID NAME SCOPE MADE STATE", cells, as_json=as_json)


@tokens.command()
@click.argument("token_id", metavar="ID", type=click.IntRange(1))
def revoke(token_id: int) -> None:
    """Revoke a token, at once and for good."""
    from chatplate.schemas import Token

    click.echo(printable(f"Revoked: {connect().ask(Token, 'DELETE', ['tokens', token_id]).name}"))


@click.command()
@click.option("--limit", type=click.IntRange(1), default=100, show_default=True)
@json_option
def audit(limit: int, as_json: bool) -> None:
    """List who wrote what, newest first."""
    from chatplate.schemas import Event

    def cells(row: Event) -> list[object]:
        return [f"{row.created_at:{_TIME}}", row.actor, row.action, row.subject, " ".join(row.detail.split())[:64]]

    echo_rows(
        islice(connect().every(Event, ["events"]), limit), "UTC WHO ACTION SUBJECT DETAIL", cells, as_json=as_json
    )


def own_registry(*, must_exist: bool = False) -> "Registry":
    from chatplate.services.registry import Registry
    from chatplate.settings import load_settings

    settings = load_settings()
    if settings.url:
        raise InvalidInputError("This works on the store itself. Unset CHATPLATE_URL, and run it where the store is.")
    if must_exist and not settings.has_store():
        raise InvalidInputError("There is no store here. Set CHATPLATE_HOME or CHATPLATE_DATABASE_URL.")
    return Registry(settings)


@click.command()
def migrate() -> None:
    """Create the store, or bring it up to date. Any other command would too."""
    from chatplate.db.plain import SCHEMA
    from chatplate.services.version_reads import publish_catalogue

    publish_catalogue(own_registry().store)
    click.echo(f"The store is at schema {SCHEMA}.")


@click.command()
@file_argument
def export(file: Path) -> None:
    """Write the whole registry to FILE, as gzipped JSON Lines."""
    from chatplate.services.transfer import export_registry

    click.echo(f"Wrote {export_registry(own_registry(must_exist=True), file).total():,} rows to {file}")


@click.command("import")
@file_argument
def import_(file: Path) -> None:
    """Load an export into a new store, SQLite or PostgreSQL."""
    from chatplate.services.transfer import import_registry

    click.echo(f"Imported {import_registry(own_registry().store, file, 'import (local)').total():,} rows")
