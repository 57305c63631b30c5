"""A report, for a person at a terminal."""

import textwrap
from collections.abc import Sequence

import click

from chatplate.cli.output import echo_paragraph, echo_table, printable
from chatplate.report import CandidateResult, Report, Verdict
from chatplate.report_text import columns_of, percent

SHOWN_CANDIDATES = 5
_COLOURS = {Verdict.VERIFIED: "green", Verdict.MISMATCH: "red", Verdict.UNSUPPORTED: "red"}


def finish(report: Report, *, as_json: bool) -> None:
    """Prints the report, and exits with 1 unless it is `verified`."""
    if as_json:
        click.echo(report.model_dump_json(indent=2))
    else:
        _show(report)
    if report.verdict != Verdict.VERIFIED:
        raise click.exceptions.Exit(1)


def _show(report: Report) -> None:
    verdict = click.style(report.verdict, fg=_COLOURS.get(report.verdict, "yellow"), bold=True)
    click.echo(f"{verdict}  {printable(report.model)}" + (f" @ {report.revision[:12]}" if report.revision else ""))
    echo_paragraph(report.reasons[0], "")
    if report.template and report.verdict == Verdict.VERIFIED:
        version = f"@{report.template.version}" if report.template.version else ""
        click.echo(printable(f"\nTemplate     {report.template.name}{version}"))
        click.echo(printable(f"Stop tokens  {' '.join(report.stop_tokens)}"))
    elif report.confidence is not None:
        click.echo()
    if report.confidence is not None:
        label = "Best format" if report.verdict == Verdict.INCONCLUSIVE else "Confidence"
        click.echo(f"{label:13}{percent(report.confidence)}")
    _section("To fix", report.warnings())
    _section("Evidence", report.reasons[1:])
    _section("Not determined", report.undetermined)
    if report.candidates and report.verdict != Verdict.NOT_CHAT:
        _candidates(report.candidates)
    if report.samples:
        click.secho("\nSample", bold=True)
        prompt, reply = printable(report.samples[0].prompt), printable(report.samples[0].reply)
        click.echo(textwrap.indent(prompt + click.style(reply, fg="cyan"), "  "))
    _section("Tool trial", [report.tool_trial.summary()] if report.tool_trial else [])


def _candidates(candidates: Sequence[CandidateResult]) -> None:
    shown = candidates[:SHOWN_CANDIDATES]
    click.secho(f"\nCandidates ({len(shown)} of {len(candidates)})", bold=True)
    columns = columns_of(shown)
    rows = [
        (one.name, *(column.text(one) or "-" for column in columns), textwrap.shorten(one.objection or "-", 50))
        for one in shown
    ]
    echo_table(["FORMAT", *(column.heading.upper() for column in columns), "AGAINST IT"], rows, indent="  ")
    if legend := " ".join(column.meaning for column in columns if column.meaning):
        echo_paragraph(legend, "  ")


def _section(heading: str, lines: Sequence[str]) -> None:
    if lines:
        click.secho(f"\n{heading}", bold=True)
    for line in lines:
        echo_paragraph(line, "  - ")
