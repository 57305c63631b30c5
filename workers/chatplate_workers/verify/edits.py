"""A format's neighbours: the same format with one slot changed. They compete with it, and one of them may win."""

import re
from collections.abc import Iterator, Mapping

from chatplate.chat.formats import ChatFormat

_ROLE_WORDS = {"user": ("User", "Human", "Question"), "assistant": ("Assistant", "Response", "Bot")}
_WORD = re.compile(r"(?<![{\w])[A-Za-z]{2,}(?![\w}])")  # never a placeholder such as {eos}


def neighbours(chat_format: ChatFormat, trained_words: Mapping[str, str]) -> Iterator[tuple[str, ChatFormat]]:
    """Yields each neighbour with the kind of its edit. `trained_words` are the weight delta's, by role."""
    slots = {"user": chat_format.user, "assistant": chat_format.assistant}
    for role, (opening, closing) in slots.items():
        words = [word for word in _ROLE_WORDS[role] if word.lower() not in opening.lower()][:2]
        changes = [
            *(("word", reword(opening, word), closing) for word in words),
            ("word", reword(opening, trained_words.get(role), keep_case=False), closing),
            (
                "spelling",
                _WORD.sub(lambda word: word[0].title() if word[0].isupper() else word[0].upper(), opening),
                closing,
            ),
            *((f"blank_after_{role}_header", opening.rstrip() + blank, closing) for blank in (" ", "\n")),
            *((f"blank_after_{role}", opening, closing.rstrip() + blank) for blank in ("", "\n", "\n\n")),
            (f"eos_after_{role}", opening, closing.replace("{eos}", "") if "{eos}" in closing else "{eos}" + closing),
        ]
        if opening.endswith("\n") and role == "assistant":
            changes.append((f"blank_after_{role}_header", opening.rstrip() + "\n\n", closing))
        if not closing.strip():
            changes.append((f"blank_after_{role}", opening, " "))
        for kind, *delimiters in changes:
            stop = () if kind.startswith("eos") else chat_format.stop
            yield kind, chat_format.model_copy(update={role: tuple(delimiters), "generation_prompt": "", "stop": stop})
    shorter = {role: (re.sub(r"(\W)\1\1", r"\1\1", opening), closing) for role, (opening, closing) in slots.items()}
    yield "spelling", chat_format.model_copy(update=shorter)
    yield "preamble", chat_format.without_preamble()


def reword(header: str, word: str | None, *, keep_case: bool = True) -> str:
    """The header with its last word replaced."""
    found = list(_WORD.finditer(header))
    if not (found and word):
        return header
    old = found[-1]
    if keep_case:
        word = word.upper() if old[0].isupper() else word.lower() if old[0].islower() else word
    return header[: old.start()] + word + header[old.end() :]
