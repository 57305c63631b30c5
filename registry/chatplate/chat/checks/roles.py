"""Checks that every role's text, in every position and however the chat ends, is written once or refused."""

import re
from collections.abc import Iterator

from chatplate.chat.checks import probes
from chatplate.chat.checks.continuations import reasoning_delimiters
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.prober import Prober
from chatplate.chat.rendering import Chat
from chatplate.chat.template import Message

_USUAL_ORDER = re.compile(r"(system )?(user (assistant tool )*(assistant |$))+")
_INSTRUCTIONS = ("system", "developer")
_LOOP = r"\bfor\s+\w+\s+in\s+\w*messages"


def check_plain_chats(prober: Prober) -> Iterator[Finding]:
    """Finds crashes and refusals on the chats that every template must render."""
    for chat in (probes.PROMPT, probes.EXCHANGE, probes.SECOND_PROMPT, probes.TWO_EXCHANGES):
        if cause := prober.crash(chat):
            message = f"It fails on a plain chat: {cause}."
            yield prober.finding("template_crashes", Severity.ERROR, message, "Fix the expression there.", chat)
        elif cause := prober.refusal(chat):
            # A template for one question, or one that insists on a system message, says so itself.
            severity = Severity.WARNING if prober.text(probes.SYSTEM) or prober.text(probes.PROMPT) else Severity.ERROR
            message = f"It refuses a plain chat: {cause}"
            yield prober.finding("role_order_rejected", severity, message, "Let user and assistant alternate.", chat)
    if (cause := prober.crash(probes.SYSTEM)) and not prober.crash(probes.PROMPT):
        message, remedy = f"It fails on a system message: {cause}.", "Write it, or refuse it with raise_exception."
        yield prober.finding("template_crashes", Severity.ERROR, message, remedy, probes.SYSTEM)
    if prober.text(probes.SYSTEM) and prober.text(probes.SECOND_PROMPT) and prober.refusal(probes.SYSTEM_SECOND_PROMPT):
        message = f"After a system message it refuses a second turn: {prober.refusal(probes.SYSTEM_SECOND_PROMPT)}"
        remedy = "Leave the system message out of the count of turns."
        yield prober.finding("role_order_rejected", Severity.ERROR, message, remedy, probes.SYSTEM_SECOND_PROMPT)


def check_texts(prober: Prober) -> Iterator[Finding]:
    switched = [prober.under(chat, switch) for switch in prober.switches for chat in probes.SWITCHED]
    reported = set()
    for chat in (*probes.ROLE_ORDERS, *switched):
        for code, severity, problem, role in _faults(prober, chat):
            if (code, severity) not in reported:
                reported.add((code, severity))
                roles = ", ".join(message["role"] for message in chat.messages)
                message = f"{problem} The chat's roles: {roles}{'; tools are given' * bool(chat.tools)}."
                remedy = "Write each message's content once and in order, or refuse it with raise_exception."
                line = prober.line_that_mentions([f"[\"']{role}[\"']", _LOOP])
                yield prober.finding(code, severity, message, remedy, chat, line)


def _faults(prober: Prober, chat: Chat) -> Iterator[tuple[str, Severity, str, str]]:
    """Yields (code, severity, problem, role) for each message that is lost, repeated or out of order."""
    output, last = prober.output(chat), -1
    for place, message in enumerate(chat.messages):
        if output.error or not (text := message["content"]):
            continue
        role, start = message["role"], output.text.find(text)
        if start < 0:
            code, whose = _loss(message, place)
            yield code, _severity(prober, chat, message), f"{whose} vanishes with no error.", role
        elif output.text.count(text) > 1:
            severity = Severity.WARNING if role in _INSTRUCTIONS else _severity(prober, chat, message)
            yield "text_reordered", severity, f"The {role} message {text!r} is written more than once.", role
        elif role not in _INSTRUCTIONS:  # templates gather those at the start, or beside the last question
            if start < last:
                yield "text_reordered", _severity(prober, chat, message), "Messages are written out of order.", role
            last = start


def _loss(message: Message, place: int) -> tuple[str, str]:
    if message.get("tool_calls"):
        return "call_text_dropped", "The text of a reply that also calls a tool"
    if message["role"] == "system" and place:
        return "later_system_dropped", "A later system message"
    return {
        "system": ("system_dropped", "The system message"),
        "developer": ("developer_dropped", "A developer message, which OpenAI's clients send as the system's,"),
        "tool": ("tool_result_dropped", "A tool's result"),
        "function": ("unknown_role_dropped", "A message with a role that it does not know"),
    }.get(message["role"], ("text_dropped", f"The {message['role']}'s message {message['content']!r}"))


def _severity(prober: Prober, chat: Chat, message: Message) -> Severity:
    if message["role"] == "function":
        return Severity.INFO
    is_rare = chat.variables or not _has_usual_order(chat)
    is_training_text = message["role"] == "system" and not chat.add_generation_prompt
    lacks_feature = message["role"] == "tool" and not (prober.renders_calls or prober.renders_tools)
    return Severity.WARNING if is_rare or is_training_text or lacks_feature else Severity.ERROR


def _has_usual_order(chat: Chat) -> bool:
    roles = [message["role"] for message in chat.messages]
    has_bare_result = "tool" in roles and not any(message.get("tool_calls") for message in chat.messages)
    prompts_twice = chat.add_generation_prompt and roles[-1] == "assistant"
    has_aside = any(message.get("tool_calls") and message["content"] for message in chat.messages)
    return bool(_USUAL_ORDER.fullmatch(" ".join([*roles, ""]))) and not (has_bare_result or prompts_twice or has_aside)


def check_quoted_delimiters(prober: Prober) -> Iterator[Finding]:
    """Finds text that is lost when a message other than a reply quotes a delimiter such as </think>."""
    if not (delimiters := reasoning_delimiters(prober)):
        return
    trials = [
        (usual, text, role, probes.swapped(usual, text, f"{text} {delimiters[1]} Thanks."))
        for usual, text, role in (
            (probes.SECOND_PROMPT, probes.QUESTION, "user"),
            (probes.SYSTEM, probes.RULE, "system"),
            (probes.CALL_RESULT, probes.RESULT, "tool"),
        )
    ]
    prober.prefetch(chat for *_, chat in trials)
    for usual, text, role, chat in trials:
        if text in prober.text(usual) and prober.loses(chat, text):
            message = f"A {role} message that quotes {delimiters[1]} loses its text up to there, with no error."
            line = prober.line_that_mentions([re.escape(delimiters[1])])
            yield prober.finding("text_dropped", Severity.WARNING, message, "Cut only replies there.", chat, line)
