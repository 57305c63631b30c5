"""Checks that the layout of a template's source stays out of its prompts."""

import re
from collections.abc import Iterator

from chatplate.chat.catalogue import formats
from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.prober import Prober
from chatplate.chat.checks.probes import ANSWER, FOLLOW_UP


def check_whitespace(prober: Prober) -> Iterator[Finding]:
    remedy = "Strip the blank space around the tag with {%- -%} or {{- -}}."
    for chat in (probes.PROMPT, probes.SECOND_PROMPT, probes.SYSTEM):
        output = prober.output(chat)
        indented = [(line, blank) for line, blank in output.layout if re.search(r"\n[ \t]+|[ \t]{2,}|\t", blank)]
        if indented:
            message = f"The source's indentation, {indented[0][1]!r}, is written into the prompt."
            yield prober.finding("whitespace_leak", Severity.ERROR, message, remedy, chat, indented[0][0])
            return
        if stray := re.search(r"(?:\A|\n)[ \t]+(?=<\|[^<>\s]+>|\Z)", output.text):
            message = "A line of the prompt is indented before a delimiter, or at its very end."
            line = prober.line_that_writes(chat, stray[0])
            yield prober.finding("whitespace_leak", Severity.WARNING, message, remedy, chat, line)
            return
    plain_lines = {line for chat in (probes.SECOND_PROMPT, probes.TOOLS) for line, _ in prober.output(chat).layout}
    for line, blank in prober.output(probes.CALL_RESULT).layout:
        # Vendors indent JSON this way on purpose, but not a delimiter.
        if (
            line not in plain_lines
            and re.search(r"[ \t]{2}$", blank)
            and f"{blank}<" in prober.text(probes.CALL_RESULT)
        ):
            message = f"The source's indentation, {blank!r}, is written before a delimiter of a call or a result."
            yield prober.finding("whitespace_leak", Severity.WARNING, message, remedy, probes.CALL_RESULT, line)
            return
    if (output := prober.output(probes.SECOND_PROMPT)).layout:
        without_layout = prober.render([probes.SECOND_PROMPT], without_layout=True)[0].text
        # A single line break from the source's layout may be the format's own. A doubled one is a mistake.
        is_doubled = output.text.count("\n\n") > without_layout.count("\n\n") and _lines(output.text) == _lines(
            without_layout
        )
        parts_delimiters = output.text.count("> <") > without_layout.count("> <")
        spoils_format = _is_catalogued(without_layout) and not _is_catalogued(output.text)
        if (
            is_doubled
            or parts_delimiters
            or spoils_format
            or (output.text[:1].isspace() and not without_layout[:1].isspace())
        ):
            message = "Blank space between the source's tags is written into the prompt."
            line = output.layout[0][0]
            yield prober.finding("whitespace_leak", Severity.WARNING, message, remedy, probes.SECOND_PROMPT, line)


def _is_catalogued(prompt: str) -> bool:
    """Whether it writes a reply and the next question as some known format does."""
    turns = (f"{ANSWER}{one.assistant[1]}{one.user[0]}{FOLLOW_UP}" for one in formats().values())
    return any(turn in prompt for turn in turns)


def _lines(text: str) -> list[str]:
    return list(filter(None, text.split("\n")))
