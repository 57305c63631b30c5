"""Checks of a plain chat: that its texts are written, and its turns closed."""

import re
from collections.abc import Iterator

from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.prober import Prober
from chatplate.chat.checks.probes import ANSWER, FOLLOW_UP, LAST_ANSWER, QUESTION, RULE
from chatplate.chat.formats import MARKER

_PLAIN = {
    probes.PROMPT: [QUESTION],
    probes.EXCHANGE: [QUESTION, ANSWER],
    probes.SECOND_PROMPT: [QUESTION, ANSWER, FOLLOW_UP],
    probes.TWO_EXCHANGES: [QUESTION, ANSWER, FOLLOW_UP, LAST_ANSWER],
}


def check_texts(prober: Prober) -> Iterator[Finding]:
    for chat, texts in _PLAIN.items():
        prompt = prober.text(chat)
        if cause := prober.crash(chat):
            message = f"It fails on a plain chat: {cause}."
            yield prober.finding("template_crashes", Severity.ERROR, message, "Mend the expression there.", chat)
        elif cause := prober.refusal(chat):
            # A template for one question, or one that insists on a system message, says so itself.
            severity = Severity.WARNING if prober.text(probes.SYSTEM) or prober.text(probes.PROMPT) else Severity.ERROR
            message = f"It refuses a plain chat: {cause}"
            yield prober.finding("role_order_rejected", severity, message, "Let user and assistant alternate.", chat)
        elif lost := next((text for text in texts if text not in prompt), None):
            message = f"The message {lost!r} is left out or changed, with no error."
            yield prober.finding("text_dropped", Severity.ERROR, message, "Write every message's content.", chat)
        elif re.findall("|".join(map(re.escape, texts)), prompt) != texts:
            message = "Messages are repeated, or written out of order."
            yield prober.finding("text_reordered", Severity.ERROR, message, "Write each message once.", chat)


def check_system(prober: Prober) -> Iterator[Finding]:
    remedy = "Write the system message, or refuse it with raise_exception."
    line = prober.line_that_mentions([r"""["']system["']"""])
    for chat, text, severity, which in (
        (probes.SYSTEM, RULE, Severity.ERROR, "The system message"),
        (probes.SYSTEM_SECOND_PROMPT, RULE, Severity.ERROR, "After the first turn, the system message"),
        (probes.SYSTEM_TOOLS, RULE, Severity.ERROR, "When tools are given, the system message"),
        (probes.SYSTEM_EXCHANGE, RULE, Severity.WARNING, "In a chat that ends with a reply, the system message"),
        (probes.LATER_SYSTEM, probes.LATER_RULE, Severity.INFO, "A second system message"),
    ):
        if prober.loses(chat, text):
            code = "later_system_dropped" if severity == Severity.INFO else "system_dropped"
            yield prober.finding(code, severity, f"{which} vanishes with no error.", remedy, chat, line)
            break
    if (cause := prober.crash(probes.SYSTEM)) and not prober.crash(probes.PROMPT):
        message = f"It fails on a system message: {cause}."
        yield prober.finding("template_crashes", Severity.ERROR, message, remedy, probes.SYSTEM)
    if prober.text(probes.SYSTEM) and prober.text(probes.SECOND_PROMPT) and prober.refusal(probes.SYSTEM_SECOND_PROMPT):
        message = f"After a system message it refuses a second turn: {prober.refusal(probes.SYSTEM_SECOND_PROMPT)}"
        remedy = "Leave the system message out of the count of turns."
        yield prober.finding("role_order_rejected", Severity.ERROR, message, remedy, probes.SYSTEM_SECOND_PROMPT)


def end_of_turn(prober: Prober) -> str:
    """What follows a reply in mid-chat, short of the next user turn's own opening."""
    between = prober.between(probes.SECOND_PROMPT, ANSWER, FOLLOW_UP) or ""
    opened = next((index for index in range(len(between)) if prober.opening.endswith(between[index:])), len(between))
    # After a default system turn, the opening ends with a whole end-of-turn too.
    closes_user = (prober.between(probes.NO_PROMPT, QUESTION) or "").strip()
    if closes_user and between.lstrip().startswith(closes_user):
        return closes_user
    first = MARKER.search(between)
    return between[: max(opened, first.end())].strip() if first and first.start() < opened else between[:opened].strip()


def check_end_of_turn(prober: Prober) -> Iterator[Finding]:
    closing, ending = prober.between(probes.EXCHANGE, ANSWER), end_of_turn(prober)
    if closing is None or not prober.text(probes.SECOND_PROMPT):
        return
    closes_user = MARKER.findall(prober.between(probes.NO_PROMPT, QUESTION) or "")
    remedy = "Close every assistant turn with the end-of-turn marker."
    if not closing.strip() and MARKER.search(ending):
        message = f"The last reply is not closed with {ending!r} as others are, so training never teaches the stop."
        yield prober.finding("end_of_turn_missing", Severity.ERROR, message, remedy, probes.EXCHANGE)
    elif not ending and (closing.strip() or closes_user) and prober.between(probes.PROMPT, QUESTION) != closing:
        chat = probes.SECOND_PROMPT if closing.strip() else probes.EXCHANGE
        message = "Nothing closes a reply before the next turn opens, though other turns are closed."
        yield prober.finding("end_of_turn_missing", Severity.WARNING, message, remedy, chat)
    elif not closing.strip() and not ending:
        message = "Nothing closes a reply, so generation can stop only at the opening of the next turn."
        yield prober.finding("end_of_turn_missing", Severity.WARNING, message, remedy, probes.EXCHANGE)
    elif prober.renders_calls and ending in closing and not _closes_call(prober):
        message = f"A turn that calls a tool is not closed with {ending!r}, or any marker of its own."
        yield prober.finding("end_of_turn_missing", Severity.WARNING, message, remedy, probes.CALL)


def _closes_call(prober: Prober) -> bool:
    """The tag that closes the call itself does not count."""
    after = MARKER.findall(prober.between(probes.CALL, probes.PORT) or "")
    return any(not marker.startswith("</") or marker in end_of_turn(prober) for marker in after)
