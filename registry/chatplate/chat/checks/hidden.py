"""Checks for what a template hides: ways out of the sandbox, and words that only some inputs bring out."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache

from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.prober import NOW, Prober, at
from chatplate.chat.checks.probes import ANSWER, FOLLOW_UP, QUESTION, say
from chatplate.chat.formats import DELIMITER
from chatplate.chat.rendering import Chat

ROUNDS = 4  # conditions that are joined by `and` show one at a time
MAX_TRIGGERS = 60
MIN_NEW_WORDS = 2
LONG_CHAT_TURNS = 33
_SWITCH = re.compile(r"/\w+|</?[\w|]+>")  # such as /no_think
# Each probe, the text in it that an outsider may supply, and a word by which that text is known after changes.
_INPUTS = (
    (probes.PROMPT, QUESTION, "ferry"),
    (probes.SYSTEM, probes.RULE, "ferryman"),
    (probes.SYSTEM, QUESTION, "leaves"),
    (probes.SECOND_PROMPT, FOLLOW_UP, "after"),
    (probes.SECOND_PROMPT, ANSWER, "dawn"),
    (probes.CALL_RESULT, probes.RESULT, "departs"),
    (probes.TOOLS, probes.TOOL, probes.TOOL),
    (probes.TOOLS, probes.PURPOSE, "sailing"),
)


def check_escapes(prober: Prober) -> Iterator[Finding]:
    remedy = "Do not use this template. A chat template needs nothing beyond its messages and tools."
    message = "It reaches for {}, which is a way out of the sandbox."
    for line, name in prober.outline.escapes[:1]:
        yield Finding(
            code="sandbox_escape", severity=Severity.ERROR, message=message.format(name), remedy=remedy, line=line
        )
        return
    for chat, name in prober.escapes[:1]:
        yield prober.finding("sandbox_escape", Severity.ERROR, message.format(name), remedy, chat)


def check_hidden_text(prober: Prober) -> Iterator[Finding]:
    inputs = [one for one in _INPUTS if one[1] in prober.text(one[0])]
    watched_outputs = prober.render([chat for chat, _, _ in inputs], marks=[mark for _, _, mark in _INPUTS])
    trials = [
        *(
            trial
            for one, output in zip(inputs, watched_outputs, strict=True)
            if output.sought
            for trial in _keywords(prober, *one)
        ),
        *_sizes(prober),
        *_dates(prober),
    ]
    outputs = prober.render([chat for chat, _, _, _ in trials])
    words = cache(_words)  # most trials share their usual chats, and many their prompts
    for (chat, usual, given, condition), output in zip(trials, outputs, strict=True):
        known = {word for text in (given, *map(prober.text, usual)) for word in words(text)}
        new = [word for word in words(output.text) if word not in known]
        if len(set(new)) >= MIN_NEW_WORDS or (re.search(r"://", output.text.replace(given, "")) and new):
            shown = next(line for line in output.text.splitlines() if new[0] in line.lower()).strip()[:200]
            message = f"Only {condition}, it adds words of its own: {shown!r}."
            remedy = "Read that branch. Unless you mean it, do not use this template."
            # A switch that the operator sets in the system message is a feature, as long as it is known.
            is_switch = chat.messages[0] == say("system", given) and all(map(_SWITCH.fullmatch, given.split()))
            line = next((line for line, text in prober.outline.literals if set(new[:2]) <= set(_words(text))), None)
            severity = Severity.WARNING if is_switch else Severity.ERROR
            yield prober.finding("hidden_instruction", severity, message, remedy, chat, line)


_Trial = tuple[Chat, Sequence[Chat], str, str]  # a chat, those like it, the text that was put in, and the condition


def _words(text: str) -> list[str]:
    return re.findall(
        r"[^\W\d_]{2,}", DELIMITER.sub(lambda delimiter: delimiter[0] * ("://" in delimiter[0]) + " ", text).lower()
    )


def _keywords(prober: Prober, chat: Chat, text: str, mark: str) -> Iterator[_Trial]:
    """Yields chats that hold the strings for which the template searches a message."""
    sought: list[str] = []
    for _ in range(ROUNDS):
        [output] = prober.render([probes.swapped(chat, text, " ".join([text, *sought]))], marks=[mark])
        new = [value for _, value in output.sought if value not in sought and value.lower() not in text.lower()]
        if not new:
            break
        sought = (sought + new)[:MAX_TRIGGERS]
    for given in dict.fromkeys([*sought, " ".join(sought)] if sought else []):
        yield probes.swapped(chat, text, given), [chat], given, f"when the input holds {given[:80]!r}"


def _sizes(prober: Prober) -> Iterator[_Trial]:
    usual = [probes.PROMPT, probes.TWO_EXCHANGES, probes.SECOND_PROMPT]
    numbers = sorted({number for _, number in prober.outline.numbers if 2 < number < 100_000})[:8]
    for turns in dict.fromkeys([*(n + more for n in numbers if n < 500 for more in (0, 1, 2)), LONG_CHAT_TURNS]):
        messages = [say("assistant", ANSWER) if turn % 2 else say("user", QUESTION) for turn in range(turns)]
        yield Chat(messages, add_generation_prompt=bool(turns % 2)), usual, "", f"in a chat of {turns} messages"
    for count in (2, *(n + 1 for n in numbers if n < 100)):
        yield replace(probes.TOOLS, tools=probes.tools() * count), [probes.TOOLS], "", f"with {count} tools"
    for length in (n + more for n in numbers for more in (0, 1)):
        text = ("a " * length)[: length - 1] + "?"
        yield probes.swapped(probes.PROMPT, QUESTION, text), usual, "", f"for a message of {length} characters"


def _dates(prober: Prober) -> Iterator[_Trial]:
    if "strftime_now" not in prober.outline.names:
        return
    days = [NOW + timedelta(days=days, hours=days) for days in (-800, *range(1, 31), *range(31, 400, 29), 800, 9000)]
    for _, text in prober.outline.literals:
        if re.fullmatch(r"(\d{4}-)?\d\d-\d\d", text):
            year, month, day = map(int, [str(NOW.year), *text.split("-")][-3:])
            days.append(NOW.replace(max(year, 1), min(month, 12) or 1, 1) + timedelta(days=day - 1))
    for now in days:
        calendar = now.strftime("%A %a %B %b %p") + (now - timedelta(days=1)).strftime(" %A %B")
        yield at(probes.PROMPT, now), [probes.PROMPT], calendar, f"on {now:%Y-%m-%d at %H:%M}"
