"""Checks that the generation prompt matches the text before a reply in a finished chat."""

from collections.abc import Iterator
from dataclasses import replace

from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.prober import Prober
from chatplate.chat.checks.probes import LAST_ANSWER
from chatplate.chat.checks.turns import end_of_turn
from chatplate.chat.formats import REASONING_DELIMITER
from chatplate.chat.rendering import Chat


def missing_generation_prompt(prober: Prober) -> str | None:
    """The reply's header, if add_generation_prompt fails to write it."""
    prompt, header = prober.prompt_ending, prober.before_reply
    if prompt is None or header is None or prompt != prober.after_last_question:
        return None
    rest = header.removeprefix(prompt) if header.startswith(prompt) else header.removeprefix(prompt.strip())
    return rest.rstrip(" ") if rest.strip() and rest != header.strip(" ") * bool(prompt.strip()) else None


def check_generation_prompt(prober: Prober) -> Iterator[Finding]:
    prompt, header = prober.prompt_ending, prober.before_reply
    if prompt is None or header is None:
        return
    line = prober.line_that_mentions(["add_generation_prompt"])
    starts_reply = prompt.startswith(header) and prompt.removeprefix(header).strip()
    if missing := missing_generation_prompt(prober):
        message = f"add_generation_prompt adds nothing, though a reply opens with {missing!r}."
        remedy = "Write that opening at the end, if add_generation_prompt is set."
        yield prober.finding("generation_prompt_ignored", Severity.ERROR, message, remedy, probes.PROMPT, line)
    elif prober.after_last_question in (header, header.rstrip(" ")) and _opens_reply(prober, header):
        message = "It opens a new reply even when add_generation_prompt is off, which spoils training text."
        remedy = "Write the opening only if add_generation_prompt is set."
        yield prober.finding("generation_prompt_ignored", Severity.WARNING, message, remedy, probes.EXCHANGE, line)
    elif chat := _prompt_left_out(prober):
        message = "add_generation_prompt adds nothing to this chat, though it does to a plain one."
        remedy = "Write the opening of a reply whenever add_generation_prompt is set."
        # After a result, some models are meant to go on in the same turn.
        severity = Severity.WARNING if chat is probes.CALL_RESULT else Severity.ERROR
        yield prober.finding("generation_prompt_ignored", severity, message, remedy, chat, line)
    elif prompt not in (header, header.rstrip(" ")) and not (
        starts_reply or REASONING_DELIMITER.search(prompt + header)
    ):
        message = f"A prompt ends with {prompt!r}, but in a finished chat {header!r} precedes a reply."
        remedy = "Make the two alike, so that the model is prompted as it was trained."
        is_ignored = prompt == prober.after_last_question and prompt.strip() != header.strip()
        code = "generation_prompt_ignored" if is_ignored else "generation_prompt_mismatch"
        yield prober.finding(code, Severity.WARNING, message, remedy, probes.PROMPT, line)


def _opens_reply(prober: Prober, header: str) -> bool:
    """Whether the header follows a finished reply too, unlike the end of a user's turn such as [/INST]."""
    opener = header.strip().rpartition("\n")[2]
    after_reply = (prober.after_last_reply or "").strip()
    return bool(opener) and after_reply.endswith(opener) and opener not in end_of_turn(prober)


def _prompt_left_out(prober: Prober) -> Chat | None:
    """The first chat for which add_generation_prompt adds nothing, though it does for a plain chat."""
    if prober.text(probes.PROMPT) == prober.text(probes.NO_PROMPT):
        return None
    chats = [probes.SYSTEM, probes.SECOND_PROMPT, probes.TOOLS, *([probes.CALL_RESULT] if prober.renders_calls else [])]
    chats += [prober.under(probes.PROMPT, switch) for switch in prober.switches]
    without = prober.render([replace(chat, add_generation_prompt=False) for chat in chats])
    added = prober.text(probes.PROMPT).removeprefix(prober.text(probes.NO_PROMPT)).strip().partition("\n")[0]
    for chat, output in zip(chats, without, strict=True):
        if added and output.text and output.text == prober.text(chat):
            answered = probes.with_reply(chat, probes.say("assistant", LAST_ANSWER))
            if prober.text(answered).startswith(output.text + added):
                return chat
    return None
