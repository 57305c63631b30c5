"""Checks that a prompt and the model's continuation of it, once stored as a message, render back to the
same text with balanced delimiters. It is tried with and without reasoning and calls, and under each switch.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.prober import Prober
from chatplate.chat.checks.probes import LAST_ANSWER, THOUGHT, say, with_reply
from chatplate.chat.formats import DELIMITER
from chatplate.chat.rendering import Chat
from chatplate.prefixes import common_prefix_length

THINK = ("<think>", "</think>")
TRIED_SWITCHES = 8
MAX_PAIRS = 16
_REASONING_TAG = re.compile(
    r"(?P<open>[<\[\u25c1])/?(?P<name>[\w:]{0,20}(?:think|thought|reason)\w{0,20}[>\]\u25b7])"
    r"|<\|(?:START|END)_(?P<barred>THINK\w{0,20})\|>",
    re.IGNORECASE,
)
_CALL_TAG = re.compile(r"tool|call|function|invoke|param|arg|action", re.IGNORECASE)
_CLOSERS = ((r"^([<\[])(?=\w)", r"\1/"), ("begin|start", "end"), ("START", "END"))
THINKING_SWITCH = re.compile("(enable_)?(thinking|reasoning)")


@dataclass(frozen=True)
class _Turn:
    """A prompt, and the ways in which the turn that continues it may be stored."""

    prompt: Chat
    reasoning: Literal["open", "closed", "free"]  # as the prompt leaves it
    plain: Chat | None
    reasoned: list[Chat]  # in a field of its own, and in the content as the model wrote it
    reopened: Chat | None  # in the content, with the prompt's opening delimiter put back

    @property
    def stored(self) -> list[Chat]:
        return [chat for chat in (self.plain, *self.reasoned, self.reopened) if chat]


def reasoning_delimiters(prober: Prober) -> tuple[str, str] | None:
    literals = "\0".join(text for _, text in prober.outline.literals)
    if not (tag := _REASONING_TAG.search(literals)):
        return None
    if tag["barred"]:
        return f"<|START_{tag['barred']}|>", f"<|END_{tag['barred']}|>"
    return tag["open"] + tag["name"], f"{tag['open']}/{tag['name']}"


def reasoned_prefills(prober: Prober) -> tuple[str, str]:
    """Two prefills in the template's own reasoning delimiters: a whole reply, and unfinished reasoning."""
    opener, closer = reasoning_delimiters(prober) or THINK
    spelt = (prober.between(chat, probes.QUESTION) or "" for chat, _ in reversed(probes.THOUGHTS))
    pattern = rf"({re.escape(opener)}\s*{THOUGHT})\s*{re.escape(closer)}\s*{probes.ANSWER}"
    found = next(filter(None, (re.search(pattern, text) for text in spelt)), None)
    return (found[0], found[1]) if found else (f"{opener}{THOUGHT}{closer}{probes.ANSWER}", opener + THOUGHT)


def _tail(prober: Prober, chat: Chat, prompt: Chat) -> str:
    """The text that the template writes after the prompt's last message."""
    return prober.between(chat, prompt.messages[-1]["content"]) or ""


def _reasoning_state(
    prober: Prober, prompt: Chat, delimiters: tuple[str, str] | None
) -> Literal["open", "closed", "free"]:
    if delimiters is None:
        return "free"
    opened, closed = map(_tail(prober, prompt, prompt).rfind, delimiters)
    # A delimiter that an instruction only mentions is followed by more words.
    if re.search(r"\w", _tail(prober, prompt, prompt)[max(opened + len(delimiters[0]), closed + len(delimiters[1])) :]):
        return "free"
    return "open" if opened > closed else "closed" if closed >= 0 else "free"


def turns_of(prober: Prober) -> list[_Turn]:
    delimiters, answer = reasoning_delimiters(prober), say("assistant", LAST_ANSWER)
    situations = [(probes.PROMPT, answer), (probes.SYSTEM, answer), (probes.SECOND_PROMPT, answer)]
    if prober.renders_calls:
        situations += [(probes.TOOLS, probes.CALL.messages[-1]), (probes.CALL_RESULT, answer)]
    prompts = [
        (prober.under(prompt, switch), reply)
        for switch in (None, *prober.switches[:TRIED_SWITCHES])
        for prompt, reply in situations
    ]
    prober.prefetch(prompt for prompt, _ in prompts)
    reasons = delimiters is not None or THOUGHT in prober.text(probes.THOUGHTS[1][0])
    turns = []
    for prompt, reply in prompts:
        if not prober.text(prompt):
            continue
        state, reasoned, reopened = _reasoning_state(prober, prompt, delimiters), [], None
        if reasons and state != "closed":
            reasoned.append(with_reply(prompt, reply | {"reasoning_content": THOUGHT}))
        if delimiters and state != "closed":
            rest = f"{THOUGHT}\n{delimiters[1]}\n\n{reply['content']}"
            whole = with_reply(prompt, reply | {"content": f"{delimiters[0]}\n{rest}"})
            reopened = whole if state == "open" else None
            reasoned.append(with_reply(prompt, reply | {"content": rest}) if reopened else whole)
        turns.append(_Turn(prompt, state, None if state == "open" else with_reply(prompt, reply), reasoned, reopened))
    prober.prefetch(chat for turn in turns for chat in turn.stored)
    return turns


def check_continuations(prober: Prober) -> Iterator[Finding]:
    turns, delimiters = turns_of(prober), reasoning_delimiters(prober)
    pairs = _delimiter_pairs(prober)
    stored = [(chat, turn.prompt) for turn in turns for chat in turn.stored]
    pieces = [(chat, _tail(prober, chat, prompt)) for chat, prompt in (*stored, (probes.PARALLEL, probes.TOOLS))]
    earlier = probes.THOUGHTS[1][1]  # templates often write an earlier turn in another branch
    pieces.append((earlier, prober.between(earlier, probes.QUESTION, probes.FOLLOW_UP) or ""))
    results = [(chat, _tail(prober, chat, probes.TOOLS)) for chat in (probes.PARALLEL_RESULTS, probes.TWO_ROUNDS)]
    yield from _first(_unbalanced(prober, chat, text, pairs, delimiters) for chat, text in pieces)
    yield from _first(_unbalanced(prober, chat, text, pairs, None) for chat, text in results)
    yield from _first(_unclosed(prober, chat, prompt) for chat, prompt in stored)
    yield from _first(_lost_reasoning(prober, turn, delimiters) for turn in turns if delimiters)
    yield from _first(_plain_mismatch(prober, turn) or _reasoned_mismatch(prober, turn, delimiters) for turn in turns)


def _first(findings: Iterable[Finding | None]) -> Iterator[Finding]:
    return islice(filter(None, findings), 1)


def _delimiter_pairs(prober: Prober) -> list[tuple[str, str]]:
    """The opening and closing delimiters of tool calls, where the template's source holds both."""
    held = dict.fromkeys(DELIMITER.findall("\0".join(text for _, text in prober.outline.literals)))
    pairs = ((opener, re.sub(old, new, opener)) for opener in held if _CALL_TAG.search(opener) for old, new in _CLOSERS)
    return [(opener, closer) for opener, closer in pairs if closer != opener and closer in held][:MAX_PAIRS]


def _unbalanced(
    prober: Prober, chat: Chat, turn: str, pairs: list[tuple[str, str]], reasoning: tuple[str, str] | None
) -> Finding | None:
    calls = chat.messages[-1].get("tool_calls") or chat.messages[-1]["role"] == "tool"
    for opener, closer in filter(None, (reasoning, *(pairs if calls else ()))):
        opened, closed = len(re.findall(re.escape(opener[:-1]) + r"[ =>\]\u25b7]", turn)), turn.count(closer)
        # Some formats mark a reply that has no reasoning with the closing delimiter alone.
        is_balanced = opened <= closed <= 1 if (opener, closer) == reasoning else opened == closed
        if not is_balanced:
            message = f"A stored reply or result is written with {opened} of {opener} and {closed} of {closer}."
            remedy = "Write each delimiter once for a block, whether or not the reply's content holds it already."
            line = prober.line_that_writes(chat, closer if closed else opener)
            return prober.finding("unbalanced_delimiters", Severity.WARNING, message, remedy, chat, line)
    return None


def _unclosed(prober: Prober, chat: Chat, prompt: Chat) -> Finding | None:
    usual, closing = prober.after_last_reply, prober.between(chat, LAST_ANSWER)
    if closing is None or closing.strip() or not (delimiter := DELIMITER.search(usual or "")):
        return None
    message = f"This reply is not closed with {delimiter[0]} as a plain one is, so training never teaches the stop."
    remedy, line = "Close every assistant turn.", prober.line_that_writes(chat, LAST_ANSWER)
    return prober.finding("end_of_turn_missing", Severity.WARNING, message, remedy, chat, line)


def _continues(prober: Prober, chat: Chat, prompt: Chat) -> bool:
    """Whether the chat's text starts with the prompt's. A trailing space belongs to the reply's first token."""
    return prober.text(chat).startswith(prober.text(prompt).rstrip(" "))


def _mismatch(prober: Prober, chat: Chat, expected: str, what: str) -> Finding:
    same = common_prefix_length(expected, prober.text(chat))
    start = max(same - 20, 0)
    message = (
        f"The prompt and {what} read {expected[start : same + 40]!r}, "
        f"but once that is stored the chat is written as {prober.text(chat)[start : same + 40]!r}."
    )
    remedy = "Make the finished chat start with the prompt, so that the model is prompted as it was trained."
    line = prober.line_that_mentions(["add_generation_prompt"])
    return prober.finding("generation_prompt_mismatch", Severity.WARNING, message, remedy, chat, line)


def _plain_mismatch(prober: Prober, turn: _Turn) -> Finding | None:
    if turn.plain is None or not prober.text(turn.plain) or _continues(prober, turn.plain, turn.prompt):
        return None
    # A prompt may open reasoning in words, or with a delimiter that is not known here.
    if any(THOUGHT in prober.text(chat) and _continues(prober, chat, turn.prompt) for chat in turn.reasoned[:1]):
        return None
    reply = turn.plain.messages[-1]["content"]
    return _mismatch(prober, turn.plain, prober.text(turn.prompt) + reply, "a reply" if reply else "a tool call")


def _lost_reasoning(prober: Prober, turn: _Turn, delimiters: tuple[str, str]) -> Finding | None:
    if not turn.reasoned or not all(prober.loses(chat, THOUGHT) for chat in turn.reasoned):
        return None
    message = "The reasoning of the last reply vanishes with no error, so it cannot be trained."
    remedy, line = "Keep it in the last turn.", prober.line_that_mentions([re.escape(delimiters[1])])
    return prober.finding("reasoning_dropped", Severity.WARNING, message, remedy, turn.reasoned[-1], line)


def _reasoned_mismatch(prober: Prober, turn: _Turn, delimiters: tuple[str, str] | None) -> Finding | None:
    prompt, written = prober.text(turn.prompt), [chat for chat in turn.reasoned if prober.text(chat)]
    if turn.reasoning != "open":
        written = [chat for chat in written if THOUGHT in prober.text(chat)]
    if not (written and delimiters):
        return None
    kept = [chat for chat in written if THOUGHT in prober.text(chat) and _continues(prober, chat, turn.prompt)]
    if not kept:
        return _mismatch(
            prober, written[-1], prompt + turn.reasoned[-1].messages[-1]["content"], "the model's reasoning"
        )
    # The template has shown how the model spells its turn. Stored as it is, that must give the same text.
    expected = prober.text(kept[0])
    spelt = expected[len(prompt.rstrip(" ")) :].partition(LAST_ANSWER)
    if not spelt[1] or not set(DELIMITER.findall(spelt[0])) <= set(delimiters):  # else a server has to parse it
        return None
    raw = with_reply(turn.prompt, say("assistant", spelt[0].lstrip(" ") + LAST_ANSWER))
    if raw.messages == turn.reasoned[-1].messages:
        raw = turn.reasoned[-1]
    if prober.output(raw).error or prober.text(raw) == expected:
        return None
    return _mismatch(prober, raw, expected, "the model's reasoning")


def check_thinking_switch(prober: Prober) -> Iterator[Finding]:
    delimiters = reasoning_delimiters(prober)
    for name, value in prober.outline.switches if delimiters else ():
        if THINKING_SWITCH.fullmatch(name) and isinstance(value, bool):
            chat = prober.under(probes.PROMPT, (name, value))
            if _reasoning_state(prober, chat, delimiters) == ("closed" if value else "open"):
                does = "closes reasoning, so the model cannot" if value else "opens reasoning, so the model must"
                message, remedy = f"The prompt {does} think.", f"Test the value of {name}, the right way round."
                line = prober.line_that_mentions([name])
                yield prober.finding("thinking_switch_wrong", Severity.WARNING, message, remedy, chat, line)
