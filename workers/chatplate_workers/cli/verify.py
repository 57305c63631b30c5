"""`chatplate verify`."""

import click

from chatplate.cli.output import json_option
from chatplate.cli.requirements import require_worker_extra
from chatplate_workers.cli import common


@click.command()
@common.model_argument
@common.revision_option
@click.option("--template", help="A file, NAME[@VERSION] or a model. Default: the one that MODEL ships.")
@click.option("--tools", metavar="FILE", help="To test tool use with: JSON, YAML, or NAME[@VERSION] in the registry.")
@common.weights_only_option
@common.base_option
@click.option(
    "--write", is_flag=True, help="Write the verified template into a local folder, in place of a mismatched one."
)
@json_option
def verify(
    model: str,
    revision: str | None,
    template: str | None,
    tools: str | None,
    weights_only: bool,
    base: str | None,
    write: bool,
    as_json: bool,
) -> None:
    """Test a chat template against a model's weights.

    MODEL is a Hub id, a folder or a GGUF file. Example: chatplate verify ./my-checkpoint --template alpaca
    """
    require_worker_extra()
    from chatplate.cli.references import resolve_template, resolve_tools
    from chatplate.hub.checkpoint import open_checkpoint
    from chatplate_workers.cli import outcome
    from chatplate_workers.verify import pipeline
    from chatplate_workers.verify.metadata import Options

    with common.progress_bar() as progress:
        given = None if template is None else resolve_template(template)
        trial_tools = resolve_tools(tools) if tools else None
        checkpoint = open_checkpoint(model, revision)
        if write:
            outcome.require_writable(checkpoint)
        options = common.with_registry(Options(weights_only, base, tools=trial_tools, progress=progress))
        report = pipeline.verify(checkpoint, given, options)
        if write and not given and "mismatch" in (report.verdict, report.tools_verdict):
            report = outcome.after_mismatch(report, pipeline.infer(checkpoint, options, ignore_template=True))
    outcome.conclude(checkpoint, report, write=write, as_json=as_json, revision=revision, base=base)
