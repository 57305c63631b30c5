"""`chatplate call`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from chatplate.cli.grammar import TOOLS_HELP, parallel_option, tool_choice_option
from chatplate.cli.output import json_option, printable
from chatplate.cli.requirements import require_worker_extra
from chatplate.errors import InvalidInputError
from chatplate_workers.cli import common

if TYPE_CHECKING:
    from chatplate_workers.tooldec.decoder import ToolDecoder

_FILE = click.Path(path_type=Path)


@click.command()
@common.model_argument
@click.argument("question", required=False)
@click.option("--tools", metavar="FILE", help=TOOLS_HELP)
@click.option("--chat", type=_FILE, metavar="CHAT.json", help="Several turns, with calls and their results.")
@click.option("--batch", type=_FILE, metavar="FILE.jsonl", help="Lines of {question or messages, tools?}.")
@tool_choice_option
@parallel_option
@click.option("--shortlist", type=click.IntRange(1), metavar="N", help="List the N best tools. Default: 5 of over 32.")
@click.option("--unconstrained", is_flag=True, help="Decode without the grammar, to compare.")
@click.option("--temperature", type=click.FloatRange(0, 10), default=0.0, help="Sample. Default: greedy.")
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, show_default=True)
@click.option("--explain/--no-explain", default=None, help="Show forced and overruled tokens. Default: not in a batch.")
@click.option("--template", help="A file, NAME[@VERSION] or a model. Default: the shipped one, else inferred.")
@common.revision_option
@click.option("--max-new-tokens", type=click.IntRange(1), default=256, show_default=True)
@json_option
def call(
    model: str,
    question: str | None,
    tools: str | None,
    chat: Path | None,
    batch: Path | None,
    tool_choice: str,
    parallel: bool | None,
    shortlist: int | None,
    unconstrained: bool,
    temperature: float,
    seed: int,
    explain: bool | None,
    template: str | None,
    revision: str | None,
    max_new_tokens: int,
    as_json: bool,
) -> None:
    """Have a model answer, in words or with tool calls that are valid by construction.

    MODEL is a Hub id or a folder. Example: chatplate call ./my-checkpoint --tools tools.json "Weather in Oslo?"
    """
    if [question, chat, batch].count(None) != 2:
        raise click.UsageError("Give one of QUESTION, --chat CHAT.json and --batch FILE.jsonl.")
    require_worker_extra()
    from chatplate.cli.references import resolve_tools
    from chatplate.tools.requests import ToolRequest
    from chatplate_workers.cli.call_questions import parse_row, read_batch, read_chat

    default = ToolRequest([], resolve_tools(tools) if tools else [], tool_choice, parallel, shortlist)
    if batch:
        requests = read_batch(batch, default)
    else:
        requests = [read_chat(chat, default) if chat else parse_row({"question": question}, default)]
    with common.progress_bar() as progress:
        decoder = _load(model, revision, template, progress)
        from chatplate_workers.tooldec.reply import Decoding

        decoding = Decoding(
            not unconstrained, max_new_tokens, temperature, seed, not batch if explain is None else explain
        )
        completions = decoder.complete(requests, decoding, lambda done: progress("Decoding", 0.1 + 0.9 * done))
    from chatplate_workers.cli import call_view

    if refusal := decoder.guide.prompts.refusal:
        click.echo(printable(f"{refusal} Plain JSON calls were asked for instead."), err=True)
    if as_json:
        printed = [one.model_dump() for one in completions]
        click.echo(json.dumps(printed if batch else printed[0], ensure_ascii=False, indent=2))
    wants_call = tool_choice not in ("auto", "none")
    is_good = [
        call_view.show(one, wants_call=wants_call, as_json=as_json, place=place if batch else None)
        for place, one in enumerate(completions, 1)
    ]
    if not all(is_good):
        raise click.exceptions.Exit(1)


def _load(
    name: str, revision: str | None, template: str | None, progress: Callable[[str, float], None]
) -> "ToolDecoder":
    from chatplate.cli.references import find_template_files
    from chatplate.hub.checkpoint import open_checkpoint
    from chatplate.hub.template_files import in_checkpoint

    checkpoint = open_checkpoint(name, revision)
    checkpoint.require_config()
    files = find_template_files(template) if template else in_checkpoint(checkpoint)
    source = files.for_tools.source if files.copies else None
    progress("Loading the model", 0.05)
    from chatplate_workers.runtime.loading import load_model
    from chatplate_workers.tooldec.decoder import ToolDecoder

    model = load_model(checkpoint)
    if source is None:
        from chatplate_workers.verify import pipeline
        from chatplate_workers.verify.metadata import Options

        options = common.with_registry(Options(progress=progress))
        report = pipeline.infer(checkpoint, options, model=model)
        if report.template is None:
            raise InvalidInputError(
                f"{name} ships no template, and none could be verified ({report.verdict}). Give one with --template."
            )
        source = report.template.source
    return ToolDecoder(model, source)
