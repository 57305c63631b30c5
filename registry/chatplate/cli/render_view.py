"""Prompts on standard output: as they are, as JSON, or token by token."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

import click
from pydantic_core import to_json

from chatplate.chat.cached_encoder import CachedEncoder, Encoded
from chatplate.chat.sandbox import Output
from chatplate.chat.tokens import TokenTable
from chatplate.cli.output import echo_exactly, echo_table
from chatplate.errors import TemplateLimitError

WRITTEN_ROWS = 256  # at a time


def show(prompt: Output, table: TokenTable | None, *, as_json: bool) -> None:
    """Prints one prompt, or its tokens if a table is given."""
    if as_json:
        shown = _row(prompt)
        if table:
            shown |= table.encode([prompt])[0] | {"tokens": list(map(asdict, table.tokens(prompt)))}
        click.echo(json.dumps(shown, ensure_ascii=False))
    elif table:
        rows = [
            (position, token.id, "control" * token.control, "loss" * token.in_loss, repr(token.text))
            for position, token in enumerate(table.tokens(prompt))
        ]
        echo_table(["AT", "ID", "KIND", "MASK", "TEXT"], rows)
    else:
        echo_exactly(prompt.text)


def stream(prompts: Iterator[tuple[int, Output]], table: TokenTable | None) -> None:
    """Prints a line of JSON for each prompt. Exits with 1 if any has failed."""
    failures, encoder = 0, CachedEncoder(table.load_encoder()) if table and table.load_encoder else None
    while batch := list(islice(_until_timeout(prompts), WRITTEN_ROWS)):
        encodings = encoder.encode([output.text for _, output in batch]) if encoder else [None] * len(batch)
        lines = []
        for (number, output), encoded in zip(batch, encodings, strict=True):
            row = {"error": str(output.error)} if output.error else _row(output) | _tokens(output, encoded)
            failures += bool(output.error)
            lines.append(to_json({"line": number, **row}) + b"\n")
        click.echo(b"".join(lines), nl=False)
    if failures:
        click.echo(f"Rows that failed: {failures:,}. Each has an `error` in place of a `prompt`.", err=True)
        raise click.exceptions.Exit(1)


def _row(prompt: Output) -> dict[str, Any]:
    return {"prompt": prompt.text, "generation_spans": prompt.spans}


def _tokens(prompt: Output, encoded: Encoded | None) -> dict[str, list[int]]:
    """Returns `input_ids` and `assistant_masks`, as transformers does."""
    if encoded is None:
        return {}
    mask = [0] * len(encoded)
    for tokens in encoded.token_ranges(prompt.spans):
        mask[tokens.start : tokens.stop] = [1] * len(tokens)
    return {"input_ids": encoded.ids, "assistant_masks": mask}


def _until_timeout(prompts: Iterator[tuple[int, Output]]) -> Iterator[tuple[int, Output]]:
    for number, output in prompts:
        if isinstance(output.error, TemplateLimitError) and output.error.limit == "time":
            raise TemplateLimitError(f"At line {number}: {output.error}")
        yield number, output
