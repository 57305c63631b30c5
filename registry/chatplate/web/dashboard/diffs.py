"""Side-by-side diffs, and the line ends of a text that was edited in a browser."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import Match
from itertools import islice, zip_longest

from chatplate.chat.source_diff import HalvingMatcher
from chatplate.chat.template import with_plain_line_ends
from chatplate.web.dashboard import pieces
from chatplate.web.dashboard.pieces import LINE_END, Piece

CONTEXT_LINES = 3
MAX_ROWS = 2000
# Matching is cubic at worst, and anyone may ask for it. What is left after this long shows as replaced whole.
MATCH_SECONDS = 0.5
MAX_PAIRS = 200_000  # that one search compares: parts that are too common start no match
_WORD = re.compile(rf"{pieces.control_pattern()}|\w+|.", re.DOTALL)


@dataclass(frozen=True)
class Side:
    number: int
    pieces: Sequence[Piece]


@dataclass(frozen=True)
class DiffRow:
    """A line of a side-by-side diff. With neither side, it stands for lines that are left out."""

    old: Side | None = None
    new: Side | None = None
    is_changed: bool = False


class _Matcher(HalvingMatcher):
    def __init__(self, old: Sequence[str], new: Sequence[str], deadline: float) -> None:
        super().__init__(None, old, new, autojunk=False)
        # Not as junk, which would also end a match that runs through them.
        for part, count in Counter(new).items():
            if count * len(old) > MAX_PAIRS:
                del vars(self)["b2j"][part]
        self._deadline = deadline

    def find_longest_match(self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None) -> Match:
        is_late = time.thread_time() > self._deadline
        return Match(alo, blo, 0) if is_late else super().find_longest_match(alo, ahi, blo, bhi)


def match_deadline() -> float:
    return time.thread_time() + MATCH_SECONDS


def _lines(text: str) -> list[str]:
    return list(filter(None, LINE_END.split(text)))


def rows(old: str, new: str, deadline: float, *, as_prompts: bool) -> list[DiffRow]:
    """A side-by-side diff. Prompts show whole; of sources, only the changes and their surroundings show."""
    return list(islice(_rows(old, new, deadline, as_prompts), MAX_ROWS))


def _rows(old: str, new: str, deadline: float, as_prompts: bool) -> Iterator[DiffRow]:
    before, after = _lines(old), _lines(new)
    context = len(before) if as_prompts else CONTEXT_LINES
    for index, group in enumerate(_Matcher(before, after, deadline).get_grouped_opcodes(context)):
        if index:
            yield DiffRow()
        for tag, *edges in group:
            for left, right in zip_longest(range(*edges[:2]), range(*edges[2:])):
                texts = ("" if left is None else before[left]), ("" if right is None else after[right])
                marked = _marked(*texts, deadline, as_prompts)
                sides = (
                    None if at is None else Side(at + 1, line) for at, line in zip((left, right), marked, strict=True)
                )
                yield DiffRow(next(sides), next(sides), tag != "equal")


def _marked(old: str, new: str, deadline: float, as_prompts: bool) -> tuple[list[Piece], list[Piece]]:
    words = ([old], [new]) if old == new else (_WORD.findall(old), _WORD.findall(new))
    sides: tuple[list[Piece], list[Piece]] = [], []
    matcher = _Matcher(words[0], words[1], deadline)
    shared = "".join("".join(words[0][start : start + size]) for start, _, size in matcher.get_matching_blocks())
    # In two lines of source that have little in common, marks on single words are only noise.
    is_edit = old and new and (as_prompts or 2 * _letter_count(shared) >= min(_letter_count(old), _letter_count(new)))
    for tag, *edges in matcher.get_opcodes():
        style = "changed" if tag != "equal" and is_edit else ""
        for side, own, (start, end) in zip(sides, words, (edges[:2], edges[2:]), strict=True):
            text = "".join(own[start:end])
            if as_prompts:
                side += pieces.prompt(text, style=style)
            else:
                side += pieces.spaced(text, style) if style else pieces.plain(text)
    return sides


def _letter_count(text: str) -> int:
    return sum(map(str.isalnum, text))


def with_line_ends_of(original: str, edited: str) -> str:
    """Restores the line ends that a browser rewrote in a text box. New lines get the commonest."""
    before, after = _lines(original), _lines(with_plain_line_ends(edited))
    usual = max(("\n", "\r\n", "\r"), key=re.findall(r"\r\n?|\n", original).count)
    plain_before = [with_plain_line_ends(line) for line in before]
    if plain_before == after:
        return original
    lines = [line.replace("\n", usual) for line in after]
    for start, at, size in _Matcher(plain_before, after, match_deadline()).get_matching_blocks():
        lines[at : at + size] = before[start : start + size]
    return "".join(lines)
