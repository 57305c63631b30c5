"""What the registry's commands share. They work on CHATPLATE_URL if it is set, and else on the local store."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import click

from chatplate.cli.output import echo_table

if TYPE_CHECKING:
    from pydantic import BaseModel

    from chatplate.client import Client


def connect() -> "Client":
    from chatplate.client import Client

    return click.get_current_context().with_resource(Client())


def echo_json(value: object) -> None:
    from pydantic_core import to_json

    click.echo(to_json(value, indent=2))


def echo_rows[RowT: "BaseModel"](
    rows: Iterable[RowT], headings: str, cells: Callable[[RowT], Sequence[object]], *, as_json: bool
) -> None:
    if as_json:
        echo_json(list(rows))
    else:
        echo_table(headings.split(), map(cells, rows))
