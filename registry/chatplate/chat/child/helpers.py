"""The functions that transformers gives chat templates, for either engine."""

import json
from datetime import datetime
from typing import Any, NoReturn


class RefusalError(Exception):
    """The template itself turned a conversation down."""


class OutputLimitError(Exception):
    pass


class Clock:
    def __init__(self) -> None:
        self.pinned: str | None = None

    def strftime(self, format: str) -> str:  # templates may name the argument
        now = datetime.fromisoformat(self.pinned) if self.pinned else datetime.now()  # noqa: DTZ005
        return now.strftime(format)


CLOCK = Clock()


def refuse(message: object) -> NoReturn:
    raise RefusalError(str(message))


def to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
