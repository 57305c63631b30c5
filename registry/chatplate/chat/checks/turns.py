"""Checks that turns are closed."""

from collections.abc import Iterator

from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.format_match import unclosed_format
from chatplate.chat.checks.prober import Prober
from chatplate.chat.checks.probes import ANSWER
from chatplate.chat.formats import DELIMITER


def end_of_turn(prober: Prober) -> str:
    """What follows a reply in mid-chat, short of the next user turn's own opening."""
    between = prober.after_reply or ""
    opened = next((index for index in range(len(between)) if prober.opening.endswith(between[index:])), len(between))
    # After a default system turn, the opening ends with a whole end-of-turn too.
    closes_user = (prober.after_last_question or "").strip()
    if closes_user and between.lstrip().startswith(closes_user):
        return closes_user
    first = DELIMITER.search(between)
    return between[: max(opened, first.end())].strip() if first and first.start() < opened else between[:opened].strip()


def check_end_of_turn(prober: Prober) -> Iterator[Finding]:
    closing, ending = prober.after_last_reply, end_of_turn(prober)
    if closing is None or not prober.text(probes.SECOND_PROMPT):
        return
    closes_user = DELIMITER.findall(prober.after_last_question or "")
    gap = prober.after_reply or ""
    if not ending and closes_user and gap.startswith(closes_user[0]) and closing.startswith(closes_user[0]):
        ending = closes_user[0]  # the opening ends with it too, after a preamble
    remedy = "Close every assistant turn with the end-of-turn delimiter."
    line = prober.line_that_writes(probes.EXCHANGE, ANSWER) if not (closing.strip() and ending) else None
    if unclosed := unclosed_format(prober):
        message = f"It writes {unclosed[0].name}, but no {unclosed[1]} closes a reply before the next turn opens."
        line = prober.line_that_writes(probes.EXCHANGE, ANSWER)
        yield prober.finding("end_of_turn_missing", Severity.ERROR, message, remedy, probes.SECOND_PROMPT, line)
    elif not closing.strip() and DELIMITER.search(ending):
        message = f"The last reply is not closed with {ending!r} as others are, so training never teaches the stop."
        yield prober.finding("end_of_turn_missing", Severity.ERROR, message, remedy, probes.EXCHANGE, line)
    elif not ending and (closing.strip() or closes_user) and prober.prompt_ending != closing:
        chat = probes.SECOND_PROMPT if closing.strip() else probes.EXCHANGE
        message = "Nothing closes a reply before the next turn opens, though other turns are closed."
        stops = prober.tokenizer.stop_tokens if prober.tokenizer else ()
        severity = Severity.ERROR if set(closes_user) & set(stops) else Severity.WARNING
        yield prober.finding("end_of_turn_missing", severity, message, remedy, chat, line)
    elif not closing.strip() and not ending:
        message = "Nothing closes a reply, so generation can stop only at the opening of the next turn."
        yield prober.finding("end_of_turn_missing", Severity.WARNING, message, remedy, probes.EXCHANGE, line)
    elif prober.renders_calls and ending in closing and not _closes_call(prober):
        message = f"A turn that calls a tool is not closed with {ending!r}, or any delimiter of its own."
        line = prober.line_that_writes(probes.CALL, probes.PORT)
        yield prober.finding("end_of_turn_missing", Severity.WARNING, message, remedy, probes.CALL, line)


def check_other_turns(prober: Prober) -> Iterator[Finding]:
    """Finds a turn of any role that is still open when the next starts, where all turns open with one token."""
    delimiters = DELIMITER.findall(prober.after_reply or "")
    if len(delimiters) < 2 or DELIMITER.findall(prober.before_reply or "")[:2] != delimiters[:2]:
        return
    closer, opener = delimiters[:2]
    if opener not in prober.opening or opener in (prober.after_last_reply or opener) or unclosed_format(prober):
        return
    for chat in (*probes.USUAL, probes.PARALLEL_RESULTS):
        turns = prober.text(chat).split(opener)[1:]
        for turn in turns[:-1] if chat.add_generation_prompt else turns:
            # A call or a tool's result may have an end token of its own.
            if closer not in turn and not any(
                "/" not in one and turn.rstrip().endswith(one) for one in DELIMITER.findall(turn)
            ):
                message = f"The turn {opener + turn[:20]!r} is not closed with {closer}, as others are."
                line = prober.line_that_writes(chat, turn[-20:])
                yield prober.finding(
                    "unbalanced_delimiters", Severity.WARNING, message, "Close every turn.", chat, line
                )
                return


def _closes_call(prober: Prober) -> bool:
    """Whether a delimiter ends a turn that calls a tool. The call's own closing tag does not count."""
    after = prober.delimiters_after_call
    return any(not delimiter.startswith("</") or delimiter in end_of_turn(prober) for delimiter in after)
