"""Edits to the text of a JSON file that leave its layout alone."""

import json
import re

_BETWEEN_VALUES = re.compile(r"[\s,:]*")


def set_key(config: str, name: str, value: object) -> str:
    """Edits the text of a JSON object, so that every other byte stays as its owner wrote it."""
    written, opened = json.dumps(value, ensure_ascii=False), config.index("{") + 1
    spans = value_spans(config, opened - 1)
    if old_span := spans.get(name):
        return config[: old_span.start] + (_extended(config[old_span], value) or written) + config[old_span.stop :]
    member = f'"{name}": {written}'
    if not spans:
        return f"{config[:opened]}\n  {member}\n{config[opened:].lstrip()}"
    return _appended(config, opened, max(span.stop for span in spans.values()), [member])


def value_spans(text: str, start: int) -> dict[str | int, slice]:
    """Where each value lies in the object or list that starts here, by its key or index."""
    spans: dict[str | int, slice] = {}
    decode, at = json.JSONDecoder().raw_decode, _next_value(text, start + 1)
    while text[start] in "[{" and text[at] not in "]}":
        key, at = decode(text, at) if text[start] == "{" else (len(spans), at)
        spans[key] = slice(at := _next_value(text, at), decode(text, at)[1])
        at = _next_value(text, spans[key].stop)
    return spans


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
