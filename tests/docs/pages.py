"""The README and the pages under docs/, taken apart into prose and examples."""

import re
import shlex
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *(path.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob("docs/*.md")))]
SHELLS = ("sh", "bash", "shell", "console")
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    language: str
    text: str

    def commands(self):
        """Each on one line. In a `console` block, the lines with no `$` are output."""
        lines = re.sub(r"\\\n\s*", "", self.text).splitlines() if self.language in SHELLS else []
        if self.language == "console":
            lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
        return [line.replace(".venv/bin/", "") for line in lines if line.strip() and not line.startswith("#")]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(page):
    return [Block(language, dedent(text)) for language, text in _FENCE.findall(text_of(page))]


def prose_of(page):
    return _FENCE.sub("", text_of(page))


def code_spans_of(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose_of(page))]


def chatplate_arguments(command):
    """Of each `chatplate` that a line of shell runs, also in a pipe, a `$(...)` or a container."""
    before = r"(?:^|[|;&(]|^(?:\w+=\S* +)+|\bexec(?: -\w+)* [\w/-]+(?: --)? )\s*"
    for match in re.finditer(rf"{before}chatplate ", command):
        rest = command[match.end() :].partition(")")[0] if match[0].startswith("(") else command[match.end() :]
        words = shlex.shlex(rest, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        yield list(takewhile(lambda word: not re.fullmatch(r"[|;&<>]+", word), words))
