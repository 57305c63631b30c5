"""Writing to a terminal."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

import click

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else, to stdout.")


def printable(text: str) -> str:
    """Escapes control characters, so that untrusted text cannot send escape sequences to the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def echo_exactly(text: str) -> None:
    """Writes text byte for byte, with no newline added. On a terminal, control characters are escaped."""
    click.echo(printable(text) if sys.stdout.isatty() else text.encode(), nl=False)


def echo_table(headings: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    lines = [list(headings), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    heading, *body = (indent + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    click.echo("\n".join([click.style(heading, dim=True), *body]))


def echo_paragraph(text: str, bullet: str) -> None:
    width = max(min(shutil.get_terminal_size((110, 0)).columns, 110) - len(bullet), 20)
    lines = textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
    click.echo(bullet + f"\n{' ' * len(bullet)}".join(lines))


def echo_diff(diff: str, *, err: bool = False) -> None:
    for line in diff.split("\n"):
        click.secho(printable(line), fg={"+": "green", "-": "red"}.get(line[:1]), err=err)
