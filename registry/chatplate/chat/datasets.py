"""Conversations as people save them: one in a JSON file, or one a line in a training set."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from chatplate.chat.rendering import BATCH_CHATS, Chat, choose_template, render_all
from chatplate.chat.sandbox import Output
from chatplate.errors import InvalidInputError, TemplateError
from chatplate.files import read_lines

MAX_PLAIN_BRACKETS = 100
_OPTIONS = {"add_generation_prompt": bool, "continue_final_message": bool | str, "normalize": bool}


def parse_chat(document: Any, given: Chat) -> Chat:
    """From a list of messages, or an object with `messages` and options. What `given` sets comes first."""
    row = document if isinstance(document, dict) else {"messages": document}
    messages = row.get("messages")
    if messages is None and isinstance(row.get("prompt"), list) and isinstance(row.get("completion", []), list):
        messages = row["prompt"] + row.get("completion", [])
    if not isinstance(messages, list) or not all(isinstance(one, dict) and "role" in one for one in messages):
        raise InvalidInputError("A chat is a list of messages, each with a role, or an object with that as `messages`.")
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
    templates: dict[str, str], name: str | None, path: Path, given: Chat
) -> Iterator[tuple[int, Chat | None, Output]]:
    """Each row's line number, chat and prompt. A row that cannot be read has only an error."""
    rows = ((number, _parse_row(line, given)) for number, line in read_lines(path, "surrogateescape"))
    if not (batch := list(islice(rows, BATCH_CHATS))):
        raise InvalidInputError(f"{path} is empty. Put a chat on each line.")
    while batch:
        outputs = _render(templates, name, (chat for _, chat in batch if isinstance(chat, Chat)))
        for number, chat in batch:
            yield (number, chat, next(outputs)) if isinstance(chat, Chat) else (number, None, Output(error=chat))
        batch = list(islice(rows, BATCH_CHATS))


def _parse_row(line: str, given: Chat) -> Chat | TemplateError:
    try:
        document = json.loads(line)
        if "\\u" in line or not line.isascii() or line.count("[") + line.count("{") > MAX_PLAIN_BRACKETS:
            to_json([[[[document]]]])  # the sandbox would refuse the whole batch
        return parse_chat(document, given)
    except PydanticSerializationError:
        return TemplateError("It is not UTF-8 text, or it nests too deeply.", code="invalid_chat")
    except (ValueError, RecursionError) as error:
        return TemplateError(f"It is not one line of JSON: {getattr(error, 'msg', error)}.", code="invalid_chat")
    except InvalidInputError as error:
        return TemplateError(str(error), code="invalid_chat")


def _render(templates: dict[str, str], name: str | None, chats: Iterable[Chat]) -> Iterator[Output]:
    for source, run in groupby(chats, lambda chat: choose_template(templates, name, has_tools=chat.tools is not None)):
        yield from render_all(source, run)
