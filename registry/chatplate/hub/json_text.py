"""Edits to the text of a JSON file that leave its layout alone."""

import json
import re

_BETWEEN_VALUES = re.compile(r"[\s,:]*")


def set_key(config: str, name: str, value: object) -> str:
    """Edits the text of a JSON object, so that every other byte stays as its owner wrote it."""
    written, decoder = json.dumps(value, ensure_ascii=False), json.JSONDecoder()
    opened = config.index("{") + 1
    end, old_span = opened, None
    while config[start := _next_value(config, end)] != "}":
        key, end = decoder.raw_decode(config, start)
        _, end = decoder.raw_decode(config, start := _next_value(config, end))
        if key == name:
            old_span = slice(start, end)
    if old_span:
        return config[: old_span.start] + (_extended(config[old_span], value) or written) + config[old_span.stop :]
    member = f'"{name}": {written}'
    if end == opened:
        return f"{config[:opened]}\n  {member}\n{config[start:]}"
    return _appended(config, opened, end, [member])


def _extended(old_text: str, new: object) -> str | None:
    """The text of a list with new items appended in its layout. None unless the new list starts with the old."""
    old = json.loads(old_text)
    if not (old and isinstance(old, list) and isinstance(new, list) and new[: len(old)] == old):
        return None
    return _appended(old_text, 1, len(old_text[:-1].rstrip()), [json.dumps(item) for item in new[len(old) :]])


def _appended(text: str, opened: int, end: int, items: list[str]) -> str:
    indent = text[opened : _next_value(text, opened)] or " "
    return text[:end] + "".join(f",{indent}{item}" for item in items) + text[end:]


def _next_value(text: str, position: int) -> int:
    between = _BETWEEN_VALUES.match(text, position)
    assert between
    return between.end()
