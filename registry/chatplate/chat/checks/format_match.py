"""Which catalogued format a template writes, or which it is nearest to, and what ends its replies."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache, lru_cache

from chatplate.chat.catalogue import formats
from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Finding, NearestFormat, Severity
from chatplate.chat.checks.prober import STAND_IN_TOKENS, Prober
from chatplate.chat.checks.probes import QUESTION, RULE
from chatplate.chat.formats import DELIMITER, ChatFormat

MAX_GAP_CHARS = 300
SHORTLIST = 6
_EMPTY_REASONING = re.compile(r"(<think>\s*)?</think>\s*")
_PLACES = ("Between a question and its reply", "Between a reply and the next question")
_VERIFY = "Only the weights can settle which is right: run `chatplate verify`."


@dataclass(frozen=True)
class _Gaps:
    """The text that a template writes around the messages of a plain chat."""

    turns: tuple[str, str]  # as in _PLACES
    opening: str
    system: tuple[str, str]  # before a system message, and from it to the question


@dataclass(frozen=True)
class Match:
    """A catalogue format, with the text between turns as the template writes it and as the format has it."""

    format: ChatFormat
    is_exact: bool
    written: tuple[str, str]
    expected: tuple[str, str]

    @property
    def nearest(self) -> NearestFormat:
        differences = [
            f"{place} it writes {written!r}, where {self.format.name} has {expected!r}."
            for place, written, expected in zip(_PLACES, self.written, self.expected, strict=True)
            if written != expected
        ]
        return NearestFormat(name=self.format.name, differences=differences)


@cache
def catalogued_text() -> str:
    """All the text that the catalogue's formats write around messages."""
    return " ".join(text for one in formats().values() for text in (one.prefix, *one.system, *one.user, *one.assistant))


@cache
def catalogued_delimiters() -> frozenset[str]:
    return frozenset(DELIMITER.findall(catalogued_text()))


def _filled(text: str, tokens: Mapping[str, str]) -> str:
    return text.replace("{bos}", tokens.get("bos_token", "")).replace("{eos}", tokens.get("eos_token", ""))


@lru_cache(maxsize=8)
def _catalogued_gaps(bos: str, eos: str) -> list[tuple[ChatFormat, _Gaps]]:
    """Each format's gaps, from its fields: compiling all the templates would take ten times as long as a check."""

    def gaps(one: ChatFormat) -> _Gaps:
        def fill(*texts: str, round: str = "1") -> str:
            return _filled("".join(texts), {"bos_token": bos, "eos_token": eos}).replace("{round}", round)

        (before, after), start, user = one.system, one.prefix or "{bos}" * one.bos, one.user[0]
        is_own_turn = one.system_rule == "own_turn"
        system = (fill(start, before), fill(after, user)) if is_own_turn else (fill(start, user, before), fill(after))
        opening = one.preamble.join(system) if one.preamble or one.always_system else fill(start, user)
        turns = fill(one.user[1], one.assistant[0]), fill(one.assistant[1], user, round="2")
        return _Gaps(turns, opening, system)

    return [(one, gaps(one)) for one in formats().values()]


def best_match(prober: Prober) -> Match | None:
    """The catalogue format that the template writes, or is nearest to. None if it cannot write a second turn."""
    header = prober.before_reply
    between = prober.after_reply
    if header is None or between is None:
        return None
    before, _, after = prober.text(probes.SYSTEM).rpartition(QUESTION)[0].partition(RULE)
    opening, system = prober.opening[-MAX_GAP_CHARS:], (before[-MAX_GAP_CHARS:], after[:MAX_GAP_CHARS])
    written = _Gaps((header[:MAX_GAP_CHARS], between[:MAX_GAP_CHARS]), opening, system)
    return _best_match(written, *(prober.special_tokens.get(name, "") for name in ("bos_token", "eos_token")))


@lru_cache(maxsize=64)
def _best_match(written: _Gaps, bos: str, eos: str) -> Match:
    catalogued = _catalogued_gaps(bos, eos)
    turns = _without_empty_reasoning(written.turns)
    alike = [(one, gaps) for one, gaps in catalogued if gaps.turns == written.turns]
    alike = alike or [(one, gaps) for one, gaps in catalogued if _without_empty_reasoning(gaps.turns) == turns]
    if not (is_exact := bool(alike)):
        words = _words(turns)
        alike = sorted(catalogued, key=lambda pair: -len(words & (other := _words(pair[1].turns))) / len(words | other))
        distances = {one.name: _distance(turns, gaps.turns) for one, gaps in alike[:SHORTLIST]}
        alike = [(one, gaps) for one, gaps in alike if distances.get(one.name) == min(distances.values())]

    def rank(pair: tuple[ChatFormat, _Gaps]) -> tuple[float, bool]:
        """Breaks a tie between formats with the same turns, by how they open and by their stop token."""
        opening = [text.removeprefix(bos) for text in (pair[1].opening[-MAX_GAP_CHARS:], *pair[1].system)]
        ours = [text.removeprefix(bos) for text in (written.opening, *written.system)]
        return _distance(ours, opening), "{eos}" in pair[0].stop

    best, gaps = min(alike, key=rank) if len(alike) > 1 else alike[0]
    return Match(best, is_exact, turns, _without_empty_reasoning(gaps.turns))


def _without_empty_reasoning(turns: tuple[str, str]) -> tuple[str, str]:
    return _EMPTY_REASONING.sub("", turns[0]), turns[1]


def _words(texts: tuple[str, str]) -> set[str]:
    return {"", *re.findall(r"\w+|[^\w\s]+", " ".join(texts).lower())}


def _distance(ours: Sequence[str], theirs: Sequence[str]) -> float:
    pairs = zip(ours, theirs, strict=True)
    return sum(1 - SequenceMatcher(None, one, other, autojunk=False).ratio() for one, other in pairs if one != other)


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def unclosed_format(prober: Prober) -> tuple[ChatFormat, str] | None:
    """The format that the template would write if it did not leave out the end-of-turn token, and that token."""
    if not (prober.tokenizer and (match := best_match(prober))) or match.is_exact:
        return None
    before_reply, after_reply = map(_without_spaces, match.written)
    controls, eos = prober.tokenizer.control_tokens, prober.special_tokens.get("eos_token", "")
    if not after_reply.startswith(tuple(controls)):  # a format in plain words may be meant to stop at the next turn
        return None
    for one, gaps in _catalogued_gaps(prober.special_tokens.get("bos_token", ""), eos):
        stop = next(iter(one.stop), "").replace("{eos}", eos)
        before, after = map(_without_spaces, _without_empty_reasoning(gaps.turns))
        if stop in controls and after == stop + after_reply and before in (before_reply, stop + before_reply):
            return one, stop
    return None


def stop_tokens(prober: Prober) -> list[str]:
    """The tokens that end a reply, followed by any that ends a tool call."""
    if unclosed := unclosed_format(prober):
        return [unclosed[1]]
    closing = prober.after_last_reply or ""
    between = prober.after_reply or ""
    eos, match = prober.special_tokens.get("eos_token"), best_match(prober)
    controls = prober.tokenizer.control_tokens if prober.tokenizer else {}
    ending = closing.strip() or between.strip()
    if match and match.is_exact and (stops := [_filled(stop, prober.special_tokens) for stop in match.format.stop]):
        stops = [stop for stop in stops if stop]
    elif configured := [
        stop
        for stop in (prober.tokenizer.stop_tokens if prober.tokenizer else ())
        if stop in closing and stop in between
    ]:
        stops = configured[:1]
    elif first := next((token for token in (eos, *controls) if token and ending.startswith(token)), None):
        stops = [first]
    else:
        stops = DELIMITER.findall(ending)[:1] or ending.splitlines()[:1]
    after_call = prober.delimiters_after_call if prober.renders_calls else []
    if after_call and closing.strip() and set(after_call).isdisjoint(stops) and "/" not in after_call[-1]:
        stops.append(after_call[-1])
    if prober.tokenizer is None and STAND_IN_TOKENS["eos_token"] not in prober.source:
        return ["{eos}" if stop == eos else stop for stop in stops]
    return stops


def check_format(prober: Prober) -> Iterator[Finding]:
    if not (match := best_match(prober)):
        return
    chat = probes.SECOND_PROMPT
    expected = _formats_of_tokenizer(prober)
    if not match.is_exact and (_is_near_miss(match) or (not expected and _has_other_stop(prober, match))):
        message = f"It is nearly {match.format.name}. {' '.join(match.nearest.differences)}"
        differing = next(ours for ours, theirs in zip(match.written, match.expected, strict=True) if ours != theirs)
        line = prober.line_that_writes(chat, (DELIMITER.findall(differing) or [differing.strip()])[-1])
        yield prober.finding("format_near_miss", Severity.WARNING, message, _VERIFY, chat, line)
    elif expected and not (match.is_exact and match.format in expected):
        ours = match.format.name if match.is_exact else "another format"
        message = (
            f"It writes {ours}, but the model stops at {expected[0].stop[0]}, which ends {expected[0].name}'s turns."
        )
        line = prober.line_that_writes(chat, QUESTION)
        yield prober.finding("wrong_format_for_model", Severity.WARNING, message, _VERIFY, chat, line)


def _is_near_miss(match: Match) -> bool:
    """Whether it differs only in blank space, in letter case, or in the words between the same delimiters."""
    ours, theirs = "".join(match.written), "".join(match.expected)
    if _without_spaces(ours.lower()) == _without_spaces(theirs.lower()):
        return True
    return len(delimiters := DELIMITER.findall(theirs)) > 2 and DELIMITER.findall(ours) == delimiters


def _has_other_stop(prober: Prober, match: Match) -> bool:
    """Whether it only ends turns with EOS in place of the format's own stop token, which the tokenizer has."""
    eos, controls = prober.special_tokens.get("eos_token"), prober.tokenizer.control_tokens if prober.tokenizer else {}
    ours, theirs = "".join(match.written), "".join(match.expected)
    return any(eos and stop in controls and ours.replace(eos, stop) == theirs for stop in match.format.stop)


def _formats_of_tokenizer(prober: Prober) -> list[ChatFormat]:
    """The formats whose delimiters the tokenizer has, and that end a turn with one of its stop tokens."""
    if not (tokenizer := prober.tokenizer):
        return []
    stops = {*tokenizer.stop_tokens, tokenizer.special_tokens.get("eos_token")}
    return [
        one
        for one in formats().values()
        if stops.intersection(one.stop)
        and all(
            tokenizer.id_of(delimiter) is not None for delimiter in DELIMITER.findall("".join(one.user + one.assistant))
        )
    ]
