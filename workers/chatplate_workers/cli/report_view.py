"""A report, for a person at a terminal."""

import textwrap
from collections.abc import Sequence

import click

from chatplate.cli.output import echo_paragraph, echo_table, printable
from chatplate.report import CandidateResult, Report, ToolCandidate, Verdict
from chatplate.report_text import columns_of, percent

SHOWN_CANDIDATES = 5
_COLOURS = {"verified": "green", "mismatch": "red", "unsupported": "red"}


def show(report: Report) -> None:
    click.echo(
        f"{_styled(report.verdict)}  {printable(report.model)}"
        + (f" @ {report.revision[:12]}" if report.revision else "")
    )
    echo_paragraph(report.reasons[0], "")
    if report.template and report.verdict == Verdict.VERIFIED:
        version = f"@{report.template.version}" if report.template.version else ""
        click.echo(printable(f"\nTemplate     {report.template.name}{version}"))
        if credit := report.template_credit:
            click.echo(printable(f"From         {credit.provenance} ({credit.licence or 'no licence stated'})"))
        click.echo(printable(f"Stop tokens  {' '.join(map(_visible, report.stop_tokens))}"))
    elif report.confidence is not None:
        click.echo()
    if report.confidence is not None:
        label = "Best format" if report.verdict == Verdict.INCONCLUSIVE else "Confidence"
        click.echo(f"{label:13}{percent(report.confidence)}")
    if report.tools_verdict:
        confidence = "" if report.tools_confidence is None else f" ({percent(report.tools_confidence)})"
        click.echo(f"{'Tools':13}{_styled(report.tools_verdict)}{confidence}")
    _section("To fix", report.warnings())
    _section("Evidence", report.reasons[1:])
    _section("Not determined", report.undetermined)
    if report.candidates and report.verdict != Verdict.NOT_CHAT:
        _candidates(report.candidates)
    if report.samples:
        click.secho("\nSample", bold=True)
        prompt, reply = printable(report.samples[0].prompt), printable(report.samples[0].reply)
        click.echo(textwrap.indent(prompt + click.style(reply, fg="cyan"), "  "))
    trial = [report.tool_trial.summary()] if report.tool_trial else []
    _section("Tool use", list(dict.fromkeys(filter(None, [*report.tools_reasons, report.hold_reason, *trial]))))
    if report.tool_trial and report.tool_trial.candidates:
        _tool_candidates(report.tool_trial.candidates)


def _styled(verdict: str) -> str:
    return click.style(verdict, fg=_COLOURS.get(verdict, "yellow"), bold=True)


def _visible(stop: str) -> str:
    return stop if stop.split() == [stop] else repr(stop)


def _tool_candidates(candidates: Sequence[ToolCandidate]) -> None:
    rows = [
        (
            one.name,
            "-" if one.probability is None else percent(one.probability),
            *(f"{rate:.0%}" for rate in (one.own_syntax, one.removed_probability, one.right_calls)),
            {None: "-", True: "yes", False: "no"}[one.used_result],
        )
        for one in candidates[:SHOWN_CANDIDATES]
    ]
    click.echo()
    headings = ["SYNTAX", "PROBABILITY", "FREE CALLS IN IT", "GRAMMAR REMOVED", "RIGHT CALLS", "USED RESULT"]
    echo_table(headings, rows, indent="  ")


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
