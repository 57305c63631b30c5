"""Checks of what training, caching and prefill rely on."""

import re
from collections.abc import Iterator
from datetime import timedelta

from chatplate.chat.checks import probes
from chatplate.chat.checks.continuations import THINK, reasoned_prefills, reasoning_delimiters
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.prober import NOW, Prober, at
from chatplate.chat.checks.probes import ANSWER, FOLLOW_UP, LAST_ANSWER, QUESTION, THOUGHT
from chatplate.chat.formats import DELIMITER
from chatplate.chat.rendering import Chat
from chatplate.chat.template import GENERATION_TAG
from chatplate.prefixes import common_prefix_length

_LATER = NOW + timedelta(days=433, hours=5, minutes=7, seconds=11)


def check_loss_mask(prober: Prober) -> Iterator[Finding]:
    if not (line := prober.line_that_mentions([GENERATION_TAG.pattern])):
        return
    chats = [probes.EXCHANGE, probes.TWO_EXCHANGES, probes.SYSTEM_EXCHANGE]
    for chat in chats + [probes.ROUND_TRIP] * prober.renders_calls:
        if fault := _mask_fault(prober, chat):
            remedy = "Put each reply and its end of turn, and nothing else, in a generation block: see `convert`."
            yield prober.finding("assistant_mask_wrong", Severity.ERROR, fault, remedy, chat, line)
            return
    for chat, fault in _lesser_mask_faults(prober):
        remedy = "Start each generation block after the reply's header, and end it after the end-of-turn delimiter."
        yield prober.finding("assistant_mask_wrong", Severity.WARNING, fault, remedy, chat, line)


def _lesser_mask_faults(prober: Prober) -> Iterator[tuple[Chat, str]]:
    reply, call = prober.output(probes.EXCHANGE), prober.output(probes.CALL)
    masked = "".join(reply.text[start:end] for start, end in reply.spans)
    if DELIMITER.search(header := masked.partition(ANSWER)[0]) and re.search("assistant|model", header, re.IGNORECASE):
        yield probes.EXCHANGE, "The reply's header lies inside the loss mask, though the prompt supplies it."
    ending = DELIMITER.search(masked.partition(ANSWER)[2])
    if ending and call.spans and prober.renders_calls and call.text[call.spans[-1][1] :].lstrip().startswith(ending[0]):
        yield probes.CALL, f"After a tool call, {ending[0]} lies outside the loss mask."


def _mask_fault(prober: Prober, chat: Chat) -> str | None:
    output = prober.output(chat)
    masked = {position for start, end in output.spans for position in range(start, end)}
    for found in re.finditer("|".join(map(re.escape, (ANSWER, LAST_ANSWER, probes.PORT))), output.text):
        if not masked.issuperset(range(*found.span())):
            return f"The assistant's {found[0]!r} lies outside the loss mask, so it is never trained."
        after = output.text[found.end() :].lstrip()
        closing = prober.after_last_reply or ""
        delimiter = DELIMITER.match(after) if found[0] != probes.PORT and closing.strip() else None
        if delimiter and len(output.text) - len(after) not in masked:
            return f"{delimiter[0]} lies outside the loss mask, so the model is never taught to stop."
    for text in (QUESTION, FOLLOW_UP, probes.RULE, probes.RESULT):
        if (start := output.text.find(text)) >= 0 and not masked.isdisjoint(range(start, start + len(text))):
            return f"{text!r} lies inside the loss mask, though the assistant did not write it."
    return None


def is_prefix(prober: Prober, shorter: Chat, longer: Chat) -> bool:
    return not prober.text(longer) or prober.text(longer).startswith(prober.text(shorter))


def check_prefix(prober: Prober) -> Iterator[Finding]:
    delimiters = reasoning_delimiters(prober)
    own = [probes.thinking_between(*delimiters)] if delimiters and delimiters != THINK else []
    for last, earlier in probes.THOUGHTS + own:
        if THOUGHT in prober.text(last) and prober.loses(earlier, THOUGHT):
            message = "Reasoning is cut from earlier turns, so one render is not a prefix of the next."
            remedy = "Vendors often mean this. For training or a prefix cache, keep the reasoning in every turn."
            line = prober.line_that_mentions(["</think>", "reasoning_content|thinking"])
            yield prober.finding("think_prefix_break", Severity.WARNING, message, remedy, earlier, line)
            return
    for shorter, longer, turn in (
        (probes.EXCHANGE, probes.SECOND_PROMPT, "A reply is written otherwise once another turn follows"),
        (probes.CALL, probes.CALL_RESULT, "A tool call is written otherwise once its result follows"),
    ):
        if not is_prefix(prober, shorter, longer):
            same = common_prefix_length(prober.text(shorter), prober.text(longer))
            is_reasoning = delimiters is not None and delimiters[1] in prober.text(shorter)[max(same - 1, 0) :]
            code, severity = (
                ("think_prefix_break", Severity.WARNING) if is_reasoning else ("unstable_prefix", Severity.INFO)
            )
            message = f"{turn}, so one render is not a prefix of the next."
            remedy = "For training turn by turn, or a prefix cache, write the last turn like the others."
            line = prober.line_that_writes(shorter, prober.text(shorter)[same : same + 20])
            yield prober.finding(code, severity, message, remedy, shorter, line)


def check_prefill(prober: Prober) -> Iterator[Finding]:
    whole, unfinished = (probes.swapped(probes.PREFILL, ANSWER, text) for text in reasoned_prefills(prober))
    trials = [
        (probes.PREFILL, "a reply"),
        (whole, "a reply that holds reasoning"),
        (unfinished, "unfinished reasoning"),
    ]
    prober.prefetch(chat for chat, _ in trials)
    for chat, what in trials:
        if prober.text(probes.EXCHANGE) and (cause := prober.crash(chat)):
            message = f"continue_final_message fails for {what}. {cause}."
            remedy = "Write the final message's text unchanged."
            line = prober.line_that_mentions(["</?think>"]) if chat is not probes.PREFILL else None
            yield prober.finding("continue_final_message_fails", Severity.WARNING, message, remedy, chat, line)
            return


def check_date(prober: Prober) -> Iterator[Finding]:
    if "strftime_now" not in prober.outline.names:
        return
    for chat in (probes.PROMPT, probes.SYSTEM, probes.TOOLS):
        if prober.text(at(chat, _LATER)) != prober.text(chat) and not _can_pin_date(prober, chat):
            message = "The prompt holds the clock's date or time, and no variable pins it, so it differs day by day."
            remedy = "Use a variable such as date_string when it is defined, and the clock only when it is not."
            line = prober.line_that_mentions(["strftime_now"])
            yield prober.finding("date_in_prompt", Severity.WARNING, message, remedy, chat, line)
            return


def _can_pin_date(prober: Prober, chat: Chat) -> bool:
    given = {"strftime_now", "messages", "tools", "add_generation_prompt", "raise_exception", "namespace"}
    date = "31 Dec 1999"
    pairs = [(at(chat, NOW, **{name: date}), at(chat, _LATER, **{name: date})) for name in _names(prober, given)]
    texts = [output.text for output in prober.render([one for pair in pairs for one in pair])]
    # A variable that replaces the whole sentence, such as a system prompt, is no way to pin the date.
    today, later = (set(re.findall("[a-z]{2,}", prober.text(one))) for one in (chat, at(chat, _LATER)))
    pinned = [first for first, second in zip(texts[::2], texts[1::2], strict=True) if date in first and first == second]
    return any(all(word in text for word in today & later) for text in pinned)


def _names(prober: Prober, given: set[str]) -> list[str]:
    names = sorted(set(prober.outline.names) - given)
    return sorted(names, key=lambda name: not re.search("date|day|now|time", name))[:12]
