"""Checks that every role's text, in every position and however the chat ends, is written once or refused."""

import re
from collections import Counter
from collections.abc import Iterator

from chatplate.chat.checks import probes
from chatplate.chat.checks.continuations import THINKING_SWITCH, reasoning_delimiters
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.prober import MAX_SWITCHES, Prober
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
    if all(prober.loses(probes.SECOND_PROMPT, one["content"]) for one in probes.SECOND_PROMPT.messages):
        message, remedy = "No message reaches the prompt as it was given.", "Is this the template? Write each content."
        yield prober.finding("text_dropped", Severity.ERROR, message, remedy, probes.SECOND_PROMPT, 1)
        return
    switched = [prober.under(chat, switch) for switch in prober.switches for chat in probes.SWITCHED]
    reported, header = set(), (prober.before_reply or "").removeprefix(prober.after_last_question or "")
    header = header if header.strip() and not prober.opening.endswith(header) else ""  # what opens only a reply
    for chat in (*probes.ROLE_ORDERS, *switched):
        for code, severity, problem, role in _faults(prober, chat, header):
            if (code, severity) not in reported:
                reported.add((code, severity))
                roles = ", ".join(message["role"] for message in chat.messages)
                message = f"{problem} The chat's roles: {roles}{'; tools are given' * bool(chat.tools)}."
                remedy = "Write each message's content once and in order, or refuse it with raise_exception."
                line = prober.line_that_mentions([f"[\"']{role}[\"']", _LOOP])
                yield prober.finding(code, severity, message, remedy, chat, line)


def check_unusual_texts(prober: Prober) -> Iterator[Finding]:
    """Finds a crash, or a lost or changed text, when messages are many, long, laid out, repeated or empty."""
    if not prober.text(probes.SECOND_PROMPT) or prober.loses(probes.SECOND_PROMPT, probes.ANSWER):
        return
    has_system = probes.RULE in prober.text(probes.SYSTEM_EXCHANGE)
    for chat, code, kind in (
        (
            probes.LAID_OUT if has_system else probes.LAID_OUT_ALONE,
            "text_altered",
            "long, with line breaks and symbols",
        ),
        (probes.LONG, "text_dropped", f"{len(probes.LONG.messages)} in number"),
        (probes.REPEATED, "text_dropped", "repeated"),
        (probes.EMPTY_TEXTS, "text_dropped", "empty"),
    ):
        texts = Counter(message["content"] for message in chat.messages)
        if cause := prober.crash(chat):
            message = f"It fails when the messages are {kind}: {cause}."
            yield prober.finding("template_crashes", Severity.WARNING, message, "Fix the expression there.", chat)
        elif prober.text(chat) and any(prober.text(chat).count(text) < count for text, count in texts.items()):
            message = f"When the messages are {kind}, some of their text is lost or changed with no error."
            line = prober.line_that_mentions([_LOOP])
            yield prober.finding(code, Severity.WARNING, message, "Write each content as it is.", chat, line)


def check_switches(prober: Prober) -> Iterator[Finding]:
    """Finds a crash under a thinking switch, or under a value that the template itself compares a variable with."""
    for name, value in prober.outline.switches[:MAX_SWITCHES]:
        is_meant = isinstance(value, str) or (isinstance(value, bool) and THINKING_SWITCH.fullmatch(name))
        for usual in probes.SWITCHED if is_meant else ():
            if prober.text(usual) and (cause := prober.crash(chat := prober.under(usual, (name, value)))):
                message = f"It fails: {cause}."
                yield prober.finding("template_crashes", Severity.WARNING, message, "Fix the expression there.", chat)


def _faults(prober: Prober, chat: Chat, header: str) -> Iterator[tuple[str, Severity, str, str]]:
    """Yields (code, severity, problem, role) for each message that is lost, repeated, misplaced or under `header`."""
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
        elif role != "assistant" and header and output.text.endswith(header, 0, start):
            severity = Severity.INFO if role == "function" else Severity.WARNING
            yield "role_confused", severity, f"The {role} message is written as the assistant's own words.", role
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
