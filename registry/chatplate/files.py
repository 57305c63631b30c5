"""Reading the files that people hand us, with errors that name the file."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

from chatplate.errors import InvalidInputError, summarize

MAX_FILE_BYTES = 64 * 2**20  # also of one line of a training set
BOM = "\ufeff"


@contextmanager
def _reading(label: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInputError(f"Cannot read {label}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{label} is not UTF-8 text. Save it as UTF-8.") from error


def _read(path: Path, label: str | None, encoding: str, newline: str | None) -> str:
    with _reading(label or str(path)), path.open(encoding=encoding, newline=newline) as file:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InvalidInputError(f"{label or path} is over {MAX_FILE_BYTES >> 20} MiB. Is it the right file?")
        return file.read()


def read_text(path: Path, label: str | None = None) -> str:
    """`label` names the file in errors, where its path on this machine is not the reader's business."""
    return _read(path, label, "utf-8-sig", None)


def read_exactly(path: Path, label: str | None = None) -> str:
    """With its BOM and its own line ends."""
    return _read(path, label, "utf-8", "")


def read_lines(path: Path, errors: str = "strict") -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers, one at a time."""
    with _reading(str(path)), path.open(encoding="utf-8-sig", errors=errors) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_FILE_BYTES), ""), 1):
            if len(line) == MAX_FILE_BYTES:
                raise InvalidInputError(
                    f"Line {number} of {path} is over {MAX_FILE_BYTES >> 20} MiB. Put a row on each."
                )
            if not line.isspace():
                yield number, line


def json_fault(error: ValueError | RecursionError) -> str:
    """With the text at the fault, since Python's words for it do not show a comment, a fence or a last comma."""
    if not isinstance(error, json.JSONDecodeError):
        return summarize(error)
    near = " ".join(error.doc[max(error.pos - 20, 0) : error.pos + 20].split())
    return f"{error.msg.removesuffix(' at')} near {near!r}" if error.doc.strip() else "it is empty"


def read_json(path: Path, label: str | None = None) -> Any:
    try:
        return json.loads(read_text(path, label))
    except (ValueError, RecursionError) as error:
        where = f", at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InvalidInputError(
            f"{label or path} is not valid JSON{where}: {json_fault(error)}. Mend it and try again."
        ) from error


def read_document(path: Path) -> Any:
    """JSON, or YAML that holds only what JSON can."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return read_json(path)
    from chatplate.plain_yaml import load_yaml

    try:
        return load_yaml(read_text(path))
    except ValueError as error:
        raise InvalidInputError(f"{path} is not valid YAML: {summarize(error)}. Mend it and try again.") from error


class Rows(NamedTuple):
    unit: Literal["line", "row"]  # what the numbers count
    texts: Iterator[tuple[int, str]]


def read_rows(path: Path, is_row: Callable[[list[Any]], bool] = lambda _: False) -> Rows:
    """JSON Lines, which stream, or one JSON list, whatever the file's name. Each row is left to be parsed alone.

    `is_row` tells a list that is one row from a list of rows. Bytes that are not UTF-8 come as lone surrogates.
    """
    lines = read_lines(path, "surrogateescape")
    if (first := next(lines, None)) is None:
        raise InvalidInputError(f"{path} is empty. Put a row of JSON on each line.")
    start = first[1].strip()
    if not start.startswith(("{", "[")):
        raise InvalidInputError(
            f"{path} is not JSON in UTF-8: it starts with {start[:20]!r}. Save it so, with a row on each line."
        )
    with suppress(ValueError, RecursionError):
        if start.startswith("{") or is_row(json.loads(start)):
            return Rows("line", chain([first], lines))
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InvalidInputError(f"{path} is a JSON list of over {MAX_FILE_BYTES >> 20} MiB. Put a row on each line.")
    if not (document := read_json(path)):
        raise InvalidInputError(f"{path} is an empty list. Add its rows.")
    return Rows("row", enumerate(map(json.dumps, [document] if is_row(document) else document), 1))


def replace_files(files: Mapping[Path, bytes]) -> None:
    """All are written before any is put in place. None is written through: it may be a link into a cache."""
    drafts = {path: path.parent / f".{path.name}.new" for path in files}
    try:
        for path, draft in drafts.items():
            draft.write_bytes(files[path])
            if path.is_file() and not path.is_symlink():
                shutil.copymode(path, draft)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        for draft in filter(Path.is_file, drafts.values()):
            draft.unlink()
        folder = next(iter(files)).parent
        raise InvalidInputError(
            f"Cannot write in {folder}: {error.strerror}. Check its permissions and free space."
        ) from error
