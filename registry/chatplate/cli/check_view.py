"""A check's result, for a person at a terminal."""

import json
import shlex
from collections import Counter
from pathlib import Path

import click

from chatplate.chat.checks.findings import Example, Finding, Severity
from chatplate.cli.check_targets import Fix, TargetResult
from chatplate.cli.dataset_options import show_summary
from chatplate.cli.output import echo_diff, echo_paragraph, printable

SHOWN_PROMPT_CHARS = 300
_COLOURS = {Severity.ERROR: "red", Severity.WARNING: "yellow", Severity.INFO: "blue"}


def show(result: TargetResult, *, verbose: bool) -> None:
    counts = Counter(finding.severity for finding in result.findings if finding.severity != Severity.INFO)
    summary = ", ".join(f"{count} {severity}{'s' * (count > 1)}" for severity, count in counts.items())
    click.echo(click.style(printable(result.target), bold=True) + f": {summary or 'no errors or warnings'}")
    if result.fix:
        _show_fix(result.fix, result.file)
    for finding in result.findings:
        if verbose or finding.severity != Severity.INFO:
            _show_finding(finding, with_example=verbose or finding.severity == Severity.ERROR)
    click.echo()
    _show_format(result)
    is_known = any(value != "no" for _, value in result.capabilities)  # else it could not be read or compiled
    for support, heading in (("yes", "Supports"), ("refused", "Refuses"), ("no", "Lacks")) if is_known else ():
        if names := [name.replace("_", " ") for name, value in result.capabilities if value == support]:
            click.echo(f"  {heading:10}{', '.join(names)}")
    if result.data_summary:
        show_summary(result.data_summary)
    click.echo()


def _show_format(result: TargetResult) -> None:
    if result.format:
        echo_paragraph(result.format, f"  {'Format':10}")
    elif nearest := result.nearest_format:
        echo_paragraph(f"none in the catalogue; nearest to {nearest.name}", f"  {'Format':10}")
        for difference in nearest.differences:
            echo_paragraph(difference, " " * 12)
    if result.stop_tokens:
        echo_paragraph(", ".join(map(repr, result.stop_tokens)), f"  {'Stops':10}")


def _show_finding(finding: Finding, *, with_example: bool) -> None:
    severity = click.style(finding.severity, fg=_COLOURS[finding.severity], bold=True)
    place = [finding.code, finding.file and printable(Path(finding.file).name), finding.line and f"line {finding.line}"]
    place = place[:1] if finding.rows else place  # its message names them
    click.echo(f"\n  {severity} {', '.join(map(str, filter(None, place)))}")
    echo_paragraph(finding.message, "    ")
    if with_example and finding.example:
        _show_example(finding.example)
    echo_paragraph(finding.remedy, "    To fix:  ")


def _show_example(example: Example) -> None:
    shown = example.model_dump(exclude={"prompt", "tools"}, exclude_defaults=True)
    with_tools = " with tools" if example.tools else ""
    echo_paragraph(json.dumps(shown, ensure_ascii=False)[:600] + with_tools, "    Given:   ")
    if example.prompt is not None:
        cut = "..." if len(example.prompt) > SHOWN_PROMPT_CHARS else ""
        echo_paragraph(cut + repr(example.prompt[-SHOWN_PROMPT_CHARS:]), "    Renders: ")


def _show_fix(fix: Fix, file: str | None) -> None:
    click.echo()
    if fix.diff:
        echo_diff(fix.diff)
    sentences = [f"{'Fixed' if fix.written else 'Can fix'} {', '.join(fix.mended)}."]
    if fix.changed_conversations:
        sentences.append(
            f"{fix.unchanged_conversations} test conversations render exactly as before, "
            f"and {fix.changed_conversations} differ only by the fix."
        )
    if fix.written:
        sentences.append(f"Wrote {', '.join(fix.written)}.")
    elif file and file.lower().endswith(".gguf"):
        sentences.append(f"Nothing was written. Run: chatplate check {shlex.quote(file)} --fix --output fixed.gguf")
    else:
        sentences.append("Nothing was written, since the template is not in this target's local files.")
    echo_paragraph(" ".join(sentences), "  ")
