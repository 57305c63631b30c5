"""A schema's regular expressions, in JSON Schema's dialect (ECMA-262) or Python's, matched within a budget."""

import re
from contextlib import suppress
from functools import lru_cache

import regex

from chatplate.budget import Budget

_COPY_CHARACTERS = 40  # what each copy of a repeated item is charged: compiled, it takes some 400 bytes
_ITEM = re.compile(r"\\[pPuN]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\{(\d+)(,\d*)?\}|.", re.DOTALL)
_ECMA_ONLY = re.compile(r"\\k<(\w+)>|\\u\{([0-9a-fA-F]{1,6})\}|\\c([A-Za-z])|\[\^?\]|\\.", re.DOTALL)


def matches(pattern: str, text: str, budget: Budget) -> bool:
    """Whether the pattern is found in the text. Raises ValueError if it is invalid, or takes too long."""
    try:
        return bool(_compile(pattern).search(text, timeout=budget.seconds_left()))
    except TimeoutError as error:
        raise budget.out_of_time() from error


def compiled_size(pattern: str) -> int:
    """Estimates a pattern's compiled size. Repeats are written out, so nested ones multiply."""
    groups, last = [0], 0
    for item in _ITEM.finditer(pattern):
        if item[0] == "(":
            groups.append(last := 0)
        elif item[0] == "+" or item[1]:
            more = last * (1 if item[0] == "+" else max(int(item[1]) - (item[2] is None), 0))
            groups[-1], last = groups[-1] + more, last + more
        else:
            last = groups.pop() if item[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups) * _COPY_CHARACTERS


@lru_cache(maxsize=64)
def _compile(pattern: str) -> "regex.Pattern[str]":
    Budget().spend(compiled_size(pattern))
    with suppress(regex.error):
        return regex.compile(pattern, cache_pattern=False)
    try:
        return regex.compile(_ECMA_ONLY.sub(_in_python, pattern), cache_pattern=False)
    except regex.error as error:
        raise ValueError(str(error).partition(" at position")[0]) from error


def _in_python(found: re.Match[str]) -> str:
    name, code_point, control = found.groups()
    if name:
        return f"(?P={name})"
    if code_point or control:
        return f"\\U{int(code_point, 16) if code_point else ord(control) % 32:08x}"
    return {"[^]": r"[\s\S]", "[]": "(?!)"}.get(found[0], found[0])
