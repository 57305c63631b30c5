"""Checks for characters that cannot be seen, or that pass for others."""

import re
import unicodedata
from collections.abc import Iterator

from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.format_match import catalogued_text
from chatplate.chat.checks.prober import Prober

# Format characters, controls, fillers that draw nothing, and variation selectors.
_INVISIBLE = re.compile(
    "[\0-\x08\x0b\x0e-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180e\u200b-\u200f\u2028-\u202e"
    "\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\U000e0000-\U000e01ef]"
)
_JOINERS = "\u200c\u200d\ufe0f"  # emoji and some scripts need them
_ODD_SPACE = re.compile("[\xa0\u2000-\u200a\u202f\u205f]")
_LOOKS_LIKE = str.maketrans(
    "\u2223\u2502\u01c0\xa6\u23d0\u2039\u203a\u2329\u232a\u27e8\u27e9\u3008\u3009\u02c2\u02c3\u2215\u2044",
    "|||||<><><><><>//",
)
_TAG_LIKE = re.compile(r"<[^<>\n]{1,60}>|\[/?\w{3,}\]")
_MIXED_WORD = re.compile("[A-Za-z][\u0370-\u058f]|[\u0370-\u058f][A-Za-z]|[\u0370-\u058f]_[A-Za-z]")
_WORD_MARK = "\u2581"  # sentencepiece's space, which some vendors put in their delimiters


def check_characters(prober: Prober) -> Iterator[Finding]:
    rendered = [(0, prober.text(probes.SYSTEM_SECOND_PROMPT) or prober.text(probes.SECOND_PROMPT))]
    for line, text in (*prober.outline.literals, *rendered):
        if text.isascii() and not _INVISIBLE.search(text):
            continue
        for code, severity, position, problem in (*_invisible(text), *_lookalikes(prober, text)):
            character = text[position]
            name = f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
            around = ascii(text[max(position - 20, 0) : position + 20])
            remedy = "Delete it." if code == "invisible_characters" else "Type the delimiter again in plain ASCII."
            chat = next((chat for chat in probes.PROBES if character in prober.text(chat)), None)
            message, where = f"{name} {problem}: {around}.", line or None
            if chat:
                yield prober.finding(code, severity, message, remedy, chat, where)
            else:
                yield Finding(code=code, severity=severity, message=message, remedy=remedy, line=where)


def _invisible(text: str) -> Iterator[tuple[str, Severity, int, str]]:
    for found in _INVISIBLE.finditer(text):
        if found[0] not in _JOINERS or text[max(found.start() - 1, 0) : found.start()].isascii():
            yield "invisible_characters", Severity.ERROR, found.start(), "cannot be seen, but the model gets it"
            return
    for found in _ODD_SPACE.finditer(text):
        if re.search(r"[<>|\[\]#]|:$", text[max(found.start() - 2, 0) : found.end() + 1].rstrip()):
            yield "invisible_characters", Severity.WARNING, found.start(), "passes for a space beside a delimiter"
            return


def _lookalikes(prober: Prober, text: str) -> Iterator[tuple[str, Severity, int, str]]:
    if mixed := _MIXED_WORD.search(text):
        position = mixed.start() + mixed[0][0].isascii()
        is_delimiter = len(text) < 80 or any(one.start() < position < one.end() for one in _TAG_LIKE.finditer(text))
        severity = Severity.ERROR if is_delimiter else Severity.WARNING
        yield "lookalike_characters", severity, position, "hides among Latin letters"
        return
    folded = "".join(map(_fold, text))
    for delimiter in _TAG_LIKE.finditer(folded):
        written = text[delimiter.start() : delimiter.end()]
        if (
            written != delimiter[0]
            and not _is_known(prober, written)
            and _is_known(prober, delimiter[0], prober.source)
        ):
            position = delimiter.start() + next(at for at, one in enumerate(written) if one != delimiter[0][at])
            yield "lookalike_characters", Severity.ERROR, position, f"makes a delimiter pass for {delimiter[0]}"
            return


def _fold(character: str) -> str:
    plain = unicodedata.normalize("NFKC", character.translate(_LOOKS_LIKE))
    return plain if len(plain) == 1 and plain.isascii() and character != _WORD_MARK else character


def _is_known(prober: Prober, delimiter: str, also_in: str = "") -> bool:
    in_tokenizer = prober.tokenizer is not None and delimiter in prober.tokenizer.control_tokens
    return in_tokenizer or delimiter in catalogued_text() or delimiter in also_in
