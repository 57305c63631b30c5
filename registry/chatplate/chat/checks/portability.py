"""Checks that other engines render what Jinja2 does."""

from collections.abc import Iterator

from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.prober import Prober
from chatplate.chat.rendering import Chat, render_all
from chatplate.chat.sandbox import Output
from chatplate.chat.template import with_plain_line_ends
from chatplate.prefixes import common_prefix_length

_COMPARED = (
    *(probes.PROMPT, probes.SYSTEM_SECOND_PROMPT, probes.TWO_EXCHANGES, probes.PARTS, probes.THOUGHTS[0][1]),
    *(probes.THOUGHTS[1][0], probes.TOOLS, probes.ROUND_TRIP, probes.PARALLEL_RESULTS),
    *(probes.AWKWARD_CALL, probes.FOREIGN_CALL, probes.CLASHING_TOOLS, probes.CLASHING_CALL, probes.NULL_CONTENT),
    *(probes.SCHEMAS[name] for name in probes.COMMON_SCHEMAS),
)


def _on_minijinja(prober: Prober, source: str) -> Iterator[tuple[Chat, Output]]:
    # Python's own way of printing a list is no fault of another engine's.
    chats = [chat for chat in _COMPARED if prober.text(chat) and "[{'type'" not in prober.text(chat)]
    return zip(chats, render_all(source, map(prober.adapt, chats), "minijinja"), strict=True)


def check_line_ends(prober: Prober) -> Iterator[Finding]:
    remedy = "Save the file with LF line ends."
    if chat := next((chat for chat in _COMPARED if "\r" in prober.text(chat)), None):
        message = "It writes carriage returns into the prompt."
        line = prober.line_that_writes(chat, "\r")
        yield prober.finding("crlf_line_endings", Severity.WARNING, message, "Write \\n alone.", chat, line)
    elif line := prober.line_that_mentions(["\r"]):
        for chat, output in _on_minijinja(prober, prober.source):
            if "\r" in output.text:
                message = "The file has CR line ends. Jinja2 drops them, but other engines put them in the prompt."
                yield prober.finding("crlf_line_endings", Severity.WARNING, message, remedy, chat, line)
                return
        message = "The file has CR line ends, though none reached a prompt."
        yield Finding(code="crlf_line_endings", severity=Severity.INFO, message=message, remedy=remedy, line=line)


def check_shadowing(prober: Prober) -> Iterator[Finding]:
    """Finds `.items` and the like, where a user's key of that name changes the result in other engines."""
    for chat in (probes.CLASHING_TOOLS, probes.CLASHING_CALL, *probes.SCHEMAS.values()):
        for line, name in prober.output(chat).shadowed[:1]:
            message = (
                f"When a parameter or a schema's key is named {name}, `.{name}` is the mapping's method in Jinja2, "
                "but that key's value in engines such as llama.cpp's and @huggingface/jinja."
            )
            remedy = f"Write `| items` to loop over a mapping, and `['{name}']` to read the key."
            yield prober.finding("nonportable_jinja", Severity.WARNING, message, remedy, chat, line)
            return


def check_engines(prober: Prober) -> Iterator[Finding]:
    if prober.escapes or prober.outline.escapes:  # only Jinja2's sandbox is trusted with such a template
        return
    for chat, output in _on_minijinja(prober, with_plain_line_ends(prober.source)):
        expected = prober.text(chat)
        if output.error:
            message, line = f"minijinja fails where Jinja2 does not: {output.error.cause}.", output.error.line
        elif output.text != expected:
            same = common_prefix_length(output.text, expected)
            ours, theirs = expected[same : same + 40], output.text[same : same + 40]
            message = f"minijinja writes {theirs!r} where Jinja2 writes {ours!r}."
            line = prober.line_that_writes(chat, ours) if ours else None
        else:
            continue
        remedy = "Keep to Jinja's own filters and operators, not Python's methods and formatting."
        yield prober.finding("nonportable_jinja", Severity.WARNING, message, remedy, chat, line)
        return
