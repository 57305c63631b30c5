"""A check's result, for a person at a terminal."""

import json
from collections import Counter

import click

from chatplate.chat.checks.findings import Example, Finding, Severity
from chatplate.cli.check_targets import Fix, TargetResult
from chatplate.cli.output import echo_diff, echo_paragraph, printable

SHOWN_PROMPT_CHARS = 300
_COLOURS = {Severity.ERROR: "red", Severity.WARNING: "yellow", Severity.INFO: "blue"}


def show(result: TargetResult, *, verbose: bool) -> None:
    counts = Counter(finding.severity for finding in result.findings if finding.severity != Severity.INFO)
    summary = ", ".join(f"{count} {severity}{'s' * (count > 1)}" for severity, count in counts.items())
    click.echo(click.style(printable(result.target), bold=True) + f": {summary or 'no errors or warnings'}")
    if result.fix:
        _show_fix(result.fix)
    for finding in result.findings:
        if verbose or finding.severity != Severity.INFO:
            _show_finding(finding, with_example=verbose or finding.severity == Severity.ERROR)
    click.echo()
    for support, heading in (("yes", "Supports"), ("refused", "Refuses"), ("no", "Lacks")):
        if names := [name.replace("_", " ") for name, value in result.capabilities if value == support]:
            click.echo(f"  {heading:10}{', '.join(names)}")
    if count := result.data_chats:
        click.echo(f"  {'Data':10}{count:,} chat{'s' * (count > 1)} tried")
    click.echo()


def _show_finding(finding: Finding, *, with_example: bool) -> None:
    severity = click.style(finding.severity, fg=_COLOURS[finding.severity], bold=True)
    click.echo(f"\n  {severity} {finding.code}" + (f", line {finding.line}" if finding.line else ""))
    echo_paragraph(finding.message, "    ")
    if with_example and finding.example:
        _show_example(finding.example)
    echo_paragraph(finding.remedy, "    To mend: ")


def _show_example(example: Example) -> None:
    shown = example.model_dump(exclude={"prompt", "tools"}, exclude_defaults=True)
    with_tools = " with tools" if example.tools else ""
    echo_paragraph(json.dumps(shown, ensure_ascii=False)[:600] + with_tools, "    Given:   ")
    if example.prompt is not None:
        cut = "..." if len(example.prompt) > SHOWN_PROMPT_CHARS else ""
        echo_paragraph(cut + repr(example.prompt[-SHOWN_PROMPT_CHARS:]), "    Renders: ")


def _show_fix(fix: Fix) -> None:
    click.echo()
    echo_diff(fix.diff)
    where = (
        f"Wrote {', '.join(fix.written)}." if fix.written else "Nothing was written: it is not in a local text file."
    )
    echo_paragraph(
        f"Mended {', '.join(fix.mended)}. {fix.unchanged_conversations} test conversations render exactly as before, "
        f"and {fix.changed_conversations} differ only by the mend. {where}",
        "  ",
    )
