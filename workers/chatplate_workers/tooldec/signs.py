"""Detects tool calls and reasoning, in any syntax, in an unconstrained reply or in a vocabulary."""

import re

from chatplate.chat.formats import DELIMITER, REASONING_DELIMITER
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.tooldec.probes import TOOLS

MAX_PROSE_TOKENS = 10  # with no sign of a call; the reply is then given up
ABOUT_TOOLS = re.compile("tool|func|call|result|observ", re.IGNORECASE)
MARKUP = re.compile(r"[<\[{`]")
NAMES = re.compile("|".join(tool.name for tool in TOOLS))


def tool_tokens(vocabulary: Vocabulary) -> set[str]:
    """The added tokens that are for tool use, to go by their spelling."""
    return set(filter(ABOUT_TOOLS.search, (vocabulary.decode([token]) for token in vocabulary.control_ids)))


def is_call(text: str) -> bool:
    """Whether a reply is a call in any syntax: it names a tool among markup, and does not just copy the list."""
    if not (name := NAMES.search(text)) or "description" in text:
        return False
    before, after = text[: name.start()], text[name.end() :]
    return bool(MARKUP.search(before) or (len(before.split()) <= 2 and MARKUP.search(after.replace("(", "{", 1))))


def call_delimiter(text: str, prompt: str) -> str | None:
    """A delimiter such as `<tool_call>` that a reply opens with, and that it did not copy from its prompt."""
    found = DELIMITER.match(text.lstrip())
    return found[0] if found and ABOUT_TOOLS.search(found[0]) and found[0] not in prompt else None


def tries_to_call(text: str, prompt: str) -> bool:
    return is_call(text) or bool(call_delimiter(text, prompt))


def has_no_call_coming(text: str, tokens: int) -> bool:
    """Whether a reply copies the list, repeats itself or is prose, so that there is no call to wait for."""
    is_plain = not NAMES.search(text) and not MARKUP.search(DELIMITER.sub("", text, 1))
    is_prose = is_plain and tokens >= MAX_PROSE_TOKENS and len(text.split()) > 2
    return is_prose or "description" in text or bool(re.search(r"(\S{3,})\1\1$", text))


def opened_reasoning(text: str) -> tuple[str, str] | None:
    """If the text opens a block of reasoning, such as `<think>`: that delimiter, and the one that closes it."""
    found = DELIMITER.match(text.lstrip())
    if not found or not REASONING_DELIMITER.search(found[0]) or not re.fullmatch(r".\w[\w:]*.", found[0]):
        return None
    return found[0], f"{found[0][0]}/{found[0][1:]}"
