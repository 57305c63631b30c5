"""Splits untrusted text into styled pieces. It writes no HTML, so that Jinja's escaping covers all of it."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import regex
from pygments.lexers.data import JsonLexer
from pygments.lexers.templates import DjangoLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, Other, String

from chatplate.chat.formats import DELIMITER

HIGHLIGHT_SECONDS = 0.5  # the lexers are slow on hostile text, so what is left then stays plain
MAX_LINES = 5000
LINE_END = re.compile(r"(?<=\n)|(?<=\r)(?!\n)")  # where Jinja counts a new line
# What a reader cannot see, or what would reorder the text around it.
_UNSEEN = regex.compile(r"((?![\n\t ])[\p{Cc}\p{Cf}\p{Cs}\p{Z}\p{Default_Ignorable_Code_Point}])")
_BLANK = re.compile(r"( +|\t|\n)")
_QUOTED = re.compile(rf"(`[^`]{{1,300}}`|(?<![^\s(])'[^']{{1,300}}'(?!\w)|{DELIMITER.pattern})")
_BLANK_STYLES = {" ": "space", "\t": "tab", "\n": "newline"}
_DIFF_STYLES = {"+": "added", "-": "removed", "@": "hunk"}
_LEXERS = {"templates": DjangoLexer, "tools": JsonLexer}
_STYLES = (
    (Comment.Preproc, "delimiter"),
    (Comment, "comment"),
    (Keyword, "keyword"),
    (Operator.Word, "keyword"),
    (String, "string"),
    (Number, "number"),
    (Name.Function, "function"),
    (Name.Tag, "function"),
    (Other, "literal"),
)


class Piece(NamedTuple):
    style: str
    text: str


def plain(text: str, style: str = "") -> Iterator[Piece]:
    """Splits text into pieces, with each invisible character replaced by its code point."""
    for index, part in enumerate(_UNSEEN.split(text)):
        if index % 2:
            yield Piece(f"{style} unseen".strip(), "CR" if part == "\r" else f"U+{ord(part):04X}")
        elif part:
            yield Piece(style, part)


def spaced(text: str, style: str = "") -> Iterator[Piece]:
    """Splits text into pieces, with spaces, tabs and newlines styled so that they can be seen."""
    for part in filter(None, _BLANK.split(text)):
        yield from plain(part, f"{style} {_BLANK_STYLES.get(part[0], '')}".strip())


def control_pattern(controls: Iterable[str] = ()) -> str:
    """A pattern for these control tokens, and for anything that looks like one."""
    return "|".join([*map(re.escape, sorted(filter(str.strip, controls), key=len, reverse=True)), DELIMITER.pattern])


def prompt(text: str, controls: Iterable[str] = (), style: str = "") -> Iterator[Piece]:
    for index, part in enumerate(re.split(f"({control_pattern(controls)})", text)):
        yield from spaced(part, f"{style} control" if index % 2 else style)


def by_span(text: str, spans: Iterable[Sequence[int]]) -> Iterator[tuple[str, bool]]:
    """The whole text in parts, each with whether it lies in one of these ordered spans."""
    done = 0
    for start, end in spans:
        yield from ((text[done:start], False), (text[max(start, done) : end], True))
        done = max(done, end)
    yield text[done:], False


def sentence(text: str) -> Iterator[Piece]:
    """Splits a message of ours, so that what it quotes from a model or a template is styled apart."""
    for index, part in enumerate(_QUOTED.split(text)):
        yield Piece("quoted", part[1:-1] if part[0] in "`'" else part) if index % 2 else Piece("", part)


def highlighted(source: str, kind: str) -> Sequence[Sequence[Piece]]:
    """Highlights a source line by line, up to MAX_LINES."""
    lines: list[list[Piece]] = [[]]
    for style, text in _lexed("".join(LINE_END.split(source, MAX_LINES)[:MAX_LINES]), kind):
        for index, part in enumerate(LINE_END.split(text)):
            lines += [[]] if index else []
            lines[-1] += plain(part, style)
    return lines


def diff_lines(diff: str) -> Iterator[Piece]:
    """Styles a unified diff's lines. A file's name is known by the hunk header after it, not by its `---`."""
    lines = diff.removesuffix("\n").split("\n")
    names = {at - back for at, line in enumerate(lines) for back in (1, 2) if _opens_file(lines[at - 2 : at], line)}
    for at, line in enumerate(lines):
        yield Piece("file" if at in names else _DIFF_STYLES.get(line[:1], ""), line)


def _opens_file(before: Sequence[str], line: str) -> bool:
    return line.startswith("@@") and [one[:4] for one in before] == ["--- ", "+++ "]


def _lexed(source: str, kind: str) -> Iterator[Piece]:
    deadline, done = time.thread_time() + HIGHLIGHT_SECONDS, 0
    for _, token, text in _LEXERS[kind]().get_tokens_unprocessed(source):
        # What is shown is the source itself, even if a lexer drops a character.
        if time.thread_time() > deadline or not source.startswith(text, done):
            break
        yield Piece(next((style for parent, style in _STYLES if token[: len(parent)] == parent), ""), text)
        done += len(text)
    yield Piece("", source[done:])
