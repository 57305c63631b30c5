"""The questions of `chatplate call`, each with its tools. Bad input is refused before the model is loaded."""

import json
from collections.abc import Sequence
from pathlib import Path

from chatplate.chat.template import has_unstorable_characters
from chatplate.errors import InvalidInputError
from chatplate.files import json_fault, read_rows
from chatplate.tools.schemas import Tool, choose_tools, parse_tools

MAX_QUESTIONS = 100_000

Asked = tuple[str, Sequence[Tool]]


def checked(question: object, tools: Sequence[Tool] | None, choice: str) -> Asked:
    if not isinstance(question, str) or not question.strip() or has_unstorable_characters(question):
        raise InvalidInputError("The question is missing, or is not UTF-8 text. Give one.")
    if tools is None:
        raise InvalidInputError("No tools are given. Name a file with --tools.")
    choose_tools(tools, choice)
    return question, tools


def read_batch(path: Path, default: Sequence[Tool] | None, choice: str) -> list[Asked]:
    rows, asked = read_rows(path), []
    for number, text in rows.texts:
        try:
            asked.append(_parse_row(text, default, choice))
        except InvalidInputError as error:
            raise InvalidInputError(f"{path}, {rows.unit} {number}: {error}") from error
        if len(asked) > MAX_QUESTIONS:
            raise InvalidInputError(f"{path} has over {MAX_QUESTIONS:,} questions. Split it.")
    return asked


def _parse_row(text: str, default: Sequence[Tool] | None, choice: str) -> Asked:
    try:
        row = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"It is not one line of JSON: {json_fault(error)}. Mend it.") from error
    if not isinstance(row, dict) or "question" not in row:
        raise InvalidInputError('Write each row as {"question": ..., "tools": [...]}.')
    return checked(row["question"], parse_tools(row["tools"]) if row.get("tools") else default, choice)
