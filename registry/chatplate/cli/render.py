"""`chatplate render`."""

import json
import re
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any

import click

from chatplate.cli.dataset_options import dataset_options, resolve_dataset
from chatplate.cli.output import json_option
from chatplate.errors import InvalidInputError
from chatplate.files import read_document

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
@click.argument("chat", metavar="CHAT.json")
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
@dataset_options
@json_option
def render(
    template: str,
    chat: str,
    tokenizer: str | None,
    tools: Path | None,
    documents: Path | None,
    add_generation_prompt: bool,
    continue_final_message: str | None,
    name: str | None,
    variables: dict[str, Any],
    date: datetime | None,
    tokens: bool,
    columns: tuple[str, ...],
    split: str | None,
    subset: str | None,
    as_json: bool,
) -> None:
    """Write a conversation as a prompt, exactly as transformers does.

    TEMPLATE is a file, NAME[@VERSION] or a model. CHAT.json may be YAML, or a training set, which gives a line of
    JSON for each chat: a JSON Lines, JSON, CSV or Parquet file, a folder, or a dataset on the Hub.
    Example: chatplate render ./my-checkpoint chat.json --add-generation-prompt
    """
    from chatplate.chat.datasets import render_chats
    from chatplate.chat.rendering import Chat, choose_template, render_chat
    from chatplate.chat.sandbox import check_compiles
    from chatplate.cli import render_view
    from chatplate.cli.references import find_template_files, resolve_tokenizer

    files = find_template_files(template)
    table = resolve_tokenizer(tokenizer) if tokenizer else files.load_tokenizer()
    if tokens and not (table and table.load_encoder):
        raise InvalidInputError("--tokens needs a tokenizer.json. Name a model that has one with --tokenizer.")
    variables = {**(table.special_tokens if table else {}), **variables}
    if table is None and (unset := set(re.findall(r"\b[be]os_token\b", files.copies[0].source)) - variables.keys()):
        click.echo(f"Note: {' and '.join(sorted(unset))} not set. Give --tokenizer, or --var.", err=True)
    lists = _read_list(tools, "tools"), _read_list(documents, "documents")
    given = Chat([], *lists, add_generation_prompt, continue_final_message or False, variables, date)
    chats = resolve_dataset(chat, columns, split, subset).chats(given)
    first = list(islice(chats.numbered, 2))
    if chats.unit != "file" or len(first) > 1:
        for source in files.templates.values():
            check_compiles(source)
        rows = render_chats(files.templates, name, chain(first, chats.numbered))
        render_view.stream(((number, output) for number, _, output in rows), table if tokens else None)
        return
    if not isinstance(parsed := first[0][1], Chat):
        raise parsed
    prompt = render_chat(choose_template(files.templates, name, has_tools=parsed.tools is not None), parsed)
    render_view.show(prompt, table if tokens else None, as_json=as_json)


def _read_list(path: Path | None, key: str) -> list[dict[str, Any]] | None:
    """Reads tools or documents with no normalizing, since any change would change the prompt."""
    if path is None:
        return None
    document = read_document(path)
    entries = document.get(key, [document]) if isinstance(document, dict) else document
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InvalidInputError(f"{path} must hold a list of {key}, each an object.")
    return entries
