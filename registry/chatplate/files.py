"""Reading the files that people hand us, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from chatplate.errors import InvalidInputError

MAX_FILE_BYTES = 32 * 2**20


def read_text(path: Path, label: str | None = None) -> str:
    """`label` names the file in errors, where its path on this machine is not the reader's business."""
    label = label or str(path)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InvalidInputError(f"{label} is over {MAX_FILE_BYTES >> 20} MiB. Is it the right file?")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidInputError(f"Cannot read {label}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{label} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: Path, label: str | None = None) -> Any:
    try:
        return json.loads(read_text(path, label))
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{label or path} is not valid JSON: {error}. Mend it and try again.") from error
