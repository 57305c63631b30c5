"""The chats of `chatplate call`, each with its tools. Bad input is refused before the model is loaded."""

from dataclasses import replace
from pathlib import Path

from chatplate.chat.dataset_files import read_rows
from chatplate.errors import InvalidInputError
from chatplate.files import read_document
from chatplate.tools.requests import ToolRequest
from chatplate.tools.schemas import parse_tools

MAX_QUESTIONS = 100_000


def parse_row(row: object, default: ToolRequest) -> ToolRequest:
    """Builds a request from one row. `default` has the options, and the tools for a row that has none."""
    if not isinstance(row, dict) or (row.get("question") is None) == (row.get("messages") is None):
        raise InvalidInputError('Write it as {"question": ...} or {"messages": [...]}, with "tools" if it has its own.')
    if (messages := row.get("messages")) is None:
        if not isinstance(question := row["question"], str) or not question.strip():
            raise InvalidInputError("The question is empty, or is not text. Give one.")
        messages = [{"role": "user", "content": question}]
    if not (tools := parse_tools(row["tools"]) if row.get("tools") else default.tools):
        raise InvalidInputError("No tools are given. Name a file with --tools.")
    request = replace(default, messages=messages, tools=tools)
    request.check()
    return request


def read_chat(path: Path, default: ToolRequest) -> ToolRequest:
    """Reads CHAT.json. As for `render`, tools that the command line names come before the file's."""
    document = read_document(path)
    row = document if isinstance(document, dict) else {"messages": document}
    try:
        return parse_row(row | {"tools": None} if default.tools else row, default)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from error


def read_batch(path: Path, default: ToolRequest) -> list[ToolRequest]:
    requests = []
    for number, row, unit in read_rows(path, str(path)):
        try:
            if isinstance(row, InvalidInputError):  # a line that is not JSON
                raise row
            requests.append(parse_row(row, default))
        except InvalidInputError as error:
            raise InvalidInputError(f"{path}, {'line' if unit == 'line' else 'row'} {number}: {error}") from error
        if len(requests) > MAX_QUESTIONS:
            raise InvalidInputError(f"{path} has over {MAX_QUESTIONS:,} questions. Split it.")
    if not requests:
        raise InvalidInputError(f"{path} has no rows. Add some.")
    return requests
