"""Checks of the other forms in which clients and servers pass a message."""

import re
from collections.abc import Iterator

from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.prober import Prober
from chatplate.chat.checks.probes import ANSWER, FOLLOW_UP, QUESTION
from chatplate.chat.rendering import Chat

_PRINTED_PART = re.compile(r"""["']type["']: ?["']text["']""")
_NULL_WORDS = re.compile("None|null")
ESCAPED = re.compile(r"\\+u(00f8|6e21)|\\xf8|&#(248|xf8);|%C3%B8", re.IGNORECASE)


def parts_fault(prober: Prober, chat: Chat, *texts: str) -> str | None:
    if cause := prober.crash(chat):
        return f"fails: {cause}"
    if _PRINTED_PART.search(prober.text(chat)):
        return "is printed as a raw list"
    return "loses text with no error" if any(prober.loses(chat, text) for text in texts) else None


def check_parts(prober: Prober) -> Iterator[Finding]:
    if prober.needs_parts:
        message = "It needs content as a list of parts: content that is a plain string fails or is lost."
        remedy = "Write the content as it is, if it is a string."
        line = prober.line_that_mentions([r"\bcontent\b"])
        finding = prober.finding("content_string", Severity.WARNING, message, remedy, probes.PROMPT, line)
        assert finding.example
        finding.example.messages, finding.example.prompt = list(probes.PROMPT.messages), None
        yield finding
    for chat, plain, texts, whose in (
        (probes.PARTS, probes.PROMPT, (QUESTION, FOLLOW_UP), "A user's"),
        (probes.REPLY_PARTS, probes.SECOND_PROMPT, (ANSWER, probes.LAST_ANSWER), "An assistant's"),
        (probes.SYSTEM_PARTS, probes.SYSTEM, (probes.RULE, probes.LATER_RULE), "A system message's"),
        (probes.RESULT_PARTS, probes.CALL_RESULT, (probes.RESULT,), "A tool result's"),
    ):
        if texts[0] in prober.text(plain) and (fault := parts_fault(prober, chat, *texts)):
            message = f"{whose} content as a list of text parts {fault}."
            remedy = "Join the parts' text when the content is not a string."
            line = None if prober.crash(chat) else prober.line_that_writes(plain, texts[0])
            yield prober.finding("content_parts", Severity.WARNING, message, remedy, chat, line)
            return


def check_null_content(prober: Prober) -> Iterator[Finding]:
    if not prober.text(probes.CALL):
        return
    usual = len(_NULL_WORDS.findall(prober.text(probes.CALL)))
    for chat in (probes.NULL_CONTENT, probes.NULL_CONTENT_ON_SERVER):
        line, is_printed = None, len(words := _NULL_WORDS.findall(prober.text(chat))) > usual
        if is_printed:
            fault, line = f"puts the word {words[-1]} in the prompt", prober.line_that_writes(chat, words[-1])
        elif prober.renders_calls and (error := prober.output(chat).error):
            fault = f"fails: {error.cause}"
        elif prober.renders_calls and prober.loses(chat, probes.PORT):
            fault = "loses the call"
        else:
            continue
        # A crash is loud, and callers get round it with an empty string.
        is_silent = prober.renders_calls and chat.normalize and not prober.output(chat).error
        where = "" if chat.normalize else " transformers hides this by dropping the key; other servers do not."
        message = f"A tool call whose content is null {fault}.{where}"
        remedy = "Treat missing and null content as empty: (message.content or '')."
        severity = Severity.ERROR if is_silent else Severity.WARNING
        yield prober.finding("content_none", severity, message, remedy, chat, line)
        return


def check_empty_calls(prober: Prober) -> Iterator[Finding]:
    if ANSWER not in prober.text(probes.SECOND_PROMPT):
        return
    for chat, value in ((probes.EMPTY_CALLS, "an empty list"), (probes.NULL_CALLS, "null")):
        if ANSWER not in prober.text(chat):
            error = prober.output(chat).error
            fault = f"fails: {error.cause}" if error else "loses its text with no error."
            message = f"A reply whose tool_calls is {value}, as OpenAI-style clients send it, {fault}"
            remedy = "Test whether tool_calls holds anything, not whether it is defined."
            line = None if error else prober.line_that_mentions(["tool_calls"])
            yield prober.finding("empty_tool_calls_drops_content", Severity.WARNING, message, remedy, chat, line)
            return


def check_escaping(prober: Prober) -> Iterator[Finding]:
    for chat, where in (
        (probes.FOREIGN_TEXT, "a message"),
        (probes.FOREIGN_TOOLS, "a tool's definition"),
        (probes.FOREIGN_PARAMETER, "a tool's parameters"),
        (probes.FOREIGN_CALL, "a call's arguments"),
        (probes.FOREIGN_RESULT, "a tool's result"),
    ):
        if escape := ESCAPED.search(prober.text(chat)):
            message = f"Non-ASCII text in {where} reaches the model as escapes, such as {escape[0]}."
            remedy = "Drop ensure_ascii from tojson."
            line = prober.line_that_writes(chat, escape[0])
            yield prober.finding("non_ascii_escaped", Severity.ERROR, message, remedy, chat, line)
            return
