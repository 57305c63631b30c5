"""A GGUF file's metadata. The gguf package takes seconds over a vocabulary, and needs the tensors to be whole."""

import mmap
import struct
from pathlib import Path
from typing import Any

from chatplate.errors import InvalidInputError

MAX_ITEMS = 4_000_000
MAX_STRING_BYTES = 64 * 2**20
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._position, self._room = data, 0, MAX_ITEMS

    def metadata(self) -> dict[str, Any]:
        magic, version, _tensors = self._unpack("4sIQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it is not little-endian GGUF of version 2 or 3")
        return {self._string(): self._value(*self._unpack("I")) for _ in range(self._count())}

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


def read_metadata(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Reader(data).metadata()
    except (OSError, ValueError, KeyError, struct.error, RecursionError) as error:
        raise InvalidInputError(
            f"Cannot read the metadata of {path}: {error}. Check that the file is whole."
        ) from error


def templates_in(metadata: dict[str, Any]) -> dict[str, str]:
    return {
        key.removeprefix("tokenizer.chat_template").removeprefix(".") or "default": value
        for key, value in metadata.items()
        if key.startswith("tokenizer.chat_template") and isinstance(value, str) and value.strip()
    }
