"""Turns a row into chats: OpenAI's messages, ShareGPT, Alpaca, or TRL's prompt with a completion or a preference."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from itertools import islice, zip_longest
from typing import Any

from chatplate.chat.dataset_files import decode_cell, is_message
from chatplate.chat.rendering import Chat
from chatplate.chat.template import Message
from chatplate.errors import InvalidInputError

# What `--columns` can name.
FIELDS = ("messages", "prompt", "input", "completion", "chosen", "rejected", "system", "history", "tools")
_SYNONYMS = {"instruction": "prompt", "output": "completion", "conversations": "messages", "conversation": "messages"}
_SHAPE_KEYS = {"messages", "prompt", "input", "completion", "chosen", "rejected", *_SYNONYMS}
_OPTIONS = {"add_generation_prompt": bool, "continue_final_message": bool | str, "normalize": bool}
_OTHER_KEYS = {*_OPTIONS, "tools", "documents", "chat_template_kwargs", "now"}
_KNOWN_KEYS = {*_SHAPE_KEYS, *_OTHER_KEYS, *FIELDS}
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
    "system": "system",
}

_Row = dict[str, Any]


class ColumnsError(InvalidInputError):
    """A row's columns do not say where its chat is."""


def parse_columns(pairs: list[str]) -> dict[str, str]:
    """Parses the FIELD=COLUMN pairs of --columns."""
    columns = {}
    for field, _, column in (map(str.strip, pair.partition("=")) for pair in pairs):
        if (field := _SYNONYMS.get(field.lower(), field.lower())) not in FIELDS or not column:
            raise InvalidInputError(f"Write --columns as FIELD=COLUMN, where FIELD is one of {', '.join(FIELDS)}.")
        columns[field] = column
    return columns


def chats_in(value: Any, columns: Mapping[str, str], given: Chat) -> list[Chat]:
    """Returns a row's chat, or the two of a preference pair. Options in `given` override the row's own."""
    row = _named(value, columns) if isinstance(value, dict) else {"messages": value}
    readings = list(_readings(row))
    if not readings:
        keys = ", ".join(f"`{str(key)[:40]}`" for key in islice(value if isinstance(value, dict) else (), 8))
        raise ColumnsError(
            f"It has {keys or 'no keys'}, but no `messages`, `prompt` and `completion`, or `instruction` and `output`. "
            "Name the columns, as in --columns prompt=question,completion=answer or --columns messages=dialog."
        )
    if rival := next((one for one in readings if one[1] != readings[0][1]), None):
        raise ColumnsError(
            f"Its columns hold two different chats. Choose with --columns {readings[0][0]} or --columns {rival[0]}."
        )
    if not _OTHER_KEYS.isdisjoint(row):
        given = _with_options(row, given)
    return [replace(given, messages=_with_system(row, messages)) for messages in readings[0][1]]


def _named(row: _Row, columns: Mapping[str, str]) -> _Row:
    """The row under the standard column names. Letter case and blank space around a name are ignored."""
    plain = {key.strip().lower(): value for key, value in row.items()} | row
    if not columns:
        return plain
    named = {field: plain.get(column, plain.get(column.lower())) for field, column in columns.items()}
    if _SHAPE_KEYS.isdisjoint(named):
        return plain | named
    if "messages" not in named:  # the usual names fill in the rest of the shape
        usual = {"prompt": plain.get("instruction"), "completion": plain.get("output")} | plain | named
        has_input = "input" in named or usual["prompt"] == plain.get("instruction")
        pair = {} if "completion" in named else {key: usual.get(key) for key in ("chosen", "rejected")}
        named = {key: value for key, value in named.items() if key not in _SHAPE_KEYS} | pair
        named |= {"instruction": usual["prompt"], "output": usual["completion"]}
        named["input"] = usual.get("input") if has_input else None
    return {key: value for key, value in plain.items() if key not in _SHAPE_KEYS} | named


def _is_absent(value: Any) -> bool:
    return value is None or value == "" or value != value  # pandas writes NaN


def _readings(row: _Row) -> Iterator[tuple[str, list[list[Message]]]]:
    """Yields each way to read the row as chats, with the --columns value that would choose it."""
    if None not in (pair := (row.get("chosen"), row.get("rejected"))) and any(
        isinstance(one, str | list | dict) and one for one in pair
    ):
        # Such rows often repeat the chosen chat as `messages`.
        yield "chosen=chosen,rejected=rejected", [_preferred(row, key) for key in ("chosen", "rejected")]
        return
    is_found = False
    for key in ("messages", "conversations", "conversation"):
        if not _is_absent(row.get(key)):
            is_found = True
            yield f"messages={key}", [_messages(row[key])]
    for prompt, completion in (("prompt", "completion"), ("instruction", "output")):
        if prompt not in row or (_is_absent(row[prompt]) and _is_absent(row.get(completion))):
            continue
        if row.get(completion) is not None and not (is_found and row[completion] == ""):
            is_found = True
            yield f"prompt={prompt},completion={completion}", [_exchange(row, prompt, row[completion])]
            if prompt == "prompt" and _has_other_input(row):
                yield "input=input", [_exchange(row | {"instruction": row[prompt]}, "instruction", row[completion])]
    # A prompt has no reply only if no other column could hold one.
    for prompt, completion in () if is_found else (("instruction", "output"), ("prompt", "completion")):
        if row.get(prompt) and (completion in row or isinstance(row[prompt], list) or _has_only_known(row)):
            yield "", [_exchange(row, prompt, None)]
            return


def _has_other_input(row: _Row) -> bool:
    """Whether `input` holds text that `prompt` lacks, and so may be meant to follow it, as in Alpaca."""
    prompt, more = row["prompt"], row.get("input")
    return isinstance(prompt, str) and isinstance(more, str) and more.strip() not in prompt


def _has_only_known(row: _Row) -> bool:
    return all(key.strip().lower() in _KNOWN_KEYS - {"output", "completion", "chosen"} for key in row)


def _preferred(row: _Row, key: str) -> list[Message]:
    """The messages of `chosen` or `rejected`, with the prompt first unless they hold it already."""
    whole = _as_messages(row[key])
    if prompt := next((name for name in ("prompt", "instruction") if not _is_absent(row.get(name))), None):
        if not whole or _as_messages(row[prompt]) or whole[0]["role"] == "assistant":
            return _exchange(row, prompt, row[key])
    elif not whole or whole[0]["role"] == "assistant":
        if "conversations" not in row:
            raise ColumnsError(f"`{key}` has no prompt. Add --columns prompt=COLUMN,chosen=chosen,rejected=rejected.")
        return _messages(row["conversations"]) + (whole or [{"role": "assistant", "content": row[key]}])
    return whole or []


def _exchange(row: _Row, key: str, completion: Any) -> list[Message]:
    prompt, more = row[key], row.get("input") if key == "instruction" else None
    if not _is_absent(more) and str(more).strip():
        if not isinstance(more, str) or not isinstance(prompt, str | None):
            raise InvalidInputError("Its instruction or input is not text. Give both as strings.")
        prompt = f"{prompt}\n\n{more}" if prompt else more
    turns = _as_messages(prompt)
    # After a prompt in plain text, a reply that is written as JSON is the text that is to be learnt.
    reply = _as_messages(completion) if turns or not isinstance(completion, str) else None
    if reply is None:
        reply = [] if completion is None or completion == [] else [{"role": "assistant", "content": completion}]
    return [*_history(row), *(turns or [{"role": "user", "content": prompt}]), *reply]


def _history(row: _Row) -> list[Message]:
    if _is_absent(pairs := row.get("history")):
        return []
    if messages := _as_messages(pairs):
        return messages
    pairs = decode_cell(pairs) if isinstance(pairs, str) else pairs
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InvalidInputError("`history` must be a list of pairs, each a prompt and its reply.")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _as_messages(value: Any) -> list[Message] | None:
    if isinstance(value, str):
        value = decode_cell(value) if value.startswith("[") else None
    value = [value] if is_message(value) else value
    return _messages(value) if isinstance(value, list) and value and all(map(is_message, value)) else None


def _messages(value: Any) -> list[Message]:
    value = decode_cell(value) if isinstance(value, str) else value
    if isinstance(value, str):
        raise InvalidInputError(
            "Its chat is a string that holds no JSON. Save the messages as a JSON list, or as Parquet."
        )
    if isinstance(value, dict) and all(isinstance(one, list) for one in value.values()):
        # As older versions of datasets store a list of objects.
        value = [dict(zip(value, turn, strict=False)) for turn in zip_longest(*value.values())]
    if not isinstance(value, list) or not all(
        isinstance(one, dict) and ("role" in one or "from" in one) for one in value
    ):
        raise InvalidInputError("A chat is a list of messages, each with `role` and `content`, or `from` and `value`.")
    return [one if one.get("role") is not None and "value" not in one else _sharegpt(one) for one in value]


def _sharegpt(turn: _Row) -> Message:
    speaker = str(turn.get("from") or turn.get("role")).strip()
    content = turn["value"] if turn.get("value") is not None else turn.get("content", turn.get("text"))
    message = {"role": _SHAREGPT_ROLES.get(speaker.lower(), speaker), "content": content}
    if speaker.lower() == "function_call":
        calls = decode_cell(content) if isinstance(content, str) else content
        calls = calls if isinstance(calls, list) else [calls]
        if not all(isinstance(call, dict) and "name" in call for call in calls):
            raise InvalidInputError("A `function_call` must hold JSON with a `name` and `arguments`.")
        message |= {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
    return message | {key: value for key, value in turn.items() if key not in ("from", "value", "text", *message)}


def _with_system(row: _Row, messages: list[Message]) -> list[Message]:
    if _is_absent(system := row.get("system")) or (messages and messages[0]["role"] in ("system", "developer")):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _with_options(row: _Row, given: Chat) -> Chat:
    options = {key: value for key, kind in _OPTIONS.items() if (value := _typed(row, key, kind)) is not None}
    if given.add_generation_prompt or given.continue_final_message:
        options = {key: value for key, value in options.items() if key == "normalize"}
    try:
        now = given.now or (datetime.fromisoformat(row["now"]) if _typed(row, "now", str) else None)
    except ValueError as error:
        raise InvalidInputError("`now` must be a date such as 2025-01-31.") from error
    tools = _objects(row, "tools")
    if tools and _is_sharegpt(row):  # its trainers keep bare functions, and wrap them as OpenAI does
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return replace(
        given,
        **options,
        tools=given.tools or tools,
        documents=given.documents or _objects(row, "documents"),
        variables={**given.variables, **(_typed(row, "chat_template_kwargs", dict) or {})},
        now=now,
    )


def _is_sharegpt(row: _Row) -> bool:
    turns = row.get("conversations") or row.get("messages") or row.get("conversation")
    turns = decode_cell(turns) if isinstance(turns, str) else turns
    return any(isinstance(one, dict) and "from" in one for one in (turns if isinstance(turns, list) else [turns]))


def _typed(row: _Row, key: str, kind: Any) -> Any:
    """An option's value as this type. Text is decoded, since a CSV file has nothing else."""
    if _is_absent(value := row.get(key)):
        return None
    if isinstance(value, str) and kind is not str:
        value = decode_cell(value.lower() if value.lower() in ("true", "false") else value)
    if not isinstance(value, kind | None):
        raise InvalidInputError(f"`{key}` must be of the type {getattr(kind, '__name__', kind)}.")
    return value


def _objects(row: _Row, key: str) -> list[dict[str, Any]] | None:
    if (value := _typed(row, key, list)) is None:
        return None
    value = [decode_cell(one) if isinstance(one, str) else one for one in value]  # as datasets often store schemas
    if not all(isinstance(one, dict) for one in value):
        raise InvalidInputError(f"`{key}` must be a list of objects.")
    return value
