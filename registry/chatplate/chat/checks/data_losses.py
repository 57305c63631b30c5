"""Finds the texts of a chat that are missing from its prompt."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from chatplate.chat.rendering import REASONING_FIELDS, Chat
from chatplate.chat.template import Message

MAX_COMPARED_MESSAGES = 200
MIN_COUNTED_CHARS = 2

RowFault = tuple[str, str]  # a code, and its cause
_TOOL_LOST = ("data_text_lost", "A tool's definition, or a call to it, is missing from the prompt.")


def losses(chat: Chat, prompt: str) -> set[RowFault]:
    """Returns a fault for each kind of text, tool or call that the prompt lacks."""
    tools = [(_TOOL_LOST, name) for name in _names(chat.tools or ())]
    faults, position = set(_lost_repeats(chat, prompt)), 0
    for fault, text in tools + [pair for message in chat.messages for pair in expected_texts(message)]:
        if fault in faults:
            continue
        if (found := _find(text.strip(), prompt, position)) is None:
            faults.add(fault)
        else:
            position = found
    return faults


def _find(text: str, prompt: str, position: int) -> int | None:
    """Finds a text, plain or JSON-escaped. Looking from `position` first keeps a long chat's time linear."""
    for start in (position, 0):
        if (found := prompt.find(text, start)) >= 0:
            return found
        if (found := prompt.find(json.dumps(text, ensure_ascii=False)[1:-1], start)) >= 0:
            return found
    return None


def _lost_repeats(chat: Chat, prompt: str) -> Iterator[RowFault]:
    """Finds a lost text that the prompt holds elsewhere, by counting its occurrences."""
    defined = Counter(_names(chat.tools or ()))
    called = Counter(name for message in chat.messages for name in _names(calls_of(message)))
    if any(prompt.count(name) < count + defined[name] for name, count in called.items()):
        yield _TOOL_LOST
    texts = [one["content"].strip() for one in chat.messages if isinstance(one.get("content"), str)]
    if len(texts) < MAX_COMPARED_MESSAGES and (joined := "\0".join(texts)):
        for text in texts:
            if len(text) > MIN_COUNTED_CHARS and 0 < prompt.count(text) < joined.count(text):
                yield "data_text_lost", "A text that stands in two messages is written only once."


def expected_texts(message: Message) -> Iterator[tuple[RowFault, str]]:
    """Yields (fault, text) for each text of a message that the prompt must hold."""
    role = role_of(message)
    thoughts = [message[name] for name in REASONING_FIELDS if isinstance(message.get(name), str)]
    answers = []
    for text in texts_of(message.get("content")):
        *earlier, answer = re.split("</?think>", text) if role == "assistant" else [text]
        thoughts += earlier
        answers.append(answer)
    for thought in thoughts:
        yield ("data_reasoning_lost", "A turn's reasoning is missing from the prompt."), thought
    for answer in answers:
        yield ("data_text_lost", f"The text of a message with the role {role!r} is missing from the prompt."), answer
    for call in calls_of(message):
        for value in _string_values(_function(call).get("arguments")):
            yield ("data_text_lost", "A tool call's arguments are missing from the prompt."), value


def role_of(message: Message) -> str:
    return str(message["role"])[:40]


def texts_of(content: Any) -> list[str]:
    parts = content if isinstance(content, list) else [{"text": content}]
    return [part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]


def calls_of(message: Message) -> list[Any]:
    return calls if isinstance(calls := message.get("tool_calls"), list) else []


def _function(entry: Any) -> dict[str, Any]:
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    return function if isinstance(function, dict) else {}


def _names(entries: Iterable[Any]) -> list[str]:
    return [name for entry in entries if isinstance(name := _function(entry).get("name"), str)]


def _string_values(arguments: Any) -> list[str]:
    if isinstance(arguments, str) and re.match(r"\s*\{", arguments):
        return re.findall(r':\s*"([\w ]+)"', arguments)
    return [value for value in arguments.values() if isinstance(value, str)] if isinstance(arguments, dict) else []
