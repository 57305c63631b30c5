"""Conversations as people save them: one in a JSON file, or one a line in a training set."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from itertools import chain, groupby, islice, tee
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from chatplate.chat.rendering import Chat, choose_template, render_all
from chatplate.chat.sandbox import Output
from chatplate.errors import InvalidInputError, TemplateError

MAX_PLAIN_BRACKETS = 100
MAX_ROWS_AHEAD = 10_000  # rendering reads a few batches ahead, and unreadable rows among those are held too
_MESSAGE_KEYS = ("messages", "conversations", "conversation")
_OPTIONS = {"add_generation_prompt": bool, "continue_final_message": bool | str, "normalize": bool}


def is_one_chat(items: list[Any]) -> bool:
    """Whether a list holds messages, and not the rows of a training set."""
    first = items[0] if items else None
    if isinstance(first, dict):
        return first.keys().isdisjoint(_MESSAGE_KEYS) and not first.keys().isdisjoint({"role", "content", "from"})
    return not isinstance(first, list)


def parse_chat(document: Any, given: Chat) -> Chat:
    """From a list of messages, or an object with `messages` and options. What `given` sets comes first."""
    row = document if isinstance(document, dict) else {"messages": document}
    messages = _messages(row)
    if len(row) == 1:
        return replace(given, messages=messages)
    options = {key: row[key] for key, kind in _OPTIONS.items() if _typed(row, key, kind) is not None}
    if given.add_generation_prompt or given.continue_final_message:
        options = {key: value for key, value in options.items() if key == "normalize"}
    try:
        now = given.now or (datetime.fromisoformat(row["now"]) if _typed(row, "now", str) else None)
    except ValueError as error:
        raise InvalidInputError("`now` must be a date such as 2025-01-31.") from error
    return replace(
        given,
        **options,
        messages=messages,
        tools=given.tools or _objects(row, "tools"),
        documents=given.documents or _objects(row, "documents"),
        variables={**given.variables, **(_typed(row, "chat_template_kwargs", dict) or {})},
        now=now,
    )


def _messages(row: dict[str, Any]) -> list[dict[str, Any]]:
    messages = next((row[key] for key in _MESSAGE_KEYS if row.get(key) is not None), None)
    if messages is None and _is_preference(row):
        raise InvalidInputError("`chosen` and `rejected` are two chats. Give them as a row of a .jsonl file.")
    if messages is None and isinstance(row.get("prompt"), list) and isinstance(row.get("completion", []), list):
        messages = row["prompt"] + row.get("completion", [])
    if messages is None:
        keys = ", ".join(f"`{key[:40]}`" for key in islice(row, 6))
        raise InvalidInputError(f"It has {keys or 'no keys'}, but no `messages`. Give those, each with a `role`.")
    if not isinstance(messages, list) or not all(isinstance(one, dict) and "role" in one for one in messages):
        if isinstance(messages, list) and any(isinstance(one, dict) and "from" in one for one in messages):
            raise InvalidInputError("It has ShareGPT's `from` and `value`. Convert them to `role` and `content`.")
        raise InvalidInputError("A chat is a list of messages, each with a role, or an object with that as `messages`.")
    return messages


def _is_preference(row: Any) -> bool:
    return isinstance(row, dict) and isinstance(row.get("chosen"), list) and isinstance(row.get("rejected"), list)


def _chats_in(row: Any) -> list[Any]:
    """TRL's preference rows hold two, which follow the prompt if that is given as messages."""
    if not _is_preference(row):
        return [row]
    prompt = row["prompt"] if isinstance(row.get("prompt"), list) else []
    return [row | {"messages": prompt + row[key]} for key in ("chosen", "rejected")]


def _typed(row: dict[str, Any], key: str, kind: Any) -> Any:
    if not isinstance(row.get(key), kind | None):
        raise InvalidInputError(f"`{key}` must be of the type {getattr(kind, '__name__', kind)}.")
    return row.get(key)


def _objects(row: dict[str, Any], key: str) -> list[dict[str, Any]] | None:
    value = row.get(key)
    try:
        value = json.loads(value or "null") if isinstance(value, str) else value  # as datasets often store schemas
    except ValueError as error:
        raise InvalidInputError(f"`{key}` is a string that is not JSON. Give a list of objects.") from error
    if value is not None and not (isinstance(value, list) and all(isinstance(one, dict) for one in value)):
        raise InvalidInputError(f"`{key}` must be a list of objects.")
    return value


def render_rows(
    templates: dict[str, str], name: str | None, rows: Iterable[tuple[int, str]], given: Chat
) -> Iterator[tuple[int, Chat | None, Output]]:
    """Each chat with its row's number and its prompt. A row that cannot be read has only an error."""
    chats = ((number, chat) for number, text in rows for chat in _parse_row(text, given))
    for first in chats:
        stretch, ahead = tee(chain([first], islice(chats, MAX_ROWS_AHEAD)))
        outputs = _render(templates, name, (chat for _, chat in ahead if isinstance(chat, Chat)))
        for number, chat in stretch:
            yield (number, chat, next(outputs)) if isinstance(chat, Chat) else (number, None, Output(error=chat))


def _parse_row(line: str, given: Chat) -> list[Chat | TemplateError]:
    try:
        document = json.loads(line)
        if "\\u" in line or not line.isascii() or line.count("[") + line.count("{") > MAX_PLAIN_BRACKETS:
            to_json([[[[document]]]])  # the sandbox would refuse the whole batch
        return [parse_chat(one, given) for one in _chats_in(document)]
    except PydanticSerializationError:
        cause = "It is not UTF-8 text, or it nests too deeply."
    except (ValueError, RecursionError) as error:
        # Without the text at the fault, so that rows with one cause are reported together.
        cause = f"It is not one line of JSON: {getattr(error, 'msg', error)}."
    except InvalidInputError as error:
        cause = str(error)
    return [TemplateError(cause, code="invalid_chat")]


def _render(templates: dict[str, str], name: str | None, chats: Iterable[Chat]) -> Iterator[Output]:
    for source, run in groupby(chats, lambda chat: choose_template(templates, name, has_tools=chat.tools is not None)):
        yield from render_all(source, run)
