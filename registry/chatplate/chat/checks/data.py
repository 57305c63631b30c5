"""Finds the rows of a training set that a template fails on, or loses text from."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.datasets import is_one_chat, render_rows
from chatplate.chat.rendering import REASONING_FIELDS, Chat
from chatplate.chat.template import Message
from chatplate.errors import TemplateLimitError
from chatplate.files import read_rows

MAX_CAUSES = 50
MAX_RUNAWAYS = 3
SHOWN_ROWS = 10
MAX_COMPARED_MESSAGES = 200
MIN_COUNTED_CHARS = 2


USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_WARNINGS = ("data_reasoning_lost", "data_role_unusual")

Fault = tuple[str, str]  # a code, and its cause
_TOOL_LOST = ("data_text_lost", "A tool's definition, or a call to it, is missing from the prompt.")


def check_data(templates: dict[str, str], path: Path, variables: dict[str, Any]) -> tuple[list[Finding], int]:
    """One finding for each cause, with the numbers of its rows; and how many chats were tried."""
    rows = read_rows(path, is_one_chat)
    numbers: dict[Fault, list[int]] = defaultdict(list)
    sources, tried, runaways = "".join(templates.values()), 0, 0
    for number, chat, output in render_rows(templates, None, rows.texts, Chat([], variables=variables)):
        tried += 1
        if output.error or chat is None:
            faults = {("data_row_fails", str(output.error))}
        else:
            faults = _losses(chat, output.text) | _unusual_roles(chat, sources)
        for fault in faults:
            has_room = len(numbers) < MAX_CAUSES or fault in numbers
            numbers[fault if has_room else (fault[0], "Other causes.")].append(number)
        runaways += isinstance(output.error, TemplateLimitError) and output.error.limit == "time"
        if runaways == MAX_RUNAWAYS:
            numbers["data_row_fails", f"No later row was tried, after {runaways} ran out of time."].append(number)
            break
    place = f"{path.name}, {rows.unit}"
    return [_finding(*fault, place, sorted(set(numbers[fault]))) for fault in sorted(numbers)], tried


def _finding(code: str, cause: str, place: str, rows: list[int]) -> Finding:
    more = f" and {len(rows) - SHOWN_ROWS:,} more" if len(rows) > SHOWN_ROWS else ""
    return Finding(
        code=code,
        severity=Severity.WARNING if code in _WARNINGS else Severity.ERROR,
        message=f"{place}{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:SHOWN_ROWS]))}{more}: {cause}",
        remedy="Mend or drop these rows, or use a template that writes them.",
        rows=rows,
    )


def _unusual_roles(chat: Chat, source: str) -> set[Fault]:
    """Many templates write any role into the prompt, so `User` or `gpt` would be trained with no error."""
    roles = {_role(message) for message in chat.messages}.difference(USUAL_ROLES)
    return {
        ("data_role_unusual", f"The role {role!r} is none of the usual ones, and the template does not name it.")
        for role in roles
        if f"'{role}'" not in source and f'"{role}"' not in source
    }


def _losses(chat: Chat, prompt: str) -> set[Fault]:
    tools = [(_TOOL_LOST, name) for name in _names(chat.tools or ())]
    faults, position = set(_unseen(chat, prompt)), 0
    for fault, text in tools + [pair for message in chat.messages for pair in _expected(message)]:
        if fault in faults:
            continue
        if (found := _find(text.strip(), prompt, position)) is None:
            faults.add(fault)
        else:
            position = found
    return faults


def _find(text: str, prompt: str, position: int) -> int | None:
    """A text mostly follows the one before. Looking there first keeps a long chat from taking quadratic time."""
    for start in (position, 0):
        if (found := prompt.find(text, start)) >= 0:
            return found
        if (found := prompt.find(json.dumps(text, ensure_ascii=False)[1:-1], start)) >= 0:
            return found
    return None


def _unseen(chat: Chat, prompt: str) -> Iterator[Fault]:
    """The losses that looking for each text alone would miss."""
    for message in chat.messages:
        if message.get("content") is None and not any(map(message.get, ("tool_calls", *REASONING_FIELDS))):
            yield "data_text_lost", f"A message with the role {_role(message)!r} has no `content`."
    defined = Counter(_names(chat.tools or ()))
    called = Counter(name for message in chat.messages for name in _names(_calls(message)))
    if any(prompt.count(name) < count + defined[name] for name, count in called.items()):
        yield _TOOL_LOST
    texts = [one["content"].strip() for one in chat.messages if isinstance(one.get("content"), str)]
    if len(texts) < MAX_COMPARED_MESSAGES and (joined := "\0".join(texts)):
        for text in texts:
            if len(text) > MIN_COUNTED_CHARS and 0 < prompt.count(text) < joined.count(text):
                yield "data_text_lost", "A text that stands in two messages is written only once."


def _expected(message: Message) -> Iterator[tuple[Fault, str]]:
    """Each text that the prompt must hold, after the fault that its absence would be."""
    role = _role(message)
    thoughts = [message[name] for name in REASONING_FIELDS if isinstance(message.get(name), str)]
    answers = []
    for text in _texts(message.get("content")):
        *earlier, answer = re.split("</?think>", text) if role == "assistant" else [text]
        thoughts += earlier
        answers.append(answer)
    for thought in thoughts:
        yield ("data_reasoning_lost", "A turn's reasoning is missing from the prompt."), thought
    for answer in answers:
        yield ("data_text_lost", f"The text of a message with the role {role!r} is missing from the prompt."), answer
    for call in _calls(message):
        for value in _string_values(_function(call).get("arguments")):
            yield ("data_text_lost", "A tool call's arguments are missing from the prompt."), value


def _role(message: Message) -> str:
    return str(message["role"])[:40]


def _texts(content: Any) -> list[str]:
    parts = content if isinstance(content, list) else [{"text": content}]
    return [part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]


def _calls(message: Message) -> list[Any]:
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
