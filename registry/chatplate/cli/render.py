"""`chatplate render`."""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from chatplate.cli.output import echo_table, json_option, printable
from chatplate.errors import InvalidInputError, TemplateLimitError

if TYPE_CHECKING:
    from chatplate.chat.rendering import Chat
    from chatplate.chat.sandbox import Output
    from chatplate.chat.tokens import TokenTable

_FILE = click.Path(path_type=Path)


def _variables(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    variables = {}
    for name, equals, value in (pair.partition("=") for pair in pairs):
        if not equals or not name.isidentifier():
            raise click.BadParameter("write it as NAME=VALUE, such as enable_thinking=false")
        try:
            variables[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        except ValueError:
            variables[name] = value
    return variables


@click.command()
@click.argument("template")
@click.argument("chat", metavar="CHAT.json", type=_FILE)
@click.option("--tokenizer", metavar="MODEL", help="For special tokens and ids. Default: TEMPLATE's own.")
@click.option("--tools", type=_FILE, metavar="FILE", help="Tool schemas, as JSON or YAML.")
@click.option("--documents", type=_FILE, metavar="FILE", help="A list of documents, as JSON or YAML.")
@click.option("--add-generation-prompt", is_flag=True, help="End with the opening of a reply.")
@click.option(
    "--continue-final-message", is_flag=False, flag_value="content", metavar="[FIELD]", help="End inside this field."
)
@click.option("--name", help="One of several named templates. Default: tool_use with tools, else default.")
@click.option("--var", "variables", multiple=True, callback=_variables, metavar="NAME=VALUE", help="A variable.")
@click.option("--date", type=click.DateTime(), metavar="YYYY-MM-DD", help="Pin the date that the template sees.")
@click.option("--tokens", is_flag=True, help="Show the tokens, with control tokens and the loss mask marked.")
@json_option
def render(
    template: str,
    chat: Path,
    tokenizer: str | None,
    tools: Path | None,
    documents: Path | None,
    add_generation_prompt: bool,
    continue_final_message: str | None,
    name: str | None,
    variables: dict[str, Any],
    date: datetime | None,
    tokens: bool,
    as_json: bool,
) -> None:
    """Write a conversation as a prompt, exactly as transformers does.

    TEMPLATE is a file, NAME[@VERSION] or a model. A .jsonl file gives one line of JSON for each row.
    Example: chatplate render ./my-checkpoint chat.json --add-generation-prompt
    """
    from chatplate.chat.datasets import parse_chat, render_rows
    from chatplate.chat.rendering import Chat, choose_template, render_chat
    from chatplate.chat.sandbox import check_compiles
    from chatplate.cli.references import find_template_files, resolve_tokenizer
    from chatplate.files import read_json

    files = find_template_files(template)
    table = resolve_tokenizer(tokenizer) if tokenizer else files.load_tokenizer()
    if tokens and table is None:
        raise InvalidInputError("--tokens needs a tokenizer. Name a model with --tokenizer.")
    variables = {**(table.special_tokens if table else {}), **variables}
    if table is None and (unset := set(re.findall(r"\b[be]os_token\b", files.copies[0].source)) - variables.keys()):
        click.echo(f"Note: {' and '.join(sorted(unset))} not set. Give --tokenizer, or --var.", err=True)
    lists = _read_list(tools, "tools"), _read_list(documents, "documents")
    given = Chat([], *lists, add_generation_prompt, continue_final_message or False, variables, date)
    if chat.suffix.lower() in (".jsonl", ".ndjson"):
        for source in files.templates.values():
            check_compiles(source)
        _stream(render_rows(files.templates, name, chat, given), table if tokens else None)
        return
    parsed = parse_chat(read_json(chat), given)
    prompt = render_chat(choose_template(files.templates, name, has_tools=parsed.tools is not None), parsed)
    if as_json:
        shown = _row(prompt)
        if tokens and table:
            shown |= table.encode([prompt])[0] | {"tokens": list(map(asdict, table.tokens(prompt)))}
        click.echo(json.dumps(shown, ensure_ascii=False))
    elif tokens and table:
        _show_tokens(table, prompt)
    else:
        click.echo(printable(prompt.text) if sys.stdout.isatty() else prompt.text.encode(), nl=False)


def _read_list(path: Path | None, key: str) -> list[dict[str, Any]] | None:
    """As it is written: any change would change the prompt."""
    from chatplate.files import read_document

    if path is None:
        return None
    document = read_document(path)
    entries = document.get(key, [document]) if isinstance(document, dict) else document
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InvalidInputError(f"{path} must hold a list of {key}, each an object.")
    return entries


def _row(prompt: "Output") -> dict[str, Any]:
    return {"prompt": prompt.text, "generation_spans": prompt.spans}


def _stream(rows: Iterator[tuple[int, "Chat | None", "Output"]], table: "TokenTable | None") -> None:
    from pydantic_core import to_json

    failures = 0
    while batch := [(number, output) for number, _, output in islice(_until_runaway(rows), 256)]:
        encodings = table.encode([output for _, output in batch]) if table else [None] * len(batch)
        lines = []
        for (number, output), encoded in zip(batch, encodings, strict=True):
            row = {"error": str(output.error)} if output.error else _row(output) | (encoded or {})
            failures += bool(output.error)
            lines.append(to_json({"line": number, **row}) + b"\n")
        click.echo(b"".join(lines), nl=False)
    if failures:
        click.echo(f"Rows that failed: {failures:,}. Each has an `error` in place of a `prompt`.", err=True)
        raise click.exceptions.Exit(1)


def _until_runaway(rows: Iterator[tuple[int, Any, "Output"]]) -> Iterator[tuple[int, Any, "Output"]]:
    for row in rows:
        if isinstance(row[2].error, TemplateLimitError) and row[2].error.limit == "time":
            raise TemplateLimitError(f"At line {row[0]}: {row[2].error}")
        yield row


def _show_tokens(table: "TokenTable", prompt: "Output") -> None:
    rows = [
        (position, token.id, "control" * token.control, "loss" * token.in_loss, repr(token.text))
        for position, token in enumerate(table.tokens(prompt))
    ]
    echo_table(["AT", "ID", "KIND", "MASK", "TEXT"], rows)
