"""Finds the rows of a training set that a template fails on, or loses text from."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.datasets import render_rows
from chatplate.chat.rendering import REASONING_FIELDS, Chat
from chatplate.chat.template import Message
from chatplate.errors import TemplateLimitError

MAX_CAUSES = 50
MAX_RUNAWAYS = 3
SHOWN_ROWS = 10
MAX_COMPARED_MESSAGES = 200
MIN_COUNTED_CHARS = 2


def check_data(templates: dict[str, str], path: Path, variables: dict[str, Any]) -> list[Finding]:
    """One finding for each cause, with the line numbers of its rows."""
    rows: dict[tuple[str, str], list[int]] = defaultdict(list)
    runaways = 0
    for number, chat, output in render_rows(templates, None, path, Chat([], variables=variables)):
        if output.error or chat is None:
            faults = {("data_row_fails", str(output.error))}
        else:
            faults = {fault for message in chat.messages for fault in _losses(message, output.text)}
            faults |= set(_losses_of_chat(chat, output.text))
        for code, cause in faults:
            rows[(code, cause) if len(rows) < MAX_CAUSES or (code, cause) in rows else (code, "Other causes.")] += [
                number
            ]
        runaways += isinstance(output.error, TemplateLimitError) and output.error.limit == "time"
        if runaways == MAX_RUNAWAYS:
            rows["data_row_fails", f"No later row was tried, after {runaways} ran out of time."].append(number)
            break
    return [_finding(code, cause, numbers, path) for (code, cause), numbers in sorted(rows.items())]


def _finding(code: str, cause: str, rows: list[int], path: Path) -> Finding:
    listed = ", ".join(map(str, rows[:SHOWN_ROWS])) + (
        f" and {len(rows) - SHOWN_ROWS:,} more" * (len(rows) > SHOWN_ROWS)
    )
    return Finding(
        code=code,
        severity=Severity.WARNING if code == "data_reasoning_lost" else Severity.ERROR,
        message=f"{path.name}, line{'s' * (len(rows) > 1)} {listed}: {cause}",
        remedy="Mend or drop these rows, or use a template that writes them.",
        rows=rows,
    )


def _losses_of_chat(chat: Chat, prompt: str) -> Iterator[tuple[str, str]]:
    """Those that looking for each text alone would miss."""
    calls = [call for one in chat.messages if isinstance(one.get("tool_calls"), list) for call in one["tool_calls"]]
    named = [_function(one).get("name") for one in (*(chat.tools or ()), *calls)]
    for name, count in Counter(name for name in named if isinstance(name, str)).items():
        if prompt.count(name) < count:
            yield "data_text_lost", "A tool's definition, or a call to it, is missing from the prompt."
    texts = [one["content"].strip() for one in chat.messages if isinstance(one.get("content"), str)]
    if len(texts) < MAX_COMPARED_MESSAGES and (joined := "\0".join(texts)):
        for text in texts:
            if len(text) > MIN_COUNTED_CHARS and 0 < prompt.count(text) < joined.count(text):
                yield "data_text_lost", "A text that stands in two messages is written only once."


def _function(entry: Any) -> dict[str, Any]:
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    return function if isinstance(function, dict) else {}


def _losses(message: Message, prompt: str) -> Iterator[tuple[str, str]]:
    role = str(message["role"])[:40]
    thoughts = [message[name] for name in REASONING_FIELDS if isinstance(message.get(name), str)]
    for text in _texts(message.get("content")):
        *earlier, answer = re.split("</?think>", text) if role == "assistant" else [text]
        thoughts += earlier
        if not _is_written(answer, prompt):
            yield "data_text_lost", f"The text of a message with the role {role!r} is missing from the prompt."
    if "content" not in message and not message.get("tool_calls") and not thoughts:
        yield "data_text_lost", f"A message with the role {role!r} has no `content`."
    if not all(_is_written(thought, prompt) for thought in thoughts):
        yield "data_reasoning_lost", "A turn's reasoning is missing from the prompt."
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else []:
        arguments = _function(call).get("arguments")
        if isinstance(arguments, str) and re.match(r"\s*\{", arguments):
            values = re.findall(r':\s*"([\w ]+)"', arguments)
        else:
            values = (
                [value for value in arguments.values() if isinstance(value, str)] if isinstance(arguments, dict) else []
            )
        if not all(_is_written(value, prompt) for value in values):
            yield "data_text_lost", "A tool call's arguments are missing from the prompt."


def _texts(content: Any) -> list[str]:
    parts = content if isinstance(content, list) else [{"text": content}]
    return [part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]


def _is_written(text: str, prompt: str) -> bool:
    text = text.strip()
    return text in prompt or json.dumps(text, ensure_ascii=False)[1:-1] in prompt
