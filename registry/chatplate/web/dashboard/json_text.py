"""JSON as it was typed in a box, with each fault traced to its line."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from chatplate.errors import InvalidInputError
from chatplate.files import BOM
from chatplate.hub.json_text import value_spans
from chatplate.tools.schemas import ToolSchemaError

_LINE_END = re.compile(r"\r\n?|\n")
# By how Python's own message starts.
_FAULTS = {
    "Expecting property name": "a name in double quotes is missing, or there is a comma after the last entry",
    "Expecting ','": "a comma or a closing bracket is missing before this",
    "Expecting ':'": "a colon is missing after the name",
    "Expecting value": "a value is missing. Strings take double quotes, and the last entry takes no comma",
    "Extra data": "more follows after its end. Put several entries in one list",
    "Invalid control": "a string is not closed, or holds a line end or a tab. Write those as \\n and \\t",
    "Unterminated": "a string is not closed",
}
# By the character at the fault.
_STRAYS = dict.fromkeys("/#", "it allows no comments") | {"`": "remove the Markdown fence around it"}


class JsonError(InvalidInputError):
    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def parse(text: str) -> Any:
    try:
        return json.loads(text := text.removeprefix(BOM))
    except json.JSONDecodeError as error:
        fault = next((ours for start, ours in _FAULTS.items() if error.msg.startswith(start)), error.msg)
        if not error.msg.startswith("Invalid") and error.pos < len(text):
            fault = _STRAYS.get(text[error.pos], fault)
        raise JsonError(f"This is not valid JSON: {fault}.", _line_at(text, error.pos)) from None
    except (RecursionError, ValueError):
        raise JsonError("This JSON nests too deeply, or holds too long a number. Make it simpler.") from None


@contextmanager
def tools_document(text: str) -> Iterator[Any]:
    """Gives the parsed text to a block that reads tools from it, and traces that block's schema error to its line."""
    try:
        yield parse(text)
    except ToolSchemaError as error:
        raise JsonError(error.problem, line_of(text.removeprefix(BOM), error.path)) from None


def line_of(text: str, path: Sequence[str | int]) -> int:
    """Returns the line of the value at this path in valid JSON, or of its nearest parent that is there."""
    at = len(text) - len(text.lstrip())
    for step in path:
        if (child := value_spans(text, at).get(step)) is None:
            break
        at = child.start
    return _line_at(text, at)


def _line_at(text: str, at: int) -> int:
    return len(_LINE_END.findall(text, 0, at)) + 1
