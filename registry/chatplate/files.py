"""Reading and replacing people's files, with errors that name the file."""

import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from chatplate.errors import InvalidInputError, summarize

MAX_FILE_BYTES = 64 * 2**20  # also of one line
BOM = "\ufeff"

Content = bytes | Callable[[BinaryIO], object]  # a function writes what is too large for memory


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
        text = file.read()
    if "\0" in text:
        raise InvalidInputError(
            f"{label or path} is not UTF-8 text: it holds NUL bytes, as UTF-16 does. Save it as UTF-8."
        )
    return text


def read_text(path: Path, label: str | None = None) -> str:
    """Reads UTF-8 text, less any BOM. `label` names the file in errors, in place of its path."""
    return _read(path, label, "utf-8-sig", None)


def read_exactly(path: Path, label: str | None = None) -> str:
    """Reads UTF-8 text, keeping its BOM and its line ends."""
    return _read(path, label, "utf-8", "")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers, one at a time."""
    with _reading(str(path)), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_FILE_BYTES), ""), 1):
            if len(line) == MAX_FILE_BYTES:
                raise InvalidInputError(
                    f"Line {number} of {path} is over {MAX_FILE_BYTES >> 20} MiB. Put a row on each."
                )
            if not line.isspace():
                yield number, line


def json_fault(error: ValueError | RecursionError) -> str:
    """Describes a JSON error with the text around it, which shows a comment, a fence or a trailing comma."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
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
            f"{label or path} is not valid JSON{where}: {json_fault(error)}. Fix it and try again."
        ) from error


def read_document(path: Path) -> Any:
    """Reads JSON, or YAML that holds only what JSON can."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return read_json(path)
    from chatplate.plain_yaml import load_yaml

    try:
        return load_yaml(read_text(path))
    except ValueError as error:
        raise InvalidInputError(f"{path} is not valid YAML: {summarize(error)}. Fix it and try again.") from error


def replace_files(files: Mapping[Path, Content], within: Path | None = None) -> None:
    """Writes all the files or none. Each keeps its mode and owner, and a read-only one is refused.

    A link stays a link, and its target is replaced. Give `within` for files that the user did not name, such as a
    checkpoint's: a link that leaves that folder is then refused, since whoever made the folder chose where it leads.
    """
    places = {_place(path, within): content for path, content in files.items()}
    with ExitStack() as cleanup, ExitStack() as undo:
        try:
            drafts = {}
            for place, content in places.items():
                if within and not place.parent.exists():
                    place.parent.mkdir()
                    undo.callback(place.parent.rmdir)
                drafts[place] = _unused_name(place)
                with drafts[place].open("xb") as draft:
                    undo.callback(drafts[place].unlink, missing_ok=True)
                    _copy_attributes(place, drafts[place])
                    draft.write(content) if isinstance(content, bytes) else content(draft)
                    draft.flush()
                    os.fsync(draft.fileno())
            for number, (place, written) in enumerate(drafts.items(), 1):
                if not os.path.lexists(place):
                    undo.callback(place.unlink, missing_ok=True)
                elif number < len(drafts):  # nothing can fail after the last, so it is replaced in one step
                    old = place.rename(_unused_name(place))
                    undo.callback(old.replace, place)
                    cleanup.callback(old.unlink, missing_ok=True)
                written.replace(place)
        except OSError as error:
            raise InvalidInputError(
                f"Cannot write {place}: {error.strerror}. Nothing was changed. "
                "Check the folder, its permissions and its free space."
            ) from error
        undo.pop_all()


def _place(path: Path, within: Path | None) -> Path:
    """Where the new content of `path` goes."""
    target = Path(os.path.realpath(path))
    # The Hub's cache shares a blob between snapshots, and names it by its hash. Such a link gives way to a file.
    is_cached = os.path.isfile(target) and path.is_symlink() and "blobs" in target.parts[-3:-1]
    place = Path(os.path.realpath(path.parent), path.name) if is_cached else target
    if within and not place.is_relative_to(os.path.realpath(within)):
        raise InvalidInputError(
            f"{path} is a link to {target}, outside {within}. Nothing was changed. Put a copy in the link's place."
        )
    if is_cached or not os.path.lexists(path):
        return place
    if not os.path.isfile(place):
        raise InvalidInputError(f"{path} is neither a file nor a link to one. Nothing was changed. Remove it.")
    if not (place.stat().st_mode & stat.S_IWUSR and os.access(place, os.W_OK)):  # access alone lets root through
        raise InvalidInputError(f"{path} is read-only. Nothing was changed. Make it writable, or work on a copy.")
    return place


def _unused_name(place: Path) -> Path:
    return place.with_name(f".chatplate-{os.urandom(8).hex()}")


def _copy_attributes(old: Path, new: Path) -> None:
    if old.is_symlink() or not old.exists():
        return
    if (old.stat().st_uid, old.stat().st_gid) != (new.stat().st_uid, new.stat().st_gid):
        try:
            os.chown(new, old.stat().st_uid, old.stat().st_gid)
        except PermissionError as error:
            raise InvalidInputError(
                f"{old} would lose its owner or group. Nothing was changed. Run this as its owner, or work on a copy."
            ) from error
    shutil.copystat(old, new)  # with its access lists; writing then renews the time
