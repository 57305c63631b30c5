"""Tests a template's training form against the original. It does not depend on how that form was made."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from chatplate.chat.checks import probes
from chatplate.chat.checks.prober import Prober
from chatplate.chat.checks.probes import ANSWER, FOLLOW_UP, LAST_ANSWER, QUESTION, RULE
from chatplate.chat.convert.reply_bounds import CHATS, NAMED
from chatplate.chat.formats import DELIMITER
from chatplate.chat.rendering import Chat, render_all
from chatplate.chat.sandbox import Output

_TEXTS = (
    *(RULE, QUESTION, ANSWER, FOLLOW_UP, LAST_ANSWER, probes.THOUGHT, probes.RESULT),
    *(probes.LATER_RULE, probes.PORT, probes.OTHER_PORT, probes.PURPOSE),
)
_ROLE = re.compile(r"assistant|\bmodel\b|bot(\b|_)", re.IGNORECASE)
# Longer than any that the form was learnt from, since a template may treat a later turn otherwise.
_LONG = Chat([probes.say("system", RULE), *probes.TWO_EXCHANGES.messages, *probes.TWO_EXCHANGES.messages])
_SWITCHED = [
    replace(chat, variables={"enable_thinking": value, "thinking": value})
    for chat in (_LONG, probes.SECOND_PROMPT, probes.ROUND_TRIP)
    for value in (True, False)
]
_CHATS = list(dict.fromkeys([*probes.PROBES, *CHATS, NAMED, _LONG, *_SWITCHED]))


def mask_fault(original: Prober, converted: str) -> str | None:
    chats = list(map(original.adapt, _CHATS))
    first = DELIMITER.match((original.after_reply or "").lstrip())
    is_bos = first and first[0] == original.special_tokens.get("bos_token") != original.special_tokens.get("eos_token")
    stops = [first[0]] if first and not is_bos else []
    prompt = original.text(probes.PROMPT).removeprefix(original.text(probes.NO_PROMPT)).strip()
    for chat, new in zip(_CHATS, render_all(converted, chats), strict=True):
        old, roles = original.output(chat), ", ".join(message["role"] for message in chat.messages)
        if (old.text, bool(old.error)) != (new.text, bool(new.error)):
            return f"With the tags, the prompt for a chat ({roles}) would change."
        if not (new.error or chat.continue_final_message) and (fault := next(_faults(chat, new, stops, prompt), None)):
            return f"In a chat ({roles}), {fault}."
        if chat is _LONG and any(_masks_prompt(original, new, turns) for turns in range(2, len(chat.messages), 2)):
            return f"In a chat ({roles}), a later reply's header would lie inside the mask."
    return None


def _masks_prompt(original: Prober, output: Output, turns: int) -> bool:
    """Whether a reply's mask starts within the prompt for that reply, as it would if headers were numbered."""
    prompt = original.text(Chat(_LONG.messages[:turns], add_generation_prompt=True)).rstrip(" ")
    return output.text.startswith(prompt) and any(start < len(prompt) < end for start, end in output.spans)


def closes_last_reply(original: Prober) -> bool:
    closing = original.after_last_reply or ""
    between = original.after_reply or ""
    return bool(closing.strip()) or (closing == "\n\n" and not DELIMITER.search(between))  # RWKV stops at a blank line


def _faults(chat: Chat, output: Output, stops: Sequence[str], prompt: str) -> Iterator[str]:
    replies = json.dumps([one for one in chat.messages if one["role"] == "assistant"])
    inputs = json.dumps([chat.tools, *(one for one in chat.messages if one["role"] != "assistant")])
    for text in _TEXTS:
        for found in re.finditer(re.escape(text), output.text):
            if text in replies and text not in inputs and not _covers(output.spans, *found.span()):
                yield "some of the assistant's text would lie outside the mask"
            if text not in replies and any(start < found.end() and end > found.start() for start, end in output.spans):
                yield "text that the assistant did not write would lie inside the mask"
    for start, end in output.spans:
        if any(output.text[end:].lstrip().startswith(stop) and stop not in output.text[start:end] for stop in stops):
            yield "the stop token would lie outside the mask"
    if all(
        one.keys() <= {"role", "content", "name"} and one["role"] != "tool" and one["content"] in _TEXTS
        for one in chat.messages
    ):
        yield from _bound_faults(output, prompt)


def _bound_faults(output: Output, prompt: str) -> Iterator[str]:
    """Finds a mask that starts too early or ends too late, in a plain chat."""
    for start, end in output.spans:
        lead, *rest = re.split(f"{re.escape(ANSWER)}|{re.escape(LAST_ANSWER)}", output.text[start:end])
        if not rest:
            yield "a part of the mask would hold no reply"
        elif _ROLE.search(lead):
            yield "the reply's header would lie inside the mask"
        elif rest[-1].strip() and rest[-1] != rest[-1].rstrip():
            yield "the mask would go on after the stop token"
        elif prompt and rest[-1].endswith(prompt):
            yield "the generation prompt would lie inside the mask"


def _covers(spans: Sequence[tuple[int, int]], start: int, end: int) -> bool:
    return any(first <= start and end <= last for first, last in spans)
