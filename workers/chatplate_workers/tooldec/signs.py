"""What a free reply to a probe, or a vocabulary, shows of tool use and reasoning, in any syntax."""

import re

from chatplate.chat.formats import MARKER, REASONING_MARKER
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.tooldec.probes import TOOLS

MAX_PROSE_TOKENS = 10  # with no sign of a call; the reply is then given up
ABOUT_TOOLS = re.compile("tool|func|call|result|observ", re.IGNORECASE)
MARKUP = re.compile(r"[<\[{`]")
NAMES = re.compile("|".join(tool.name for tool in TOOLS))


def tool_tokens(vocabulary: Vocabulary) -> set[str]:
    """Those that were added to the vocabulary for tool use, to go by their spelling."""
    return set(filter(ABOUT_TOOLS.search, (vocabulary.decode([token]) for token in vocabulary.control_ids)))


def is_call(text: str) -> bool:
    """In any syntax: it names a tool among markup, not in prose, and does not just copy the list."""
    if not (name := NAMES.search(text)) or "description" in text:
        return False
    before, after = text[: name.start()], text[name.end() :]
    return bool(MARKUP.search(before) or (len(before.split()) <= 2 and MARKUP.search(after.replace("(", "{", 1))))


def call_marker(text: str, prompt: str) -> str | None:
    """A marker such as `<tool_call>` that a reply opens with, and that it did not copy from its prompt."""
    found = MARKER.match(text.lstrip())
    return found[0] if found and ABOUT_TOOLS.search(found[0]) and found[0] not in prompt else None


def tries_to_call(text: str, prompt: str) -> bool:
    return is_call(text) or bool(call_marker(text, prompt))


def is_lost(text: str, tokens: int) -> bool:
    """The reply copies the list, repeats itself or is prose, so there is no call to wait for."""
    is_plain = not NAMES.search(text) and not MARKUP.search(MARKER.sub("", text, 1))
    is_prose = is_plain and tokens >= MAX_PROSE_TOKENS and len(text.split()) > 2
    return is_prose or "description" in text or bool(re.search(r"(\S{3,})\1\1$", text))


def reasoning_markers(text: str) -> tuple[str, str] | None:
    """If the text opens a block of reasoning, such as `<think>`: that marker, and the one that closes it."""
    found = MARKER.match(text.lstrip())
    if not found or not REASONING_MARKER.search(found[0]) or not re.fullmatch(r".\w[\w:]*.", found[0]):
        return None
    return found[0], f"{found[0][0]}/{found[0][1:]}"
