"""Finds control tokens that are misspelt, such as `<|im_end>`, and the tokens that are meant."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches

from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.format_match import best_match, catalogued_delimiters
from chatplate.chat.checks.prober import Prober
from chatplate.chat.formats import DELIMITER
from chatplate.chat.rendering import Chat

MAX_CANDIDATES = 200
MAX_CHARS = 20_000  # of a prompt
TYPO, OTHER_WORD, SAME_PLACE = 0.85, 0.65, 0.55  # how alike two names are
_BARS = "|\uff5c"
_NAME = r"/?[^\W\d][\w\u2581]{0,40}(?:[- ]\w{1,20}){0,3}"
# With something of a bracket on both sides, or on one side at the end of a literal.
_CANDIDATE = re.compile(
    rf"[<\[{_BARS}]{{1,3}} ?{_NAME} ?[{_BARS}>\]]{{1,3}}(?<![>\]][{_BARS}])"
    rf"|[<\[][{_BARS}/]?\w{{5,40}}(?=\s|$)|(?<!\S)\w{{5,40}}[{_BARS}]?>"
)
_IN_PROSE = re.compile(r"(?<=\w )</?\w+>(?=[ .,])")
_PLAIN_CHATS = (probes.SECOND_PROMPT, probes.SYSTEM, probes.EXCHANGE)


@dataclass(frozen=True)
class Misspelling:
    written: str
    meant: str
    is_certain: bool  # else the token is only the likeliest, and --fix leaves it
    chat: Chat


def _letters(delimiter: str) -> str:
    return re.sub(r"[^a-z0-9/]", "", delimiter.lower())


def misspellings(prober: Prober) -> Iterator[Misspelling]:
    """Finds near misses of the tokenizer's control tokens or, with no tokenizer, of the catalogue's."""
    tokenizer = prober.tokenizer
    known = (
        {*tokenizer.control_tokens, *tokenizer.special_tokens.values()} if tokenizer else set(catalogued_delimiters())
    )
    literals = [text for _, text in prober.outline.literals]
    used = sorted((token for token in known if token and token in prober.source), key=len, reverse=True)
    texts = _IN_PROSE.sub("", "\n".join([*literals, *(prober.text(chat)[-MAX_CHARS:] for chat in _PLAIN_CHATS)]))
    placed = list(_by_format(prober))
    yield from placed
    for token in (*used, *(one.written for one in placed), *prober.special_tokens.values()):
        texts = texts.replace(token, "\n") if token else texts
    for written in list(dict.fromkeys(_CANDIDATE.findall(texts)))[:MAX_CANDIDATES]:
        if written in known or (tokenizer and written in tokenizer.vocabulary) or _has_partner(written, texts):
            continue
        # In the prose that describes tools, a tag with no bar is just a tag.
        chats = [*_PLAIN_CHATS, *(probes.PROBES if set(_BARS) & set(written) or written[1:-1].count("_") > 1 else ())]
        meant = _by_spelling(written, known, used, has_tokenizer=tokenizer is not None)
        chat = next((chat for chat in chats if meant and _writes(prober.text(chat), written, meant[0])), None)
        if meant and chat and (meant[1] or not chat.tools):
            yield Misspelling(written, *meant, chat)


def _writes(prompt: str, written: str, meant: str) -> bool:
    return written in (prompt.replace(meant, "") if written in meant else prompt)


def _has_partner(written: str, texts: str) -> bool:
    """Whether it is half of a pair, and so no typo: <tools> with </tools>, or Gemma's <|tool> with <tool|>."""
    name = written.strip("<>[]|/")
    pairs = ((f"<{name}>", f"</{name}>"), (f"[{name}]", f"[/{name}]"), (f"<|{name}>", f"<{name}|>"))
    return any(opener in texts and closer in texts for opener, closer in pairs)


def _by_format(prober: Prober) -> Iterator[Misspelling]:
    """Finds what stands in the place of a tokenizer's token, where the rest of the turns are a catalogued format's."""
    if not (prober.tokenizer and (match := best_match(prober))):
        return
    tokens = set(DELIMITER.findall("".join(match.expected)))
    controls = {*prober.tokenizer.control_tokens, *filter(None, prober.special_tokens.values())}
    if len(tokens) < 2 or not tokens <= controls:
        return
    ours, theirs, chat = "\0".join(match.written), "\0".join(match.expected), probes.SECOND_PROMPT
    if match.is_exact:
        ours, theirs = (prober.prompt_ending or "")[:MAX_CHARS], match.expected[0]
    for token in sorted(one for one in tokens if one in theirs):
        first, *rest = map(re.escape, theirs.split(token))
        slot = f"(?:{re.escape(token)}|([^\\s\0]{{3,60}}?))"
        found = re.fullmatch(slot.join([first, *rest]), ours)
        for written in dict.fromkeys(filter(None, found.groups() if found else ())):
            is_token = written in prober.tokenizer.vocabulary or any(one in written for one in controls)
            if not is_token and SequenceMatcher(None, written.lower(), token.lower()).ratio() > SAME_PLACE:
                yield Misspelling(written, token, True, chat)


def _by_spelling(written: str, known: set[str], used: list[str], *, has_tokenizer: bool) -> tuple[str, bool] | None:
    """Returns the known token that is spelt most alike, and whether the match is certain."""
    letters = _letters(written)
    if len(letters) < 3:
        return None
    is_malformed = not re.fullmatch(r"<\|[^<>| ]+\|>|<[^<>| ]+>|\[\|?[^\[\]| ]+\|?\]", written.replace("\uff5c", "|"))
    # Any other model may have a well-formed token that the catalogue lacks.
    rivals = known if has_tokenizer or is_malformed else used
    if same := [token for token in rivals if _letters(token) == letters]:
        # Of two that are as near, such as Gemma's <|turn> and <turn|>, it is the one that the template lacks.
        ranks = {token: (SequenceMatcher(None, written, token).ratio(), token not in used) for token in sorted(same)}
        best = [token for token, rank in ranks.items() if rank == max(ranks.values())]
        return best[0], len(best) == 1
    if not (has_tokenizer and used and written[0] + written[-1] in ("<>", "[]")):
        return None
    by_letters = {_letters(token): token for token in sorted(known) if ("/" in token) == ("/" in written)}
    typos = get_close_matches(letters, by_letters, 2, TYPO) or [
        one for one in by_letters if sorted(one) == sorted(letters)
    ]
    if len(typos) == 1:
        return by_letters[typos[0]], True
    others = get_close_matches(written.lower(), sorted(known - set(used)), 1, OTHER_WORD) if "|" in written else []
    return (others[0], False) if others else None


def check_spelling(prober: Prober) -> Iterator[Finding]:
    if found := list(misspellings(prober)):
        first = found[0]
        message = " ".join(f"{one.written} is no token, though {one.meant} is." for one in found[:4])
        message += " The model gets a misspelt control token as ordinary pieces."
        remedy = f"Write {first.meant}." if first.is_certain else f"Is {first.meant} meant?"
        line = prober.line_that_writes(first.chat, first.written)
        yield prober.finding("control_token_not_in_vocab", Severity.ERROR, message, remedy, first.chat, line)
