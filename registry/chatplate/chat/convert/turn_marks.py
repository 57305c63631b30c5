"""Makes a template mark where each turn starts, so that its output can be cut into turns whatever the messages say."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from chatplate.chat.checks.probes import ANSWER, LAST_ANSWER, PORT
from chatplate.chat.rendering import Chat, render_all

MAX_LOOPS = 24  # that are tried; vendors' templates have up to ten that read a role
MARK_VARIABLE = "mask_mark"
REPLY, OTHER = "A", "-"  # the letter after a mark

_STRING = r"'(?:[^'\\]|\\.)*+'?" + r'|"(?:[^"\\]|\\.)*+"?'
_COMMENT = r"\{#.*?(?:#\}|\Z)"
_EXPRESSION = rf"\{{\{{(?:{_STRING}|(?!\}}\}}).)*+"
_STATEMENT = rf"\{{%[-+]?\s*+(?P<word>\w+)(?P<rest>(?:{_STRING}|(?!%\}}).)*+)"
_TAGS = re.compile(f"{_COMMENT}|{_EXPRESSION}|{_STATEMENT}", re.DOTALL)


@dataclass(frozen=True)
class Loop:
    message: str  # the expression for the message of one pass
    opened: int  # where its `for` tag ends, short of any whitespace control
    closed: int  # the same for `endfor`
    sink: str | None = None  # the variable in which it gathers its text, if it does not write it at once


@dataclass(frozen=True)
class Turn:
    is_reply: bool
    text: str


def without_generation_tags(source: str) -> str:
    """Replaces `generation` tags with `if true`, so that the blank space around them is treated as before."""
    plain = {"generation": "if true", "endgeneration": "endif"}
    return _TAGS.sub(
        lambda tag: tag[0].replace(tag["word"], plain[tag["word"]]) if tag["word"] in plain else tag[0], source
    )


def message_loops(source: str, chats: Sequence[Chat]) -> list[Loop]:
    """The outermost loops that write the reply or the call of one of these chats."""
    found: list[Loop] = []
    for loop in sorted(_loops(source), key=lambda loop: loop.opened)[:MAX_LOOPS]:
        if not any(outer.opened <= loop.opened < outer.closed for outer in found):
            rendered = render_turns(with_marks(source, [loop]), chats)
            replies = [turn.text for turns in rendered for turn in turns if turn.is_reply]
            found += [loop] * any(said in text for text in replies for said in (ANSWER, LAST_ANSWER, PORT))
    return found


def _loops(source: str) -> Iterator[Loop]:
    """Yields the loops that seem, from the source's text, to run over messages."""
    unclosed = []
    for tag in _TAGS.finditer(source):
        if tag["word"] == "for":
            unclosed.append(tag)
        elif tag["word"] == "endfor" and unclosed:
            start = unclosed.pop()
            body = source[start.end() : tag.start()]
            if (name := re.match(r"\s+(\w+)\s+in\b", start["rest"])) and (
                "role" in body or "messages" in start["rest"]
            ):
                indexed = re.search(r"\brange\(", start["rest"]) and re.search(rf"\w+\[{name[1]}\]", body)
                loop = Loop(indexed[0] if indexed else name[1], _end(start), _end(tag))
                sinks = Counter(re.findall(r"\bset\s+(\w+\.\w+)\s*=\s*\1\s*[~+]", body))
                yield from (loop, *(replace(loop, sink=sink) for sink, _ in sinks.most_common(1)))


def _end(tag: re.Match[str]) -> int:
    return tag.end("rest") - tag["rest"].endswith(("-", "+"))


def with_marks(source: str, loops: Sequence[Loop]) -> str:
    """Inserts a mark at the start and end of each loop's body, keeping the tags' whitespace control."""
    for loop in sorted(loops, key=lambda loop: -loop.opened):
        kind = f"('{REPLY}' if {loop.message}['role'] == 'assistant' else '{OTHER}')"
        for place, letter in ((loop.closed, f"'{OTHER}'"), (loop.opened, kind)):
            mark = f"{MARK_VARIABLE} ~ {letter}"
            tags = f"set {loop.sink} = {loop.sink} ~ {mark}" if loop.sink else f"if true %}}{{{{ {mark} }}}}{{% endif"
            source = f"{source[:place]}%}}{{% {tags} {source[place:]}"
    return source


def render_turns(marked: str, chats: Sequence[Chat]) -> list[list[Turn]]:
    """Renders each chat, and splits its prompt at the marks. A chat that fails gives one empty turn."""
    mark = "@turn~@"
    given = (replace(chat, variables={**chat.variables, MARK_VARIABLE: mark}) for chat in chats)
    return [
        [Turn(piece[0] == REPLY, piece[1:]) for piece in (OTHER + output.text).split(mark) if piece]
        for output in render_all(marked, given)
    ]
