"""The fixes for misspelt and missing delimiters, and the tests that a fix changed nothing else."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from chatplate.chat.checks import probes
from chatplate.chat.checks.format_match import best_match, unclosed_format
from chatplate.chat.checks.misspellings import misspellings
from chatplate.chat.checks.prober import Prober
from chatplate.chat.checks.probes import ANSWER, FOLLOW_UP, LAST_ANSWER, QUESTION
from chatplate.chat.checks.turns import end_of_turn
from chatplate.chat.formats import DELIMITER
from chatplate.chat.rendering import Chat, render_all

MAX_INSERTIONS = 600
_LOOP = re.compile(r"\{%[-+]?\s*for\s+(\w+)\s+in\s+\w*messages")
_IN_EXPRESSION = re.compile(r"""(?=\s*[+~]\s*["']\\?[n\n])|(?=\s*-?\}\})(?<![\s-])""")
_TAG_EDGE = re.compile(r"-?\}\}|\{\{-?|\{%-?(?=\s*(?:elif|else|endif|endfor)\b)")
_TEXTS = {"system": [probes.RULE], "user": [QUESTION, FOLLOW_UP], "assistant": [ANSWER, LAST_ANSWER]}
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
        yield _respelt(prober.source, {wrong.replace("\\", "\\\\"): right for wrong, right in spellings.items()})


def is_respelt(before: Prober, after: Prober, chat: Chat) -> bool:
    return after.text(chat) == _respelt(before.text(chat), _spellings(before))


@dataclass(frozen=True)
class _Ending:
    token: str
    missing: str  # the token, with the blank space that is missing along with it
    gap: str  # all that should stand between a reply and the next question
    roles: Sequence[str] = ("assistant",)  # whose turns lack it


@lru_cache(maxsize=1)
def _missing_ending(prober: Prober) -> _Ending | None:
    """The end-of-turn token to add: the one after other replies, after users' turns, or in the nearest format."""
    match, gap = best_match(prober), prober.after_reply
    if match is None or gap is None:
        return None
    eos, closing = prober.special_tokens.get("eos_token", ""), prober.after_last_reply or ""
    if unclosed := unclosed_format(prober):
        one, token = unclosed
        closings = {role: getattr(one, role)[1].replace("{eos}", eos) for role in _TEXTS}
        missing = token if _blank_start(gap) else closings["assistant"]
        roles = [role for role, closing in closings.items() if closing.startswith(token)]
        return _Ending(token, missing, missing + gap, ["assistant"] if token in (prober.before_reply or "") else roles)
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


def close_turns(prober: Prober) -> Iterator[str]:
    """Yields edited sources that close every turn. One render filters them before the costlier full test."""
    if not (ending := _missing_ending(prober)):
        return
    has_system = "system" in ending.roles and probes.RULE in prober.text(probes.SYSTEM)
    chat = prober.adapt(Chat([probes.say("system", probes.RULE)] * has_system + [*probes.TWO_EXCHANGES.messages]))
    texts = [text for role in ending.roles for text in _TEXTS[role] if has_system or role != "system"]
    wanted = re.escape(ANSWER + ending.gap) + f".*{LAST_ANSWER}\\s*{re.escape(ending.token)}"

    def unclosed(prompt: str) -> set[str]:
        return {text for text in texts if text + ending.missing.rstrip() not in prompt}

    def closes_call(edited: str) -> bool:
        prompt = next(render_all(edited, [prober.adapt(probes.CALL)])).text
        return not prober.renders_calls or ending.token in prompt.rpartition(probes.PORT)[2]

    source, old = prober.source, next(render_all(prober.source, [chat])).text
    for _ in ending.roles:  # each role may have a branch of its own, and so need an edit of its own
        partial, without_calls = None, []
        for edited in islice(_insertions(source, prober, ending), MAX_INSERTIONS):
            if prober.is_out_of_time:
                return
            new = next(render_all(edited, [chat])).text
            closed = len(unclosed(old) - unclosed(new))
            if unclosed(new) <= {LAST_ANSWER} and re.search(wanted, new, re.DOTALL):
                if closes_call(edited):
                    yield edited
                else:  # right too, if the format ends a call otherwise
                    without_calls.append(edited)
            elif not partial and closed > 0 and len(new) - len(old) == closed * len(ending.missing):
                partial = edited, new
        yield from without_calls
        if not partial:
            return
        source, old = partial


def _insertions(source: str, prober: Prober, ending: _Ending) -> Iterator[str]:
    """Yields the source with the end-of-turn token inserted at each likely place, the simplest edit first."""
    pieces = [ending.missing]
    match = best_match(prober)
    is_literal = ending.token in source or (match and ending.token in match.format.stop)
    if ending.token == prober.special_tokens.get("eos_token") and not is_literal:
        pieces = list(ending.missing.partition(ending.token))
    value = " + ".join("eos_token" if len(pieces) > 1 and one == ending.token else repr(one) for one in pieces if one)
    for found in _LAST_TURN_BLOCK.finditer(source):
        for output in ("{{- " + value + " -}}", "{{ " + value + " }}"):
            yield source[: found.start()] + output + source[found.end() :]
    is_last = "messages[-1]['role'] == 'assistant' and not add_generation_prompt"
    block = f"if {is_last} -%}}\n    {{{{- {value} -}}}}\n{{%- endif -%}}\n"
    yield source.rstrip("\n") + "\n{%- " + block
    yield source.removesuffix("\n") + "{% " + block
    if not (loops := list(_LOOP.finditer(source))):
        return
    guarded = (f"({value} if {name}['role'] == 'assistant' else '')" for name in dict.fromkeys(one[1] for one in loops))
    for text in (value, *guarded):
        for place in _IN_EXPRESSION.finditer(source, loops[0].end()):
            yield f"{source[: place.start()]} + {text}{source[place.start() :]}"
        # As a tag of its own, which takes over its neighbour's control of blank space.
        for tag in _TAG_EDGE.finditer(source, loops[0].end()):
            edge = tag[0]
            new = f"}}}}{{{{ {text} {edge}" if edge.endswith("}") else f"{{{{{edge[2:]} {text} }}}}{edge}"
            yield source[: tag.start()] + new + source[tag.end() :]


def only_closes_turns(before: Prober, after: Prober, chat: Chat) -> bool:
    """Whether the edit only added end-of-turn tokens: at most one for each turn, and never two in a row."""
    ending, old, new = _missing_ending(before), before.text(chat), after.text(chat)
    assert ending
    turns = sum(len(ending.roles) > 1 or message["role"] == "assistant" for message in chat.messages)
    token = re.compile(re.escape(ending.token) + r"\s*")
    added, doubled = new.count(ending.token) - old.count(ending.token), re.compile(token.pattern * 2)
    if not 0 < added <= turns or len(doubled.findall(new)) > len(doubled.findall(old)):
        return new == old
    return "".join(token.sub("", new).split()) == "".join(token.sub("", old).split())
