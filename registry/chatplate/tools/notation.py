"""Reads values that are spelled almost as JSON: with other quotes, bare keys, or Python's constants."""

import ast
import json
import re
import warnings
from typing import Any

from chatplate.tools.call_format import Notation

MAX_DEPTH = 100
_BLANK = re.compile(r"\s*")
_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?")
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_BARE_KEY = re.compile(r"[^\s:,{}\[\]]+")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_CONSTANT = re.compile("|".join(_CONSTANTS))


def skip_blanks(text: str, position: int) -> int:
    blank = _BLANK.match(text, position)
    return blank.end() if blank else position


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _finite(number: str) -> float:
    if abs(value := float(number)) == float("inf"):
        _refuse(number)
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return members


_JSON = json.JSONDecoder(parse_constant=_refuse, parse_float=_finite, object_pairs_hook=_without_repeats)


def read_json_value(text: str, position: int) -> tuple[Any, int]:
    return _JSON.raw_decode(text, skip_blanks(text, position))


def read_value(text: str, position: int, notation: Notation, depth: int = 0) -> tuple[Any, int]:
    """The value that starts here, and where it ends. Raises ValueError if there is none."""
    position = skip_blanks(text, position)
    if depth > MAX_DEPTH:
        raise ValueError("it nests too deeply")
    if not notation.escapes and text.startswith(notation.quote, position):
        end = text.index(notation.quote, start := position + len(notation.quote))
        return text[start:end], end + len(notation.quote)
    if quoted := _QUOTED.match(text, position):
        return unquote(quoted[0]), quoted.end()
    if _NUMBER.match(text, position):
        return read_json_value(text, position)
    if constant := _CONSTANT.match(text, position):
        return _CONSTANTS[constant[0]], constant.end()
    if text.startswith(("[", "{"), position):
        return _read_items(text, position, notation, depth + 1)
    raise ValueError("a value is missing")


def unquote(quoted: str) -> str:
    try:
        return str(json.loads(quoted))
    except ValueError:
        try:
            with warnings.catch_warnings(action="error"):
                return str(ast.literal_eval(quoted))
        except SyntaxError as error:
            raise ValueError("a string has a bad escape") from error


def _read_items(text: str, position: int, notation: Notation, depth: int) -> tuple[Any, int]:
    is_object, items = text[position] == "{", list[Any]()
    position = skip_blanks(text, position + 1)
    while not text.startswith("}" if is_object else "]", position):
        if items:
            position = _after(",", text, position)
        key: object = None
        if is_object:
            is_quoted = notation.quotes_keys or text.startswith(notation.quote, position)
            bare = None if is_quoted else _BARE_KEY.match(text, position)
            key, position = (bare[0], bare.end()) if bare else read_value(text, position, notation, depth)
            position = _after(":", text, position)
        value, position = read_value(text, position, notation, depth)
        items.append((str(key), value) if is_object else value)
        position = skip_blanks(text, position)
    return _without_repeats(items) if is_object else items, position + 1


def _after(punctuation: str, text: str, position: int) -> int:
    if not text.startswith(punctuation, position := skip_blanks(text, position)):
        raise ValueError(f"{punctuation!r} is missing")
    return skip_blanks(text, position + 1)
