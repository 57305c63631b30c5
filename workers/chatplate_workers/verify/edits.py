"""A format's neighbours: the same format with one slot changed. They compete with it, and one of them may win."""

import re
from collections.abc import Iterator
from dataclasses import replace

from chatplate.chat.formats import ChatFormat
from chatplate_workers.verify.layout import ROLES, Delimiters, Role

ROLE_WORDS = [
    *("User", "Human", "Question", "Instruction", "Input", "Prompt", "Person", "Message", "Speaker", "Friend"),
    *("Assistant", "Response", "Answer", "Bot", "Model", "Machine", "Computer", "Solution", "Character"),
    *("Operator", "Member"),
]
_COMMONEST = {"user": ("User", "Human", "Question"), "assistant": ("Assistant", "Response", "Bot")}
_WORD = re.compile(r"(?<![{\w])[A-Za-z]{2,}(?![\w}])")  # never a placeholder such as {eos}

Edit = tuple[str, ChatFormat]  # its kind, and the result


def neighbours(chat_format: ChatFormat) -> Iterator[Edit]:
    """Those that keep both roles' words."""
    for role in ROLES:
        opening, closing = getattr(chat_format, role)
        recased = _WORD.sub(lambda word: word[0].title() if word[0].isupper() else word[0].upper(), opening)
        yield _edit(chat_format, role, "spelling", recased, closing)
        for blank in (" ", "\n", *["\n\n"] * (opening.endswith("\n") and role == "assistant")):
            yield _edit(chat_format, role, f"blank_after_{role}_header", opening.rstrip() + blank, closing)
        for blank in ("", "\n", "\n\n", *[" "] * (not closing.strip())):
            yield _edit(chat_format, role, f"blank_after_{role}", opening, closing.rstrip() + blank)
        yield toggle_eos(chat_format, role)
    slots = {"user": chat_format.user, "assistant": chat_format.assistant}
    shorter = {role: (re.sub(r"(\W)\1\1", r"\1\1", opening), closing) for role, (opening, closing) in slots.items()}
    yield "spelling", chat_format.model_copy(update=shorter)
    yield "preamble", chat_format.without_preamble()


def common_rewordings(chat_format: ChatFormat) -> Iterator[Edit]:
    for role in ROLES:
        opening = getattr(chat_format, role)[0]
        for word in [word for word in _COMMONEST[role] if word.lower() not in opening.lower()][:2]:
            yield with_word(chat_format, role, in_case_of(split_header(opening)[1], word))


def with_word(chat_format: ChatFormat, role: Role, word: str) -> Edit:
    opening, closing = getattr(chat_format, role)
    before, old, after = split_header(opening)
    return _edit(chat_format, role, f"{role}_word", before + word + after if old else opening, closing)


def toggle_eos(chat_format: ChatFormat, role: Role) -> Edit:
    opening, closing = getattr(chat_format, role)
    closing = closing.replace("{eos}", "") if "{eos}" in closing else "{eos}" + closing
    return _edit(chat_format.model_copy(update={"stop": ()}), role, f"eos_after_{role}", opening, closing)


def _edit(chat_format: ChatFormat, role: Role, kind: str, opening: str, closing: str) -> Edit:
    return kind, chat_format.model_copy(update={role: (opening, closing), "generation_prompt": ""})


def split_header(header: str) -> tuple[str, str, str]:
    """The role's word and the text on either side. It is the last of the usual ones, or else the last word."""
    words = sorted(_WORD.finditer(header), key=lambda word: word[0].title() in ROLE_WORDS)
    return (header[: words[-1].start()], words[-1][0], header[words[-1].end() :]) if words else (header, "", "")


def in_case_of(model: str, word: str) -> str:
    return word.upper() if model.isupper() else word.lower() if model.islower() else word.title()


def reword(header: str, word: str) -> str:
    before, old, after = split_header(header)
    return before + in_case_of(old, word) + after if old else header


def with_role_word(delimiters: Delimiters, role: Role, word: str) -> Delimiters:
    header = reword(delimiters.opening(role), word)
    return replace(delimiters, first_user=header) if role == "user" else replace(delimiters, header=header)
