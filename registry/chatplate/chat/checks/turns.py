"""Checks of a plain chat: its texts, the markers around them, and the blank space between."""

import re
from collections.abc import Iterator
from dataclasses import replace

from chatplate.chat.catalogue import formats
from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.prober import Prober
from chatplate.chat.checks.probes import ANSWER, FOLLOW_UP, LAST_ANSWER, QUESTION, RULE
from chatplate.chat.formats import MARKER
from chatplate.chat.rendering import Chat

_PLAIN = {
    probes.PROMPT: [QUESTION],
    probes.EXCHANGE: [QUESTION, ANSWER],
    probes.SECOND_PROMPT: [QUESTION, ANSWER, FOLLOW_UP],
    probes.TWO_EXCHANGES: [QUESTION, ANSWER, FOLLOW_UP, LAST_ANSWER],
}
_REASONING = re.compile(r"think|thought|reason|channel", re.IGNORECASE)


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


def missing_generation_prompt(prober: Prober) -> str | None:
    """What opens a reply in a finished chat, where a prompt stops short of it."""
    prompt, header = prober.between(probes.PROMPT, QUESTION), prober.between(probes.SECOND_PROMPT, QUESTION, ANSWER)
    if prompt is None or header is None or prompt != prober.between(probes.NO_PROMPT, QUESTION):
        return None
    rest = header.removeprefix(prompt) if header.startswith(prompt) else header.removeprefix(prompt.strip())
    return rest.rstrip(" ") if rest.strip() and rest != header.strip(" ") * bool(prompt.strip()) else None


def check_generation_prompt(prober: Prober) -> Iterator[Finding]:
    prompt, header = prober.between(probes.PROMPT, QUESTION), prober.between(probes.SECOND_PROMPT, QUESTION, ANSWER)
    if prompt is None or header is None:
        return
    line = prober.line_that_mentions(["add_generation_prompt"])
    starts_reply = prompt.startswith(header) and prompt.removeprefix(header).strip()
    if missing := missing_generation_prompt(prober):
        message = f"add_generation_prompt adds nothing, though a reply opens with {missing!r}."
        remedy = "Write that opening at the end, if add_generation_prompt is set."
        yield prober.finding("generation_prompt_ignored", Severity.ERROR, message, remedy, probes.PROMPT, line)
    elif prober.between(probes.NO_PROMPT, QUESTION) in (header, header.rstrip(" ")) and _opens_reply(prober, header):
        message = "It opens a new reply even when add_generation_prompt is off, which spoils training text."
        remedy = "Write the opening only if add_generation_prompt is set."
        yield prober.finding("generation_prompt_ignored", Severity.WARNING, message, remedy, probes.EXCHANGE, line)
    elif chat := _prompt_left_out(prober):
        message = "add_generation_prompt adds nothing to this chat, though it does to a plain one."
        remedy = "Write the opening of a reply whenever add_generation_prompt is set."
        # After a result, some models are meant to go on in the same turn.
        severity = Severity.WARNING if chat is probes.CALL_RESULT else Severity.ERROR
        yield prober.finding("generation_prompt_ignored", severity, message, remedy, chat, line)
    elif prompt not in (header, header.rstrip(" ")) and not (starts_reply or _REASONING.search(prompt + header)):
        message = f"A prompt ends with {prompt!r}, but in a finished chat {header!r} precedes a reply."
        remedy = "Make the two alike, so that the model is prompted as it was trained."
        is_ignored = prompt == prober.between(probes.NO_PROMPT, QUESTION) and prompt.strip() != header.strip()
        code = "generation_prompt_ignored" if is_ignored else "generation_prompt_mismatch"
        yield prober.finding(code, Severity.WARNING, message, remedy, probes.PROMPT, line)


def _opens_reply(prober: Prober, header: str) -> bool:
    """Whether it follows a finished reply too. Then it is no mere close of the user's turn, such as [/INST]."""
    opener = header.strip().rpartition("\n")[2]
    after_reply = (prober.between(probes.EXCHANGE, ANSWER) or "").strip()
    return bool(opener) and after_reply.endswith(opener) and opener not in end_of_turn(prober)


def _prompt_left_out(prober: Prober) -> Chat | None:
    """The first chat that gets no generation prompt, though a reply would need more than it ends with."""
    if prober.text(probes.PROMPT) == prober.text(probes.NO_PROMPT):
        return None
    chats = [probes.SYSTEM, probes.SECOND_PROMPT, probes.TOOLS, *([probes.CALL_RESULT] if prober.renders_calls else [])]
    without = prober.render([replace(chat, add_generation_prompt=False) for chat in chats])
    for chat in [
        chat for chat, output in zip(chats, without, strict=True) if output.text and output.text == prober.text(chat)
    ]:
        answered = replace(
            chat, messages=[*chat.messages, probes.say("assistant", LAST_ANSWER)], add_generation_prompt=False
        )
        added = prober.text(probes.PROMPT).removeprefix(prober.text(probes.NO_PROMPT)).strip()
        if prober.text(answered).startswith(prober.text(chat) + added) and added:
            return chat
    return None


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
    elif prober.renders_calls and ending in closing and not closes_call(prober):
        message = f"A turn that calls a tool is not closed with {ending!r}, or any marker of its own."
        yield prober.finding("end_of_turn_missing", Severity.WARNING, message, remedy, probes.CALL)


def closes_call(prober: Prober) -> bool:
    """The tag that closes the call itself does not count."""
    after = MARKER.findall(prober.between(probes.CALL, probes.PORT) or "")
    return any(not marker.startswith("</") or marker in end_of_turn(prober) for marker in after)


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
            message = "A line of the prompt is indented before a marker, or at its very end."
            line = prober.line_that_writes(chat, stray[0])
            yield prober.finding("whitespace_leak", Severity.WARNING, message, remedy, chat, line)
            return
    plain_lines = {line for chat in (probes.SECOND_PROMPT, probes.TOOLS) for line, _ in prober.output(chat).layout}
    for line, blank in prober.output(probes.CALL_RESULT).layout:
        # Vendors indent JSON this way on purpose, but not a marker.
        if (
            line not in plain_lines
            and re.search(r"[ \t]{2}$", blank)
            and f"{blank}<" in prober.text(probes.CALL_RESULT)
        ):
            message = f"The source's indentation, {blank!r}, is written before a marker of a call or a result."
            yield prober.finding("whitespace_leak", Severity.WARNING, message, remedy, probes.CALL_RESULT, line)
            return
    if (output := prober.output(probes.SECOND_PROMPT)).layout:
        tight = prober.render([probes.SECOND_PROMPT], without_layout=True)[0].text
        # A line break that only the layout supplies is the format's. One beside another is a slip.
        is_doubled = output.text.count("\n\n") > tight.count("\n\n") and _lines(output.text) == _lines(tight)
        parts_markers = output.text.count("> <") > tight.count("> <") or _is_catalogued(tight) > _is_catalogued(
            output.text
        )
        if is_doubled or parts_markers or (output.text[:1].isspace() and not tight[:1].isspace()):
            message = "Blank space between the source's tags is written into the prompt."
            line = output.layout[0][0]
            yield prober.finding("whitespace_leak", Severity.WARNING, message, remedy, probes.SECOND_PROMPT, line)


def _is_catalogued(prompt: str) -> bool:
    """Whether it writes a reply and the next question as some known format does."""
    turns = (f"{ANSWER}{one.assistant[1]}{one.user[0]}{FOLLOW_UP}" for one in formats().values())
    return any(turn in prompt for turn in turns)


def _lines(text: str) -> list[str]:
    return list(filter(None, text.split("\n")))
