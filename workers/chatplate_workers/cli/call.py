"""`chatplate call`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from chatplate.cli.output import json_option, printable
from chatplate.cli.requirements import require_worker_extra
from chatplate.errors import InvalidInputError
from chatplate_workers.cli import common

if TYPE_CHECKING:
    from chatplate.tools.calls import Completion
    from chatplate_workers.tooldec.caller import ToolCaller


@click.command()
@common.model_argument
@click.argument("question")
@click.option("--tools", type=click.Path(path_type=Path), metavar="FILE", required=True, help="Tool schemas, as JSON.")
@click.option("--tool-choice", metavar="auto|required|none|NAME", default="required", show_default=True)
@click.option("--unconstrained", is_flag=True, help="Decode without the grammar, to compare.")
@click.option("--template", help="A file, NAME[@VERSION] or a model. Default: the shipped one, else inferred.")
@common.revision_option
@click.option("--max-new-tokens", type=click.IntRange(1), default=256, show_default=True)
@json_option
def call(
    model: str,
    question: str,
    tools: Path,
    tool_choice: str,
    unconstrained: bool,
    template: str | None,
    revision: str | None,
    max_new_tokens: int,
    as_json: bool,
) -> None:
    """Have a model make a tool call that is valid by construction.

    MODEL is a Hub id or a folder. Example: chatplate call ./my-checkpoint --tools tools.json "Weather in Oslo?"
    """
    require_worker_extra()
    from chatplate.tools.schemas import choose_tools

    tool_list = common.read_tools(tools)
    choose_tools(tool_list, tool_choice)  # refuse a bad choice before the model is loaded
    with common.progress_bar() as progress:
        caller = _load(model, revision, template, progress)
        progress("Decoding", 0.9)
        [completion] = caller.ask(
            [question],
            tool_list,
            choice=tool_choice,
            constrained=not unconstrained,
            max_new_tokens=max_new_tokens,
        )
    click.echo(completion.model_dump_json(indent=2) if as_json else printable(_as_text(completion)))
    wanted_call = tool_choice not in ("auto", "none")
    if not completion.tool_calls and (wanted_call or completion.finish_reason != "stop"):
        cause = completion.error or {"length": "it ran out of tokens"}.get(completion.finish_reason, "it wrote text")
        click.echo(printable(f"No valid call ({completion.finish_reason}): {cause}."), err=True)
        raise click.exceptions.Exit(1)


def _load(
    name: str, revision: str | None, template: str | None, progress: Callable[[str, float], None]
) -> "ToolCaller":
    from chatplate.chat.shape import shape_of
    from chatplate.cli.references import resolve_template
    from chatplate.hub.checkpoint import open_checkpoint

    checkpoint = open_checkpoint(name, revision)
    checkpoint.require_config()
    source = resolve_template(template).source if template else checkpoint.shipped_template
    progress("Loading the model", 0.05)
    from chatplate_workers.runtime.loading import load_model
    from chatplate_workers.runtime.stops import find_stop
    from chatplate_workers.tooldec.caller import ToolCaller
    from chatplate_workers.verify import pipeline
    from chatplate_workers.verify.clues import Options

    model = load_model(checkpoint)
    if source is None:
        options = Options(published=common.published_templates(), tool_trial=False, progress=progress)
        report = pipeline.infer(checkpoint, options, model=model)
        if report.template is None:
            raise InvalidInputError(
                f"{name} ships no template, and none could be verified ({report.verdict}). Give one with --template."
            )
        source = report.template.source
    vocabulary = model.vocabulary
    return ToolCaller(model, source, find_stop(shape_of(source, vocabulary.special_tokens), vocabulary))


def _as_text(completion: "Completion") -> str:
    calls = [f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in completion.tool_calls]
    return "\n".join(filter(None, [completion.content, *calls]))
