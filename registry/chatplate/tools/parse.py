"""Reads a model's reply: its reasoning, its text, and the calls that it makes."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from chatplate.chat.formats import DELIMITER
from chatplate.tools.call_format import ARGUMENTS, ID, INDEX, NAME, SLOT, CallFormat, Pairs, units
from chatplate.tools.calls import Completion, ToolCall
from chatplate.tools.notation import read_json_value, read_value, skip_blanks, unquote

if TYPE_CHECKING:  # it brings jsonschema, which would slow a lookup's start by a quarter
    from chatplate.tools.schemas import Tool

SLOT_PATTERNS = {NAME: r"[\w.:/-]+", ID: r"[\w.:-]{1,64}", INDEX: r"\d{1,3}"}
KEY_PATTERN = r"[^\s<>=:,(){}\[\]\"']+(?: [^\s<>=:,(){}\[\]\"']+)*"
_JSON_PUNCTUATION = "{}[],:"
_WRAPPINGS = ("[", "```json", "```", "<tool_call>")  # what models put before a bare JSON call


def read_reply(
    text: str, tools: Sequence[Tool], call_format: CallFormat, *, finished: bool = True, in_reasoning: bool = False
) -> Completion:
    """Parses a reply that has no stop token. An invalid or cut-off call is never returned as a call."""
    reasoning, text, is_closed = _split_reasoning(text, call_format, in_reasoning)
    found = _opening_pattern(call_format.trigger)
    start = (found.match if call_format.trigger_starts_reply else found.search)(text) if tools else None
    if start is None or (not call_format.trigger and text.lstrip().startswith(call_format.text[0])):
        reason = "stop" if finished and is_closed else "length"
        return Completion(reasoning=reasoning, content=_plain_text(text, call_format), finish_reason=reason)
    try:
        calls, after = read_calls(text[start.start() :], call_format, tools)
        fault = next(filter(None, (_fault(call, tools) for call in calls)), None)
    except (ValueError, RecursionError) as error:
        fault = f"the call is malformed: {getattr(error, 'msg', error)}"
    if fault and not finished:
        return Completion(reasoning=reasoning, content=text, finish_reason="length", error="the call was cut off")
    if fault:
        return Completion(reasoning=reasoning, content=text, finish_reason="invalid_call", error=fault)
    before = _plain_text(text[: start.start()], call_format)
    for wrapping in _WRAPPINGS:
        before = before.removesuffix(wrapping).rstrip()
    after = "" if after.strip("]` \n") in ("", "</tool_call>") else _plain_text(after, call_format)
    return Completion(
        reasoning=reasoning,
        content="\n".join(filter(None, (before, after))) or None,
        tool_calls=calls,
        finish_reason="tool_calls",
    )


def _split_reasoning(text: str, call_format: CallFormat, in_reasoning: bool) -> tuple[str | None, str, bool]:
    if not call_format.reasoning:
        return None, text, True
    opener, closer = (delimiter.strip() for delimiter in call_format.reasoning)
    if not (in_reasoning or text.lstrip().startswith((opener, closer))):
        return None, text, True
    thought, closed, rest = text.lstrip().removeprefix(opener).partition(closer)
    return thought.strip() or None, rest, bool(closed)


def _plain_text(text: str, call_format: CallFormat) -> str:
    before, after = (delimiter.strip() for delimiter in call_format.text)
    return text.strip().removeprefix(before).removesuffix(after).strip()


def _fault(call: ToolCall, tools: Sequence[Tool]) -> str | None:
    tool = next((tool for tool in tools if tool.name == call.name), None)
    return tool.fault_in(call.arguments) if tool else f"no tool is named {call.name!r}"


def loose_pattern(text: str) -> str:
    """A format's text as a pattern, in which blank space may vary. Its slots are left in place."""
    return re.sub(r"(?:\\s\*){2,}", r"\\s*", "".join(map(_loose_unit, units(text))))


def _loose_unit(unit: str) -> str:
    if unit.isspace():
        return r"\s*"
    if unit in _JSON_PUNCTUATION:
        return rf"\s*\{unit}\s*"
    return unit if SLOT.fullmatch(unit) else re.escape(unit)


@lru_cache(maxsize=256)
def _opening_pattern(trigger: str) -> re.Pattern[str]:
    return re.compile(loose_pattern(trigger).removeprefix(r"\s*") if len(trigger) > 3 else r"\s*" + re.escape(trigger))


@lru_cache(maxsize=1024)
def _pattern(text: str) -> re.Pattern[str]:
    """Compiles a piece of a format, with a group for each slot."""
    return re.compile(
        r"\s*" + SLOT.sub(lambda slot: f"({SLOT_PATTERNS[slot[0]]})", loose_pattern(text)).removeprefix(r"\s*")
    )


def read_calls(text: str, call_format: CallFormat, tools: Sequence[Tool]) -> tuple[list[ToolCall], str]:
    """The calls that a text starts with, and what follows them. Raises ValueError if it departs from the format."""
    before, _, after = call_format.call.partition(ARGUMENTS)
    schemas, calls, position = {tool.name: tool for tool in tools}, [], 0
    slots: dict[str, str] = {}

    def take(piece: str) -> bool:
        nonlocal position
        if match := _pattern(piece).match(text, position):
            position = match.end()
            slots.update(zip(SLOT.findall(piece), match.groups(), strict=True))
        return bool(match)

    has_call = take(call_format.opening + before)
    while has_call:
        if call_format.pairs:
            arguments, position = _read_pairs(text, position, call_format, schemas.get(slots.get(NAME, "")))
        else:
            arguments, position = read_json_value(text, position)
        if not isinstance(arguments, dict) or not take(after):
            raise ValueError("its arguments are not an object")
        calls.append(ToolCall(name=slots.pop(NAME), arguments=arguments, id=slots.pop(ID, None)))
        has_call = call_format.separator is not None and take(call_format.separator + before)
    if not calls or not take(call_format.closing):
        raise ValueError("it is not opened or closed as the template writes one")
    after = text[position:]
    if not call_format.trigger_starts_reply and (rest := _opening_pattern(call_format.trigger).search(after)):
        more, last = read_calls(after[rest.start() :], call_format, tools)
        calls, after = calls + more, after[: rest.start()].strip(", \n") + last
    if call_format.pairs and len(ending := string_endings(call_format)[0]) > 2 and ending in after:
        raise ValueError(f"an argument holds {ending}, so where it ends is unclear")
    json.dumps([call.arguments for call in calls], ensure_ascii=False).encode()  # an escape can make a lone surrogate
    return calls, after


def string_endings(call_format: CallFormat) -> list[str]:
    """The texts that end an unescaped string argument, and that it therefore cannot hold."""
    pairs = call_format.pairs
    assert pairs
    if len(closer := pairs.text[1].strip()) > 1:
        return [(DELIMITER.match(closer) or [closer])[0]]
    following = pairs.trail + call_format.call.partition(ARGUMENTS)[2] + call_format.closing
    return [pairs.text[1] + text[:1] for text in (pairs.joiner, following)]


def _read_pairs(text: str, position: int, call_format: CallFormat, tool: Tool | None) -> tuple[dict[str, Any], int]:
    pairs, arguments = call_format.pairs, dict[str, Any]()
    assert pairs
    middles = "|".join(re.escape(one) for one in sorted({pairs.text[0], pairs.other[0]}, key=len, reverse=True))
    while key := re.compile(
        rf"\s*{loose_pattern(pairs.joiner if arguments else pairs.lead)}({KEY_PATTERN})({middles})"
    ).match(text, position):
        if key[1] in arguments:
            raise ValueError(f"the argument {key[1]} is repeated")
        is_text, is_other = key[2] == pairs.text[0], key[2] == pairs.other[0]
        if is_text:
            value, position = _read_string(text, key.end(), call_format, pairs)
            value = _typed(value, tool, key[1], call_format) if is_other else value
        else:
            value, position = read_value(text, key.end(), call_format.notation)
            position = _take(pairs.other[1], text, position)
        arguments[key[1]] = value
    return arguments, _take(pairs.trail if arguments else pairs.empty, text, position)


def _take(piece: str, text: str, position: int) -> int:
    if match := _pattern(piece).match(text, position):
        return match.end()
    raise ValueError(f"{piece.strip()!r} is missing")


def _read_string(text: str, start: int, call_format: CallFormat, pairs: Pairs) -> tuple[Any, int]:
    closer = pairs.text[1]
    if pairs.escapes_text:
        quoted = re.compile(rf"(?:[^{closer[0]}\\]|\\.)*+", re.DOTALL).match(text, start)
        assert quoted
        return unquote(closer[0] + quoted[0] + closer[0]), _take(closer, text, quoted.end())
    end = min((found for ending in string_endings(call_format) if (found := text.find(ending, start)) >= 0), default=-1)
    if end < 0:
        raise ValueError(f"{closer.strip()!r} is missing")
    padding = closer[: skip_blanks(closer, 0)] if closer.strip() else ""
    return text[start:end].removesuffix(padding), _take(closer, text, end)


def _typed(written: str, tool: Tool | None, key: str, call_format: CallFormat) -> Any:
    """Types an unquoted value by its schema, which alone tells 7 from "7"."""
    with suppress(ValueError):
        value, end = read_value(written, 0, call_format.notation)
        is_whole = not written[end:].strip() and not isinstance(value, str)
        if is_whole and (tool is None or tool.accepts(key, value) or not tool.accepts(key, written)):
            return value
    return written
