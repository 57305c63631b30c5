"""`chatplate tokens`."""

from typing import Literal

import click


@click.group()
def tokens() -> None:
    """Make API tokens."""


@tokens.command()
@click.argument("name")
@click.option("--scope", type=click.Choice(["write", "admin"]), default="write", show_default=True)
def create(name: str, scope: Literal["write", "admin"]) -> None:
    """Print a new token. Only its hash is stored, so it cannot be shown again."""
    from chatplate.services import tokens as service
    from chatplate.services.registry import Registry

    with Registry().store.write() as session:
        token = service.create(session, name, scope)
    click.echo(token)
