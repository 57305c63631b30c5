"""`chatplate apply`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from chatplate.cli.output import echo_diff, echo_paragraph, json_option, printable

if TYPE_CHECKING:
    from chatplate.hub.applying import Plan


@click.command()
@click.argument("target")
@click.option("--template", metavar="TEMPLATE", required=True, help="A file, NAME[@VERSION] or a model.")
@click.option(
    "--output", "-o", type=click.Path(path_type=Path), metavar="FILE.gguf", help="Where a GGUF file's copy goes."
)
@click.option("--dry-run", is_flag=True, help="Show the diff, and write nothing.")
@json_option
def apply(target: str, template: str, output: Path | None, dry_run: bool, as_json: bool) -> None:
    """Write a template and its stop ids into a checkpoint, in place of every copy that it has.

    TARGET is a checkpoint's folder, an adapter's folder or a GGUF file. A template that has errors with its
    tokenizer is refused. Example: chatplate apply ./my-checkpoint --template chatml
    """
    from chatplate.cli.references import find_template_files, plain_name
    from chatplate.hub.applying import plan

    templates = find_template_files(template).templates
    planned = plan(target, {"default": templates[plain_name(templates)], **templates}, output and output.expanduser())
    written = [] if dry_run else list(map(str, planned.write()))
    if as_json:
        stops = {"stop_tokens": list(planned.stops), "stop_token_ids": list(planned.stops.values())}
        findings = [finding.model_dump(mode="json") for finding in planned.findings]
        facts = {"target": target, "written": written, "diff": planned.diff, "notes": planned.notes}
        click.echo(json.dumps(facts | stops | {"findings": findings}, ensure_ascii=False, indent=2))
    else:
        _show(planned, written, target)
    if planned.is_refused:
        raise click.exceptions.Exit(1)


def _show(planned: "Plan", written: list[str], target: str) -> None:
    if planned.diff:
        echo_diff(planned.diff)
    for finding in planned.findings:
        click.secho(f"{finding.severity} {finding.code}", bold=True)
        echo_paragraph(f"{finding.message} {finding.remedy}", "  ")
    if planned.is_refused:
        click.echo(printable(f"Nothing was written: the template has errors with the tokenizer of {target}."), err=True)
        return
    for note in planned.notes:
        echo_paragraph(note, "Note: ")
    unwritten = "Nothing was written." if planned.diff else f"{target} has this template already."
    click.echo(printable("\n".join(f"Wrote {path}" for path in written) or unwritten))
