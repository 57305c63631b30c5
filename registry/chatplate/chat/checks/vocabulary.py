"""Checks of a template against its tokenizer."""

import re
from collections.abc import Iterator
from difflib import get_close_matches

from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.prober import Prober
from chatplate.chat.checks.probes import ANSWER, FOLLOW_UP, QUESTION
from chatplate.chat.formats import MARKER
from chatplate.chat.rendering import Chat

_BARRED = re.compile(r"<[|\uff5c] ?[^<>\s|]{1,60} ?(?:[|\uff5c]?>|\|)|<[^<>\s]{1,60}[|\uff5c]>")
_IN_PROSE = re.compile(r"(?<=\w )\S+(?= \w)|(?<=\w )</?\w+>\S*")
_OFTEN_PLAIN = re.compile(r"think|tool|SYS")


def doubled_bos(prober: Prober, chat: Chat) -> str | None:
    text = prober.text(chat).lstrip()
    marker = MARKER.match(text)
    for bos in (prober.special_tokens.get("bos_token"), marker and marker[0]):
        if bos and text.startswith(bos) and text.removeprefix(bos).lstrip().startswith(bos):
            return bos
    bos = prober.special_tokens.get("bos_token")
    is_a_pair = bos == prober.special_tokens.get("eos_token")  # one ends a turn, and one opens the next
    return bos if bos and bos * 2 in text and not is_a_pair else None


def check_bos(prober: Prober) -> Iterator[Finding]:
    line = prober.line_that_mentions(["bos_token"])
    for chat in (probes.PROMPT, probes.SYSTEM, probes.TOOLS, probes.SECOND_PROMPT):
        if bos := doubled_bos(prober, chat):
            message = f"The prompt has {bos} twice in a row."
            yield prober.finding("double_bos", Severity.ERROR, message, "Write it once.", chat, line)
            return
    bos = prober.special_tokens.get("bos_token")
    if not (prober.tokenizer and prober.tokenizer.adds_bos and bos and prober.text(probes.PROMPT)):
        return
    if prober.text(probes.PROMPT).startswith(bos):
        message = f"The tokenizer adds {bos} too, so a caller that tokenizes the rendered text gets it twice."
        remedy = "Tokenize with add_special_tokens=False, as apply_chat_template does."
        yield prober.finding("tokenizer_adds_bos", Severity.INFO, message, remedy, probes.PROMPT, line)
    else:
        message = (
            f"The tokenizer starts other text with {bos}, but apply_chat_template will not: the template has none."
        )
        yield prober.finding("bos_missing", Severity.WARNING, message, "Start it with {{ bos_token }}.", probes.PROMPT)


def check_control_tokens(prober: Prober) -> Iterator[Finding]:
    if not (tokenizer := prober.tokenizer) or not tokenizer.control_tokens:
        return
    known = {*tokenizer.control_tokens, *tokenizer.special_tokens.values()}
    unused = sorted(token for token in tokenizer.control_tokens if token not in prober.source)
    # A tokenizer with no markers of its own was meant to spell out the likes of [INST].
    turn_marker = MARKER if known - set(tokenizer.special_tokens.values()) else _BARRED
    for chat in (probes.SECOND_PROMPT, probes.SYSTEM, probes.ROUND_TRIP):
        pattern = _BARRED if chat.tools else turn_marker
        # A tag that a system prompt merely mentions is no marker.
        text = _IN_PROSE.sub(lambda word: word[0] * bool(_BARRED.search(word[0])), prober.text(chat))
        missing = [
            marker
            for marker in dict.fromkeys([*_BARRED.findall(text), *pattern.findall(text)])
            if marker not in known and (_BARRED.match(marker) or not _OFTEN_PLAIN.search(marker))
        ]
        if missing:
            twins = [twin for marker in missing for twin in get_close_matches(marker.lower(), unused, 1, 0.65)]
            message = f"The tokenizer has no token {', '.join(missing[:6])}, so the model gets ordinary pieces."
            remedy = f"Is {twins[0]} meant?" if twins else "Use the tokenizer's markers, unless it was trained so."
            is_slip = (
                bool(twins and _BARRED.match(missing[0]))
                and not chat.tools
                and any(token in prober.source for token in known)
            )
            severity = Severity.ERROR if is_slip else Severity.WARNING
            line = prober.line_that_writes(chat, missing[0])
            yield prober.finding("control_token_not_in_vocab", severity, message, remedy, chat, line)
            return


def check_stop(prober: Prober) -> Iterator[Finding]:
    tokenizer, between = prober.tokenizer, prober.between(probes.SECOND_PROMPT, ANSWER, FOLLOW_UP)
    if not (tokenizer and tokenizer.stop_tokens and between):
        return
    closing = prober.between(probes.EXCHANGE, ANSWER) or ""
    endings = [(probes.EXCHANGE, closing), (probes.SECOND_PROMPT, between)]
    after_call = MARKER.findall(prober.between(probes.CALL, probes.PORT) or "")
    if prober.renders_calls and after_call and after_call[-1] in tokenizer.control_tokens and closing.strip():
        endings += [(probes.CALL, after_call[-1])] * set(after_call).isdisjoint(tokenizer.stop_tokens)
    for chat, ending in endings:
        if not ending.strip() or any(stop in ending for stop in tokenizer.stop_tokens if _ends(prober, ending, stop)):
            continue
        marker = MARKER.search(ending)
        written = marker[0] if marker else ending.strip()
        message = f"A reply ends with {written}, but generation stops only at {', '.join(tokenizer.stop_tokens)}."
        remedy = f"Close replies with a stop token, or add {written} to eos_token_id in generation_config.json."
        severity = (
            Severity.ERROR if written in tokenizer.control_tokens and tokenizer.knows_all_stops else Severity.WARNING
        )
        yield prober.finding("eos_mismatch", severity, message, remedy, chat, prober.line_that_writes(chat, written))
        return


def _ends(prober: Prober, ending: str, stop: str) -> bool:
    """A stop that comes only after the next turn has opened comes too late."""
    header = prober.between(probes.SECOND_PROMPT, QUESTION, ANSWER) or ""
    return not (header.strip() and header.strip() in ending.partition(stop)[0])
