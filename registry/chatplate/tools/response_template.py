"""A call format as a `response_template`, which transformers' `parse_response` reads."""

import re
from collections.abc import Sequence
from typing import Any

from chatplate.chat.formats import DELIMITER
from chatplate.tools.call_format import ARGUMENTS, NAME, SLOT, CallFormat, Notation
from chatplate.tools.parse import KEY_PATTERN, SLOT_PATTERNS, loose_pattern, string_endings


def response_template(call_format: CallFormat, stop_tokens: Sequence[str] = ()) -> dict[str, Any]:
    """Builds the `response_template`. Unlike our parser, it does not check a call against its schema."""
    stops = [re.escape(stop) for stop in dict.fromkeys([*stop_tokens, call_format.end]) if stop]
    text_delimiters = [re.escape(delimiter.strip()) for delimiter in call_format.text if delimiter.strip()]
    fields: dict[str, Any] = {"tool_calls": _calls(call_format), "content": {"repeats": True, "join": ""}}
    if ignored := [*stops, *text_delimiters]:
        fields["content"]["close_pattern"] = "|".join(ignored)
    anchor = call_format.header.rstrip()
    if call_format.reasoning:
        opener, closer = (delimiter.strip() for delimiter in call_format.reasoning)
        anchor = anchor.removesuffix(opener)  # a prompt may open the reasoning itself
        fields["reasoning_content"] = {"open": opener, "close": closer}
        fields["content"]["close_pattern"] = "|".join([*ignored, re.escape(closer)])
    return {"defaults": {"role": "assistant"}, "start_anchor": anchor.strip() or "\n", "fields": fields}


def _pattern(text: str) -> str:
    named = SLOT.sub(lambda slot: SLOT_PATTERNS[slot[0]] if slot[0] != NAME else NAME, loose_pattern(text))
    return named.replace(NAME, f"(?P<name>{SLOT_PATTERNS[NAME]})")


def _calls(call_format: CallFormat) -> dict[str, Any]:
    """The `tool_calls` field: a region for each call's arguments, which closes before the next call's separator."""
    if call_format.call == f"{NAME}({ARGUMENTS}" and call_format.opening.endswith("["):
        return _python_list(call_format)
    before, _, after = call_format.call.partition(ARGUMENTS)
    separator = call_format.separator
    openings = [call_format.opening.lstrip(), *([separator] if separator is not None else [])]
    opening = "|".join(_pattern(one + before) for one in openings)
    closing = _pattern(after + call_format.closing)
    if not DELIMITER.search(after + call_format.closing):  # JSON's own brackets close it, so only at the very end
        closing += r"(?=\s*(?:$|<[^<>\s]+>\s*$))"
    if separator is not None:
        next_call = _pattern(separator + before).replace("?P<name>", "?:")
        closing = f"{_pattern(after)}(?={next_call})|{closing}"
    field = {"open_pattern": opening, "close_pattern": closing, "repeats": True}
    return (
        field
        | _arguments(call_format)
        | {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}
    )


def _python_list(call_format: CallFormat) -> dict[str, Any]:
    opener, closer = (
        call_format.opening.strip().removesuffix("["),
        call_format.closing.partition("]")[2] or call_format.end,
    )
    return {
        "open_pattern": re.escape(opener) + r"\s*(?=\[[\w.-]+\()",
        "close_pattern": re.escape(closer) or "$",
        "content": "python-call-list",
        "transform_each": True,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
    }


def _json_dialect(notation: Notation) -> dict[str, Any]:
    strings = {} if notation.escapes else {"string_delims": [[notation.quote, notation.quote]]}
    return strings | ({} if notation.quotes_keys else {"unquoted_keys": True})


def _arguments(call_format: CallFormat) -> dict[str, Any]:
    pairs = call_format.pairs
    if pairs is None:
        return {"content": "json"}
    as_json = {"name": "json", "args": _json_dialect(call_format.notation) | {"allow_non_json": True}}
    as_text = {"name": "text", "args": {"strip": False}}
    opener = f"(?:^\\s*{loose_pattern(pairs.lead)}|{loose_pattern(pairs.joiner)})(?P<key>{KEY_PATTERN})"
    endings = "|".join(map(re.escape, string_endings(call_format)))
    padding = re.escape(pairs.text[1][: len(pairs.text[1]) - len(pairs.text[1].lstrip())])
    text = f"(?P<value>.*?)(?={padding}(?:{endings})|{re.escape(pairs.text[1].rstrip())}\\s*$)"
    if pairs.text == pairs.other:  # transformers types these by the schema, when it is given the tools
        arguments = {"tag_pattern": opener + re.escape(pairs.text[0]) + text, "value_parser": as_text}
        return {"content": "xml-inline", "content_args": arguments}
    other = (
        f"(?P<value>.*?)(?={re.escape(pairs.other[1].strip())})"
        if pairs.other[1].strip()
        else _balanced(call_format.notation)
    )
    kinds = f"(?:(?P<kind>{re.escape(pairs.text[0])}){text}|{re.escape(pairs.other[0])}{other})"
    by_kind = {"group": "kind", "parsers": {pairs.text[0]: as_text}}
    arguments = {"tag_pattern": opener + kinds, "value_parser": as_json, "value_parser_by": by_kind}
    return {"content": "xml-inline", "content_args": arguments}


def _balanced(notation: Notation) -> str:
    """A pattern for a value with matched brackets. transformers uses the regex package, which can recurse."""
    quote = re.escape(notation.quote)
    string = f"{quote}(?:[^{quote}\\\\]|\\\\.)*{quote}" if notation.escapes else f"{quote}.*?{quote}"
    return rf"(?P<value>(?P<nest>[\[{{](?>{string}|(?&nest)|[^\[\]{{}}])*[\]}}])|{string}|[\w.+-]+)"
