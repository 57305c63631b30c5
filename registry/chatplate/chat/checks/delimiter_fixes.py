"""The fixes for misspelt and missing delimiters, and the tests that a fix changed nothing else."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from chatplate.chat.checks import probes
from chatplate.chat.checks.format_match import best_match
from chatplate.chat.checks.misspellings import misspellings
from chatplate.chat.checks.prober import Prober
from chatplate.chat.checks.probes import ANSWER
from chatplate.chat.checks.turns import end_of_turn
from chatplate.chat.formats import DELIMITER
from chatplate.chat.rendering import Chat, render_all

MAX_INSERTIONS = 300
_LOOP = re.compile(r"\{%[-+]?\s*for\s+(\w+)\s+in\s+\w*messages")
_LAST_TURN_BLOCK = re.compile(
    r"\{%[-+]?\s*if\s[^%]{0,200}loop\.last[^%]{0,200}%\}[^%]{1,200}\{%[-+]?\s*endif\s*[-+]?%\}"
)


@lru_cache(maxsize=1)
def _spellings(prober: Prober) -> dict[str, str]:
    return {one.written: one.meant for one in misspellings(prober) if one.is_certain}


def _respelt(text: str, spellings: dict[str, str]) -> str:
    # A right token may hold a wrong one, as <|im_end|> holds <|im_end|, so it is matched first.
    either = sorted({*spellings, *spellings.values()}, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, either)), lambda found: spellings.get(found[0], found[0]), text)


def respell(prober: Prober) -> Iterator[str]:
    if spellings := _spellings(prober):
        yield _respelt(prober.source, spellings)


def is_respelt(before: Prober, after: Prober, chat: Chat) -> bool:
    return after.text(chat) == _respelt(before.text(chat), _spellings(before))


@dataclass(frozen=True)
class _Ending:
    token: str
    missing: str  # the token, with the blank space that is missing along with it
    gap: str  # all that should stand between a reply and the next question


@lru_cache(maxsize=1)
def _missing_ending(prober: Prober) -> _Ending | None:
    """The end-of-turn token to add: the one after other replies, after users' turns, or in the nearest format."""
    match, gap = best_match(prober), prober.after_reply
    if match is None or gap is None:
        return None
    eos, closing = prober.special_tokens.get("eos_token", ""), prober.after_last_reply or ""
    if own := DELIMITER.search(end_of_turn(prober)):
        return _Ending(own[0], gap[: own.end()] + _blank_start(gap[own.end() :]), gap)
    if match.is_exact:
        return None  # such a format stops at the next turn's opening
    stops = [*(prober.tokenizer.stop_tokens if prober.tokenizer else ()), *match.format.stop]
    closes_user = prober.after_last_question or ""
    for other, is_sure in ((closing, True), (closes_user, False)):
        if (found := DELIMITER.match(other)) and (is_sure or found[0] in stops):
            missing = found[0] + ("" if _blank_start(gap) else _blank_start(other[found.end() :]))
            return _Ending(found[0], missing, missing + gap)
    return _Ending(eos, eos, eos + gap) if eos and match.format.assistant[1].startswith("{eos}") else None


def _blank_start(text: str) -> str:
    return text.removesuffix(text.lstrip())


def close_replies(prober: Prober) -> Iterator[str]:
    """Yields edited sources that close every reply. One render filters them before the costlier full test."""
    if ending := _missing_ending(prober):
        chat = prober.adapt(probes.TWO_EXCHANGES)
        wanted = re.escape(ANSWER + ending.gap) + f".*{probes.LAST_ANSWER}\\s*{re.escape(ending.token)}"
        for edited in islice(_insertions(prober, ending), MAX_INSERTIONS):
            if prober.is_out_of_time:
                return
            if re.search(wanted, next(render_all(edited, [chat])).text, re.DOTALL):
                yield edited


def _insertions(prober: Prober, ending: _Ending) -> Iterator[str]:
    """Yields the source with the end-of-turn token inserted at each likely place, the simplest edit first."""
    source, pieces = prober.source, [ending.missing]
    if ending.token == prober.special_tokens.get("eos_token") and ending.token not in source:
        pieces = list(ending.missing.partition(ending.token))
    value = " + ".join("eos_token" if len(pieces) > 1 and one == ending.token else repr(one) for one in pieces if one)
    for found in _LAST_TURN_BLOCK.finditer(source):
        for output in ("{{- " + value + " -}}", "{{ " + value + " }}"):
            yield source[: found.start()] + output + source[found.end() :]
    is_last = "messages[-1]['role'] == 'assistant' and not add_generation_prompt"
    block = f"if {is_last} -%}}\n    {{{{- {value} -}}}}\n{{%- endif -%}}\n"
    yield source.rstrip("\n") + "\n{%- " + block
    yield source.removesuffix("\n") + "{% " + block
    for name in dict.fromkeys(_LOOP.findall(source)):
        for text in (value, f"({value} if {name}['role'] == 'assistant' else '')"):
            for place in re.finditer(r"""(?=\s*[+~]\s*["']\\n)|(?=\s*-?\}\})(?<![\s-])""", source):
                yield f"{source[: place.start()]} + {text}{source[place.start() :]}"


def only_closes_replies(before: Prober, after: Prober, chat: Chat) -> bool:
    """Whether the edit only added end-of-turn tokens: at most one for each reply, and never two in a row."""
    ending, old, new = _missing_ending(before), before.text(chat), after.text(chat)
    assert ending
    replies = sum(message["role"] == "assistant" for message in chat.messages)
    token = re.compile(re.escape(ending.token) + r"\s*")
    added, doubled = new.count(ending.token) - old.count(ending.token), re.compile(token.pattern * 2)
    if not 0 < added <= replies or len(doubled.findall(new)) > len(doubled.findall(old)):
        return new == old
    return "".join(token.sub("", new).split()) == "".join(token.sub("", old).split())
