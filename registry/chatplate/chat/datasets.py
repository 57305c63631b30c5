"""A training set as a stream of chats, and of their prompts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, islice, tee
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from chatplate.chat.dataset_files import DatasetRow, read_rows
from chatplate.chat.dataset_rows import ColumnsError, chats_in
from chatplate.chat.rendering import Chat, choose_template, render_all
from chatplate.chat.sandbox import Output
from chatplate.errors import InvalidInputError, TemplateError

SAMPLED_ROWS = 100  # the first so many must show the columns
MAX_CHATS_AHEAD = 10_000  # rendering reads a few batches ahead, and unreadable rows among those are held too

Numbered = tuple[int, Chat | InvalidInputError]  # with the number of its row


@dataclass(frozen=True)
class Chats:
    unit: str  # as in `DatasetRow`
    numbered: Iterator[Numbered]


@dataclass(frozen=True)
class Dataset:
    """A training set's files, and how to get and read them."""

    name: str
    files: Sequence[str]
    fetch: Callable[[str], Path] = Path
    columns: Mapping[str, str] = field(default_factory=dict)  # the column of each field that is not under its own name

    def chats(self, given: Chat) -> Chats:
        """Streams the rows as chats, with the options and variables of `given`."""
        rows = self._rows()
        if not (first := list(islice(rows, SAMPLED_ROWS))):
            raise InvalidInputError(f"{self.name} is empty: it has no rows. Add some, or name another file.")
        keys = {key.strip().lower(): key for row in first if isinstance(row.value, dict) for key in row.value}
        if unknown := next((column for column in self.columns.values() if column.lower() not in keys), None):
            listed = ", ".join(f"`{key[:40]}`" for key in islice(keys.values(), 12)) or "no columns"
            raise InvalidInputError(f"{self.name} has {listed}, but no `{unknown}`. Correct --columns.")
        chats = ((row.number, chat) for row in chain(first, rows) for chat in self._parse(row, given))
        sample = list(islice(chats, SAMPLED_ROWS))
        unclear = next((chat for _, chat in sample if isinstance(chat, ColumnsError)), None)
        if unclear and not any(isinstance(chat, Chat) for _, chat in sample):
            raise InvalidInputError(f"Cannot tell where the chats of {self.name} are. {unclear}")
        return Chats(first[0].unit, chain(sample, chats))

    def _rows(self) -> Iterator[DatasetRow]:
        if len(self.files) == 1:
            return read_rows(self.fetch(self.files[0]), self.files[0])
        rows = (row for file in self.files for row in read_rows(self.fetch(file), file))
        return (DatasetRow(number, row.value, "row") for number, row in enumerate(rows, 1))

    def _parse(self, row: DatasetRow, given: Chat) -> Sequence[Chat | InvalidInputError]:
        if isinstance(row.value, InvalidInputError):
            return [row.value]
        try:
            chats = chats_in(row.value, self.columns, given)
            for chat in chats:  # the sandbox would refuse the whole batch
                to_json([[[chat.messages, chat.tools, chat.documents, chat.variables]]], serialize_unknown=True)
        except (PydanticSerializationError, RecursionError):
            return [InvalidInputError("It is not UTF-8 text, or it nests too deeply. Save it as UTF-8.")]
        except InvalidInputError as error:
            return [error.with_traceback(None)]
        return chats


def parse_chat(document: Any, given: Chat) -> Chat:
    """Reads one chat from a list of messages, or from a row in any supported shape."""
    chat, *others = chats_in(document, {}, given)
    if others:
        raise InvalidInputError("`chosen` and `rejected` are two chats. Give one of them.")
    return chat


def render_chats(
    templates: Mapping[str, str], name: str | None, chats: Iterator[Numbered]
) -> Iterator[tuple[int, Chat | None, Output]]:
    """Each chat with its row's number and its prompt. A row that cannot be read has only an error."""
    for first in chats:
        stretch, ahead = tee(chain([first], islice(chats, MAX_CHATS_AHEAD)))
        outputs = _render(templates, name, (chat for _, chat in ahead if isinstance(chat, Chat)))
        for number, chat in stretch:
            if isinstance(chat, Chat):
                yield number, chat, next(outputs)
            else:
                yield number, None, Output(error=TemplateError(str(chat), code="invalid_chat"))


def _render(templates: Mapping[str, str], name: str | None, chats: Iterable[Chat]) -> Iterator[Output]:
    for source, run in groupby(chats, lambda chat: choose_template(templates, name, has_tools=chat.tools is not None)):
        yield from render_all(source, run)
