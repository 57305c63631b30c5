"""Reading the files that people hand us, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from chatplate.errors import InvalidInputError

MAX_FILE_BYTES = 32 * 2**20


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InvalidInputError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB. Is it the right file?")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{where} is not valid JSON: {error}. Mend it and try again.") from error


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), str(path))
