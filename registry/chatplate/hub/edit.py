"""The edit that gives a checkpoint its template. A pull request and `infer --write` make the same one."""

import json
import re
from pathlib import Path

from chatplate.errors import InvalidInputError
from chatplate.files import replace_files
from chatplate.hub.checkpoint import TEMPLATE_FILE, TOKENIZER_CONFIG, Checkpoint

_KEY = "chat_template"
_BETWEEN_VALUES = re.compile(r"[\s,:]*")


def files_with_template(checkpoint: Checkpoint, source: str) -> dict[str, bytes]:
    """Both copies: old transformers and llama.cpp read the key, and new transformers prefers the file."""
    if not checkpoint.has_tokenizer:
        raise InvalidInputError(
            f"{checkpoint.name} has no tokenizer to hold a template. Save its base model's tokenizer beside it."
        )
    exists = TOKENIZER_CONFIG in checkpoint.files
    config = checkpoint.path(TOKENIZER_CONFIG).read_bytes().decode() if exists else "{}\n"
    return {TEMPLATE_FILE: source.encode(), TOKENIZER_CONFIG: set_template_key(config, source).encode()}


def set_template_key(config: str, source: str) -> str:
    """Edits the text of a JSON object, so that every other byte stays as its owner wrote it."""
    value, decoder = json.dumps(source, ensure_ascii=False), json.JSONDecoder()
    opened = config.index("{") + 1
    end, old_value = opened, None
    while config[start := _next_value(config, end)] != "}":
        key, end = decoder.raw_decode(config, start)
        _, end = decoder.raw_decode(config, start := _next_value(config, end))
        if key == _KEY:
            old_value = (start, end)
    if old_value:
        return config[: old_value[0]] + value + config[old_value[1] :]
    member = f'"{_KEY}": {value}'
    if end == opened:
        return f"{config[:opened]}\n  {member}\n{config[start:]}"
    indent = config[opened : _next_value(config, opened)] or " "
    return f"{config[:end]},{indent}{member}{config[end:]}"


def _next_value(text: str, position: int) -> int:
    between = _BETWEEN_VALUES.match(text, position)
    assert between
    return between.end()


def write_template(checkpoint: Checkpoint, source: str) -> list[Path]:
    """Edits a local folder."""
    files = {checkpoint.path(name): data for name, data in files_with_template(checkpoint, source).items()}
    replace_files(files)
    return list(files)


def replace_template(config: str, old: str, new: str) -> str:
    """In the text of a JSON file, whether it holds one template or several by name."""

    def swap(string: re.Match[str]) -> str:
        return json.dumps(new, ensure_ascii=False) if json.loads(string[0]) == old else string[0]

    return re.sub(r'"(?:[^"\\]|\\.)*+"', swap, config)
