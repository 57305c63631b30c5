"""Builds a grammar in llguidance's Lark dialect, in which a control token is not the text that spells it."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

ANY_TEXT = "/(?s:.*)/"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def pattern(expression: str) -> str:
    return "/" + re.sub(r"\\.|/|\n", lambda found: {"/": "\\/", "\n": "\\n"}.get(found[0], found[0]), expression) + "/"


def holding(text: str) -> str:
    return f"({ANY_TEXT} {quoted(text)} {ANY_TEXT})"


class Lark:
    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        self.control_tokens = control_tokens
        longest_first = sorted(control_tokens, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}

    def reserve(self) -> str:
        """A name for a rule that refers to itself. `define` completes it."""
        self._lines.append("")
        return f"rule_{len(self._lines)}"

    def define(self, name: str, *alternatives: str) -> str:
        self._lines.append(f"{name}: " + " | ".join(alternative or '""' for alternative in alternatives))
        return name

    def rule(self, *alternatives: str, options: str = "") -> str:
        key = (" | ".join(alternative or '""' for alternative in alternatives), options)
        if key not in self._names:
            self._names[key] = self.reserve()
            self.define(self._names[key] + options, key[0])
        return self._names[key]

    def lexeme(self, expression: str) -> str:
        """Defines a terminal, which is matched in one piece and so may use `&` and `~`."""
        if (expression, "lexeme") not in self._names:
            self._names[expression, "lexeme"] = self.define(self.reserve().upper(), expression)
        return self._names[expression, "lexeme"]

    def json(self, schema: Any) -> str:
        return self.rule(f"%json {json.dumps(schema)}")

    def split(self, text: str) -> tuple[str, str]:
        """The plain text at its start, and the rest, from the first control token on."""
        head = self._control.split(text, 1)[0]
        return head, text.removeprefix(head)

    def text(self, text: str) -> str:
        pieces = filter(None, self._control.split(text))
        return " ".join(
            f"<[{self.control_tokens[one]}]>" if one in self.control_tokens else quoted(one) for one in pieces
        )

    def control_except(self, barred: Iterable[int]) -> str | None:
        allowed = set(self.control_tokens.values()) - set(barred)
        starts = sorted(token for token in allowed if token - 1 not in allowed)
        ends = sorted(token for token in allowed if token + 1 not in allowed)
        return f"<[{','.join(map('{}-{}'.format, starts, ends))}]>" if allowed else None

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *filter(None, self._lines)])
