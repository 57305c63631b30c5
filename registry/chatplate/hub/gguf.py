"""Reads and replaces a GGUF file's metadata. The gguf package takes seconds over a vocabulary."""

import mmap
import shutil
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from chatplate.errors import InvalidInputError

MAX_ITEMS = 4_000_000
MAX_STRING_BYTES = 64 * 2**20
TEMPLATE_KEY = "tokenizer.chat_template"
_UINT32, _STRING, _ARRAY = 4, 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

Value = str | int | list[str]  # those that can be written


class _HeaderReader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._position, self._room = data, 0, MAX_ITEMS
        magic, self._version, self._tensors = self._unpack("4sIQ")
        if magic != b"GGUF" or self._version not in (2, 3):
            raise ValueError("it is not little-endian GGUF of version 2 or 3")
        self.metadata: dict[str, Any] = {}
        self._places: dict[str, slice] = {}
        for _ in range(self._count()):
            start, key = self._position, self._string()
            self.metadata[key] = self._value(*self._unpack("I"))
            self._places[key] = slice(start, self._position)

    def header_with(self, changes: Mapping[str, Value]) -> tuple[bytes, int]:
        """Returns the file's header with these values set, and the offset of the original's tensor data."""
        entries = {key: self._data[place] for key, place in self._places.items()}
        entries |= {key: _packed(key) + _typed(value) for key, value in changes.items()}
        table_start, last_offset = self._position, 0
        for _ in range(self._tensors):
            self._string()
            last_offset = max(last_offset, self._unpack(f"{self._unpack('I')[0]}QIQ")[-1])  # shape, type, offset
        counts = struct.pack("<4sIQQ", b"GGUF", self._version, self._tensors, len(entries))
        header = b"".join([counts, *entries.values(), self._data[table_start : self._position]])
        alignment = self.metadata.get("general.alignment", 32)
        if not (isinstance(alignment, int) and 0 < alignment <= MAX_STRING_BYTES):
            raise ValueError("its general.alignment is unusable")
        data_start = self._position + -self._position % alignment
        if self._tensors and data_start + last_offset >= len(self._data):
            raise ValueError("it is cut short")
        # The tensors' offsets count from the start of the data, so they stay right.
        return header + bytes(-len(header) % alignment), data_start

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self._data, self._position)
        self._position += struct.calcsize("<" + layout)
        return values

    def _count(self) -> int:
        count: int = self._unpack("Q")[0]
        self._room -= count
        if self._room < 0:
            raise ValueError(f"it has over {MAX_ITEMS:,} items")
        return count

    def _string(self) -> str:
        start = self._position + 8
        self._position = start + int.from_bytes(self._data[start - 8 : start], "little")
        if self._position > min(len(self._data), start + MAX_STRING_BYTES):
            raise ValueError("it is cut short")
        return self._data[start : self._position].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._string() if kind == _STRING else self._unpack(_NUMBERS[kind])[0]
        [kind], count = self._unpack("I"), self._count()
        if kind in _NUMBERS:
            return self._unpack(f"{count}{_NUMBERS[kind]}")
        return [self._value(kind) for _ in range(count)]


def _packed(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _typed(value: Value) -> bytes:
    if isinstance(value, int):
        return struct.pack("<II", _UINT32, value)
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _packed(value)
    return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_packed, value))


@contextmanager
def _reading(path: Path) -> Iterator[_HeaderReader]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield _HeaderReader(data)
    except (OSError, ValueError, KeyError, struct.error, RecursionError) as error:
        raise InvalidInputError(
            f"Cannot read the metadata of {path}: {error}. Check that the file is whole."
        ) from error


def is_gguf(file: str | Path) -> bool:
    return str(file).lower().endswith(".gguf")


def is_language_model(file: str) -> bool:
    """Whether a file's name is that of a GGUF model. An image encoder and an importance matrix are GGUF files too."""
    return is_gguf(file) and "mmproj" not in file and "imatrix.gguf" not in file


def read_metadata(path: Path) -> dict[str, Any]:
    with _reading(path) as reader:
        return reader.metadata


def write_copy(path: Path, changes: Mapping[str, Value], output: BinaryIO) -> None:
    """Copies the file with these keys set. Every other key, and the tensors, are copied byte for byte."""
    with _reading(path) as reader:
        header, data_start = reader.header_with(changes)
    output.write(header)
    with path.open("rb") as original:
        original.seek(data_start)
        shutil.copyfileobj(original, output, 2**20)


def templates_in(metadata: dict[str, Any]) -> dict[str, str]:
    return {
        key.removeprefix(TEMPLATE_KEY).removeprefix(".") or "default": value
        for key, value in metadata.items()
        if key.startswith(TEMPLATE_KEY) and isinstance(value, str) and value.strip()
    }
