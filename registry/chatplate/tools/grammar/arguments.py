"""The grammar of one tool's arguments, in a call format's own notation."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from chatplate.tools.alternatives import alternatives
from chatplate.tools.call_format import CallFormat, Notation, Pairs
from chatplate.tools.grammar.lark import ANY_TEXT, Lark, holding, pattern, quoted
from chatplate.tools.grammar.schema_forms import closed, for_json_grammar, is_plain_pattern, members
from chatplate.tools.parse import string_endings
from chatplate.tools.schemas import Tool
from chatplate.tools.validation import Schema

_FREE_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_FORMATS = {
    "date": r"[12][0-9]{3}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])",
    "email": r"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
}
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


class Arguments:
    def __init__(self, lark: Lark, tool: Tool, call_format: CallFormat) -> None:
        self._lark, self._format, self._notation = lark, call_format, call_format.notation
        self._root = closed(tool.parameters)
        self._values: dict[str, str] = {}

    def rule(self) -> str:
        if (pairs := self._format.pairs) is None:
            return self._json(self._root)
        objects = [form for form in alternatives(self._root, self._root) if form.get("type") == "object"]
        return self._lark.rule(*(option for form in objects for option in self._pairs(closed(form), pairs)))

    def _json(self, schema: Schema) -> str:
        return self._lark.json(for_json_grammar(schema, self._root, self._notation, self._format.sorts_keys))

    def _pairs(self, schema: Schema, pairs: Pairs) -> Iterator[str]:
        def pair(before: str, key: str | None, value: Any) -> str:
            name = f"{self._lark.text(before)} {_FREE_KEY}" if key is None else ""
            options = [
                f"{name} {self._lark.text(middle if key is None else before + key + middle)} {rest}"
                for form in alternatives(value, self._root)
                for middle, rest in [self._argument(form, pairs)]
            ]
            return self._lark.rule(*options)

        if filled := self._members(schema, pairs.lead, pairs.joiner, pair):
            yield f"{filled} {self._lark.text(pairs.trail)}"
        if not schema.get("required"):
            yield self._lark.text(pairs.empty)

    def _members(self, schema: Schema, lead: str, joiner: str, pair: Callable[[str, str | None, Any], str]) -> str:
        """The rule for one member or more, in the schema's order. It is built from the last, so its size is linear."""
        declared, extra = members(schema, self._format.sorts_keys)
        first, later = "", ""
        if extra is not False:
            later = f"{pair(joiner, None, extra)}*"
            first = self._lark.rule(f"{pair(lead, None, extra)} {later}")
        for key, value, is_required in reversed(declared):
            skipping = [first] if first and not is_required else []
            first = self._lark.rule(f"{pair(lead, key, value)} {later}", *skipping)
            later = self._lark.rule(f"{pair(joiner, key, value)}{'' if is_required else '?'} {later}")
        return first

    def _argument(self, form: Schema, pairs: Pairs) -> tuple[str, str]:
        """What follows the key, and the grammar of the value with its closing."""
        if form["type"] == "string":
            closer = pairs.text[1]
            endings = None if pairs.escapes_text else string_endings(self._format)
            return pairs.text[0], self._string(form, closer, endings)
        spelled = dict(zip((True, False, None), pairs.constants, strict=True))
        if form["type"] in ("boolean", "null"):
            constants = form.get("enum", [None] if form["type"] == "null" else [True, False])
            return pairs.other[0], self._lark.rule(
                *(self._lark.text(spelled[one] + pairs.other[1]) for one in constants)
            )
        self._notation = pairs.list_notation if form["type"] == "array" else self._format.notation
        return pairs.other[0], f"{self._value(form)} {self._lark.text(pairs.other[1])}"

    def _string(self, form: Schema, closer: str, endings: list[str] | None) -> str:
        """The rule for a string and its closing delimiter. With no `endings`, the string is written with escapes."""
        if "enum" in form:
            texts = [text if endings else _escaped(text, closer[0]) for text in form["enum"]]
            return self._lark.rule(*(self._lark.text(text + closer) for text in texts))
        character = "(?s:.)" if endings else rf"(?:[^{closer[0]}\\\x00-\x1f]|\\[{closer[0]}\\nt])"
        parts = [pattern(f"{character}{{{form.get('minLength', 0)},{form.get('maxLength', '')}}}")]
        parts += [f"~{holding(ending)}" for ending in endings or []]
        if form.get("format") in _FORMATS:
            parts.append(pattern(_FORMATS[form["format"]]))
        if (expected := form.get("pattern")) and is_plain_pattern(expected):
            body = pattern(expected.removeprefix("^").removesuffix("$").replace(r"\d", "[0-9]") or "(?:)")
            parts.append(f"({ANY_TEXT * (expected[0] != '^')} {body} {ANY_TEXT * (expected[-1] != '$')})")
        plain, rest = self._lark.split(closer)
        body = self._lark.lexeme(f"({' & '.join(parts)}) {quoted(plain) if plain else ''}")
        return f"{body} {self._lark.text(rest)}"

    def _value(self, schema: Any) -> str:
        if self._notation.is_json:
            return self._json(schema)
        if (key := json.dumps([schema, self._notation.model_dump()])) not in self._values:
            self._values[key] = self._lark.reserve()
            self._lark.define(self._values[key], *map(self._typed_value, alternatives(schema, self._root)))
        return self._values[key]

    def _typed_value(self, form: Schema) -> str:
        lark, notation, kind = self._lark, self._notation, form["type"]
        if kind == "string":
            endings = None if notation.escapes else [notation.quote]
            return f"{lark.text(notation.quote)} {self._string(form, notation.quote, endings)}"
        if "enum" in form or kind in ("boolean", "null"):
            constants = form.get("enum", [None] if kind == "null" else [True, False])
            return lark.rule(*(lark.text(_spelled(one, notation)) for one in constants))
        if kind == "array":
            return self._array(form)
        if kind == "object":
            filled = self._members(form, "", notation.item_separator, self._member)
            return lark.rule(f'"{{" {filled} "}}"', *([] if form.get("required") or not filled else ['"{" "}"']))
        return self._json({key: form[key] for key in ("type", *_NUMBER_KEYWORDS) if key in form})

    def _array(self, form: Schema) -> str:
        item, least, most = self._value(form.get("items", True)), form.get("minItems", 0), form.get("maxItems")
        more = self._lark.rule(f"{self._lark.text(self._notation.item_separator)} {item}")
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        filled = [] if most == 0 else [f'"[" {item} {"" if most == 1 else more + count} "]"']
        return self._lark.rule(*filled, *([] if least else ['"[" "]"']))

    def _member(self, before: str, key: str | None, value: Any) -> str:
        quote, text = self._notation.quote * self._notation.quotes_keys, self._lark.text
        after = quote + self._notation.key_separator
        name = (
            f"{text(before + quote)} {_FREE_KEY} {text(after)}" if key is None else text(before + quote + key + after)
        )
        return self._lark.rule(f"{name} {self._value(value)}")


def _escaped(text: str, quote: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', '"').replace(quote, "\\" + quote)


def _spelled(value: Any, notation: Notation) -> str:
    if isinstance(value, str):
        return notation.quote + (_escaped(value, notation.quote) if notation.escapes else value) + notation.quote
    if isinstance(value, list):
        return f"[{notation.item_separator.join(_spelled(item, notation) for item in value)}]"
    if isinstance(value, dict):
        keys = [_spelled(key, notation) if notation.quotes_keys else key for key in value]
        items = [
            key + notation.key_separator + _spelled(item, notation)
            for key, item in zip(keys, value.values(), strict=True)
        ]
        return f"{{{notation.item_separator.join(items)}}}"
    constants = {"true": notation.true, "false": notation.false, "null": notation.null}
    return constants.get(json.dumps(value), json.dumps(value))
