"""Reads the rows of a training set's file one at a time: JSON Lines, JSON, CSV, Parquet, Arrow or YAML."""

import ast
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

from chatplate.errors import InvalidInputError, summarize
from chatplate.files import MAX_FILE_BYTES, json_fault, read_document

SUFFIXES = (".parquet", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
CHUNK_CHARS = 2**20
_CHAT_KEYS = ("messages", "conversations", "conversation", "instruction", "prompt")
_DECODER = json.JSONDecoder()
# numpy prints a list of objects with no commas between them.
_STRING_OR_GAP = re.compile(r"""('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+")|\}\s+\{""")
_BEFORE_HEADER = re.compile(r"(?:sep=.|# .*)?[,;\s]*")  # Excel's hint, a comment, or an empty row
_BLANK = re.compile(r"\s*")


class DatasetRow(NamedTuple):
    number: int
    value: Any  # an InvalidInputError if it cannot be read
    unit: Literal["line", "row", "file"]  # what the number counts; `file` if that is one chat, and not a set of them


def suffix_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def is_message(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and not value.keys().isdisjoint(("role", "from"))
        and value.keys().isdisjoint(_CHAT_KEYS)
    )


def decode_cell(text: str) -> Any:
    """Parses a list that is stored as text: as JSON, or as pandas and datasets print it into a CSV file."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text.startswith(("[{'", "[['", "{'")) and len(text) < CHUNK_CHARS:
            return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or "}, {", text))
    return text


def read_rows(path: Path, label: str) -> Iterator[DatasetRow]:
    """Yields a file's rows. Bytes that are not UTF-8 come as lone surrogates, so that only their row fails."""
    suffix = suffix_of(path.name)
    if suffix in (".yaml", ".yml"):
        document = read_document(path)
        yield from _numbered(_listed(iter(document)) if isinstance(document, list) else [(document, True)], True)
        return
    try:
        with path.open("rb") as raw:
            if suffix in (".parquet", ".arrow") or raw.peek().startswith(b"PAR1"):
                yield from _arrow_rows(raw, label, is_parquet=suffix != ".arrow")
                return
            is_table = suffix in (".csv", ".tsv")
            binary = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(b"\x1f\x8b") else raw
            if b"\0" in binary.peek(100)[:100]:
                raise InvalidInputError(f"{label} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
            file = io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape", "" if is_table else None)
            yield from _csv_rows(file, label) if is_table else _json_rows(file, label, suffix in (".jsonl", ".ndjson"))
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or summarize(error)
        raise InvalidInputError(f"Cannot read {label}: {cause}. Check the path and the file.") from error


def _too_long(label: str) -> InvalidInputError:
    return InvalidInputError(f"A row of {label} is over {MAX_FILE_BYTES >> 20} MiB. Is it the right file?")


def _lines(file: TextIO, label: str) -> Iterator[str]:
    while line := file.readline(MAX_FILE_BYTES):
        if len(line) == MAX_FILE_BYTES:
            raise _too_long(label)
        yield line


def _json_rows(file: TextIO, label: str, is_named_lines: bool) -> Iterator[DatasetRow]:
    head = file.read(CHUNK_CHARS)
    if not (start := head.strip()).startswith(("{", "[")):
        cause = f"starts with {start[:20].splitlines()[0]!r}" if start else "is empty"
        raise InvalidInputError(f"{label} is not JSON: it {cause}. Put a row on each line, or name a CSV file .csv.")
    if not _is_json_lines(start, is_named_lines, is_whole=len(head) < CHUNK_CHARS):
        yield from _numbered(_JsonStream(head, file, label).values(), not is_named_lines)
        return
    rest = _lines(file, label)
    for number, line in enumerate(chain(io.StringIO(head + next(rest, "")), rest), 1):
        try:
            if not line.isspace():
                yield DatasetRow(number, json.loads(line), "line")
        except (ValueError, RecursionError) as error:
            # Without the text at the fault, so that rows with one cause are reported together.
            cause = getattr(error, "msg", None) or summarize(error)
            yield DatasetRow(number, InvalidInputError(f"It is not one line of JSON: {cause}."), "line")


def _is_json_lines(start: str, is_named_lines: bool, *, is_whole: bool) -> bool:
    """Whether the content is JSON Lines. The file's name decides only for one line, or when the first are broken."""
    first, *later = re.split(r"\n\s*", start, maxsplit=2)
    with suppress(ValueError, RecursionError):
        if start[0] == "[" and not is_message(_DECODER.raw_decode(start[1:].lstrip())[0]):
            return False
    try:
        return _DECODER.raw_decode(start)[1] == len(first.rstrip()) and (bool(later) or is_named_lines)
    except (ValueError, RecursionError) as error:
        if getattr(error, "lineno", 1) > 3 or not (later or is_whole):
            return False
    return is_named_lines or (bool(later) and isinstance(decode_cell(later[0]), dict))


def _listed(items: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
    """A list's rows, or the list itself if it holds messages. Each comes with whether it is the whole list."""
    for first in items:
        if is_message(first):
            yield [first, *items], True
        else:
            yield from ((item, False) for item in chain([first], items))


def _numbered(values: Iterable[tuple[Any, bool]], may_be_one: bool) -> Iterator[DatasetRow]:
    ahead = list(islice(values := iter(values), 2))
    is_one = may_be_one and len(ahead) == 1 and ahead[0][1]
    if len(ahead) == 1 and ahead[0][1] and (rows := _rows_in(ahead[0][0])):
        ahead, is_one = [(row, False) for row in rows], False
    for number, (value, _) in enumerate(chain(ahead, values), 1):
        yield DatasetRow(number, value, "file" if is_one else "row")


def _rows_in(document: Any) -> list[Any]:
    """The rows of a set that is one object: by column, as pandas saves it, or under a key such as `data`."""
    if not isinstance(document, dict):
        return []
    columns = list(document.values())
    if all(isinstance(one, dict) and one.keys() == columns[0].keys() and "".join(one).isdigit() for one in columns):
        columns = [[column[index] for index in columns[0]] for column in columns]
    lists = [one for one in columns if isinstance(one, list) and one]
    if any(is_message(one[0]) for one in lists):
        return []
    if (
        len(lists) == len(columns)
        and len(set(map(len, lists))) == 1
        and not any(isinstance(one[0], dict) for one in lists)
    ):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*lists, strict=True)]
    is_wrapped = len(lists) == 1 and isinstance(lists[0][0], dict) and document.keys().isdisjoint(_CHAT_KEYS)
    return lists[0] if is_wrapped and any(key.lower() in _CHAT_KEYS for key in lists[0][0]) else []


class _JsonStream:
    """Decodes consecutive JSON values, and the items of lists, without holding the whole file."""

    def __init__(self, head: str, file: TextIO, label: str) -> None:
        self._text, self._file, self._label = head, file, label
        self._position = self._lines_before = 0

    def values(self) -> Iterator[tuple[Any, bool]]:
        try:
            while character := self._peek():
                yield from _listed(self._items()) if character == "[" else [(self._value(), True)]
        except (ValueError, RecursionError) as error:
            where = f", at line {self._lines_before + error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise InvalidInputError(f"{self._label} is not valid JSON{where}: {json_fault(error)}. Fix it.") from error

    def _items(self) -> Iterator[Any]:
        self._position += 1
        following = "]" if self._peek() == "]" else ","
        while following == ",":
            yield self._value()
            if (following := self._peek()) not in (",", "]"):
                raise json.JSONDecodeError("Expecting ',' or ']'", self._text, self._position)
            self._position += following == ","
        self._position += 1

    def _peek(self) -> str:
        while True:
            blank = _BLANK.match(self._text, self._position)
            self._position = blank.end() if blank else self._position
            if self._position < len(self._text) or not self._read_on():
                return self._text[self._position : self._position + 1]

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, self._position = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - len("-Infinity") - 1
                if not (may_be_cut and self._read_on()):
                    raise
            else:
                return value

    def _read_on(self) -> bool:
        if (held := len(self._text) - self._position) >= MAX_FILE_BYTES:
            raise _too_long(self._label)
        if more := self._file.read(max(held, CHUNK_CHARS)):
            self._lines_before += self._text.count("\n", 0, self._position)
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)


def _csv_rows(file: TextIO, label: str) -> Iterator[DatasetRow]:
    csv.field_size_limit(MAX_FILE_BYTES)
    lines = _lines(file, label)
    heading = next((line for line in lines if not _BEFORE_HEADER.fullmatch(line)), "")
    separator = max("\x1f,;\t|", key=heading.count)  # the first is for a single column, and is in no text
    is_spaced = heading.count(f"{separator} ") == heading.count(separator) > 0
    reader = csv.reader(chain([heading], lines), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    number = 0
    try:
        names = next(reader, [])
        if twice := next((name for name in names if name and names.count(name) > 1), None):
            raise InvalidInputError(f"{label} has two columns named {twice[:40]!r}. Rename one.")
        for number, cells in enumerate(filter(None, reader), 1):
            if any(cells[len(names) :]):
                cause = "It has more cells than the header. Put quotes around text that holds the separator."
                yield DatasetRow(number, InvalidInputError(cause), "row")
            elif any(map(str.strip, cells)):
                yield DatasetRow(number, dict(zip(names, chain(cells, [None] * len(names)), strict=False)), "row")
    except csv.Error as error:
        raise InvalidInputError(
            f"{label} is not valid CSV, at row {number + 1}: {summarize(error)}. "
            "Put the header on the first line, and double each quote inside a cell."
        ) from error


def _arrow_rows(file: io.BufferedReader, label: str, *, is_parquet: bool) -> Iterator[DatasetRow]:
    try:
        import pyarrow  # type: ignore[import-untyped]
        import pyarrow.parquet  # type: ignore[import-untyped]
    except ImportError as error:
        raise InvalidInputError(
            f"Reading {label} needs pyarrow. Install Chatplate with its parquet extra "
            "(in a checkout: pip install '.[parquet]')."
        ) from error
    try:
        if is_parquet:  # with a buffer, or a whole row group would be held
            table = pyarrow.parquet.ParquetFile(file, buffer_size=CHUNK_CHARS, pre_buffer=False)
            batches = table.iter_batches(256, use_threads=False)
        else:
            file.seek(8 * file.peek().startswith(b"ARROW1"))  # Arrow's file format is its stream after a magic number
            batches = pyarrow.ipc.open_stream(file)
        number = 0
        for batch in batches:
            readers = {field.name: _arrow_reader(field.type) for field in batch.schema}
            for row in batch.to_pylist():
                yield DatasetRow(number := number + 1, {key: readers[key](value) for key, value in row.items()}, "row")
    except (pyarrow.ArrowException, ValueError, RecursionError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise InvalidInputError(f"{label} is not a whole {kind} file ({summarize(error)}). Save it again.") from error


def _arrow_reader(kind: Any) -> Callable[[Any], Any]:
    """Returns a converter from an Arrow type to JSON. It drops a struct's nulls, which are keys that the row lacked."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda value: value and json.loads(value)
    if types.is_struct(kind):
        fields = {field.name: _arrow_reader(field.type) for field in kind}
        return lambda value: value and {key: fields[key](one) for key, one in value.items() if one is not None}
    if types.is_map(kind):
        item = _arrow_reader(kind.item_type)
        return lambda value: None if value is None else {key: item(one) for key, one in value}
    if types.is_nested(kind) and hasattr(kind, "value_type"):
        item = _arrow_reader(kind.value_type)
        return lambda value: value and list(map(item, value))
    return lambda value: value
