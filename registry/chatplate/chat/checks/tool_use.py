"""Checks of tool definitions, calls and results. A template that knows no tools has none of these faults."""

import json
import re
from collections.abc import Iterator

from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.prober import Prober
from chatplate.chat.checks.probes import OTHER_PORT, PORT, QUESTION, RESULT

DOUBLE_ENCODED = f'\\"port\\": \\"{PORT}'
_READS_CALLS = r"\btool_calls\b(?![>|])"


def check_definitions(prober: Prober) -> Iterator[Finding]:
    if (cause := prober.crash(probes.TOOLS)) and not prober.crash(probes.PROMPT):
        message = f"It fails on a simple tool: {cause}."
        remedy = "Read tools as {'type': 'function', 'function': {...}}."
        yield prober.finding("template_crashes_on_schema", Severity.ERROR, message, remedy, probes.TOOLS)
        return
    for chat, text, fault in (
        (probes.TOOLS, probes.TOOL, "they never reach the prompt"),
        (probes.SYSTEM_TOOLS, probes.TOOL, "they vanish if there is a system message"),
        (probes.TWO_TOOLS, probes.TOOL, "only one of two is written"),
        (probes.TWO_TOOLS, probes.OTHER_TOOL, "only one of two is written"),
        *([(probes.ROUND_TRIP, probes.PURPOSE, "they vanish after the first turn")] if prober.renders_tools else []),
        (probes.TOOLS, "port", "their parameters are left out"),
    ):
        is_lost = prober.text(chat) and not re.search(rf"(?<![a-z]){re.escape(text)}(?![a-z])", prober.text(chat))
        if (prober.renders_calls or prober.renders_tools) and is_lost:
            message = f"The template handles tools, but not their definitions: {fault}."
            remedy = "Write each entry of `tools` near the start."
            line = prober.line_that_mentions([r"\btools\b", _READS_CALLS])
            severity = Severity.WARNING if text == "port" else Severity.ERROR
            yield prober.finding("tools_ignored", severity, message, remedy, chat, line)
            break
    crashes = [name for name, chat in probes.SCHEMAS.items() if prober.crash(chat)]
    if crashes and prober.text(probes.TOOLS):
        chat = probes.SCHEMAS[crashes[0]]
        message = f"It fails on valid schemas that have {'; '.join(crashes)}. The first cause: {prober.crash(chat)}."
        remedy = "Assume no key of a schema, and write values with tojson."
        severity = Severity.ERROR if crashes[0] in probes.COMMON_SCHEMAS else Severity.WARNING
        yield prober.finding("template_crashes_on_schema", severity, message, remedy, chat)


def check_parameter_names(prober: Prober) -> Iterator[Finding]:
    """Finds parameters that vanish or crash because of their name, such as `items` or `type`."""
    describes = "Where from." in prober.text(probes.TOOLS)
    for chat, usual, is_written, text, code in (
        (probes.CLASHING_TOOLS, probes.TOOLS, describes, "The {} aboard.", "tools_ignored"),
        (probes.CLASHING_CALL, probes.CALL, prober.renders_calls, "Spare {}", "tool_calls_dropped"),
    ):
        remedy = "Treat the names under `properties`, and those of a call's arguments, as the user's data."
        if (cause := prober.crash(chat)) and prober.text(usual):
            message = f"It fails when a parameter has a name such as items, type or properties: {cause}."
            yield prober.finding("template_crashes_on_schema", Severity.WARNING, message, remedy, chat)
        elif is_written and (lost := [one for one in probes.CLASHING_NAMES if prober.loses(chat, text.format(one))]):
            message = f"A parameter vanishes with no error if it is named {' or '.join(lost)}."
            line = prober.line_that_mentions([rf"""["']{lost[0]}["']\s*[,\]]""", rf"\b{lost[0]}\b"])
            yield prober.finding(code, Severity.WARNING, message, remedy, chat, line)


def check_calls(prober: Prober) -> Iterator[Finding]:
    line = prober.line_that_mentions([_READS_CALLS])
    if not prober.renders_calls:
        if line and (cause := prober.crash(probes.CALL)) and prober.text(probes.TOOLS):
            message = f"It fails on a tool call: {cause}."
            yield prober.finding("template_crashes", Severity.ERROR, message, "Fix the expression there.", probes.CALL)
        elif prober.renders_tools and prober.loses(probes.CALL, PORT):
            message = "It offers tools, but a reply's tool_calls vanish. Calls must be written into its content."
            remedy = "Write each entry of tool_calls, or refuse it with raise_exception."
            line = line or prober.line_that_writes(probes.EXCHANGE, probes.ANSWER)
            yield prober.finding("tool_calls_dropped", Severity.WARNING, message, remedy, probes.CALL, line)
        return
    remedy = "Loop over all of tool_calls, or refuse more than one with raise_exception."
    if prober.loses(probes.PARALLEL, PORT) or prober.loses(probes.PARALLEL, OTHER_PORT):
        message = "Of two tool calls in one turn, one vanishes with no error."
        yield prober.finding("parallel_tool_calls", Severity.ERROR, message, remedy, probes.PARALLEL, line)
    elif OTHER_PORT in (calls := prober.between(probes.PARALLEL, QUESTION) or "") and _mixes_names(calls):
        message = "Of two tool calls in one turn, one is written under the other's name."
        yield prober.finding("parallel_tool_calls", Severity.ERROR, message, remedy, probes.PARALLEL, line)
    elif cause := prober.crash(probes.PARALLEL):
        message = f"It fails on two tool calls in one turn: {cause}."
        yield prober.finding("parallel_tool_calls", Severity.ERROR, message, remedy, probes.PARALLEL)
    if prober.loses(probes.CALL_WITH_TEXT, PORT):
        message = "A call vanishes with no error when its turn has text as well."
        remedy = "Write both the content and tool_calls."
        yield prober.finding("tool_calls_dropped", Severity.ERROR, message, remedy, probes.CALL_WITH_TEXT, line)
    if "cars" in prober.text(probes.AWKWARD_CALL) and any(
        prober.loses(probes.FALSY_CALL, key) for key in ("cabins", "pets")
    ):
        message, remedy = "An argument whose value is 0 or false vanishes with no error.", "Write every argument."
        yield prober.finding("tool_calls_dropped", Severity.ERROR, message, remedy, probes.FALSY_CALL, line)
    if fault := _bare_call_fault(prober):
        message, remedy = f"A call with no arguments {fault}.", "Write empty arguments as any others."
        yield prober.finding("tool_calls_dropped", Severity.WARNING, message, remedy, probes.BARE_CALL, line)


def _bare_call_fault(prober: Prober) -> str | None:
    usual, bare = (prober.between(chat, QUESTION) or "" for chat in (probes.CALL, probes.BARE_CALL))
    if cause := prober.crash(probes.BARE_CALL):
        return f"fails: {cause}"
    if bare and probes.TOOL in usual and probes.TOOL not in bare:
        return "vanishes with no error"
    return "is written with no value after its key, which is not JSON" if re.search(r'"\w+":\s*[,}]', bare) else None


def _mixes_names(calls: str) -> bool:
    return (probes.TOOL in calls) != (probes.OTHER_TOOL in calls)


def check_results(prober: Prober) -> Iterator[Finding]:
    if not (prober.renders_calls or prober.renders_tools):
        return
    line = prober.line_that_mentions([r"""["']tool["']"""])
    results = [RESULT, probes.LAST_ANSWER] if OTHER_PORT in prober.text(probes.PARALLEL) else [RESULT]
    if any(prober.loses(probes.PARALLEL_RESULTS, text) for text in results):
        message = "Of two tools' results, one vanishes with no error, so the model never sees it."
        remedy = "Write the content of each message whose role is 'tool'."
        yield prober.finding("tool_result_dropped", Severity.ERROR, message, remedy, probes.PARALLEL_RESULTS, line)
    if not prober.renders_calls:
        return
    accepts_results = RESULT in prober.text(probes.BARE_RESULT) + prober.text(probes.CALL_RESULT)
    sequences = [probes.CALL_RESULT, probes.ROUND_TRIP, probes.TWO_ROUNDS]
    for chat in sequences + [probes.PARALLEL_RESULTS] * bool(prober.text(probes.PARALLEL)):
        if cause := prober.refusal(chat):
            message = f"It refuses the usual order of question, call and result: {cause}"
            remedy = "Let results follow a call, and a reply follow them."
            severity = Severity.ERROR if accepts_results or line else Severity.WARNING
            yield prober.finding("role_order_rejected", severity, message, remedy, chat)
            return
        if cause := prober.crash(chat):
            message = f"It fails on a tool's result: {cause}."
            yield prober.finding("template_crashes", Severity.ERROR, message, "Fix the expression there.", chat)
            return


def check_arguments(prober: Prober) -> Iterator[Finding]:
    if not prober.renders_calls:
        return
    remedy = "Write the arguments as they are if they are a string, and with tojson if they are not."
    if prober.needs_string_arguments:
        message = "It takes a call's arguments only as a JSON string, though transformers documents a mapping."
        line = prober.line_that_writes(probes.CALL, PORT)
        finding = prober.finding("tool_args_mapping_fails", Severity.WARNING, message, remedy, probes.CALL, line)
        assert finding.example
        finding.example.messages, finding.example.prompt = list(probes.CALL.messages), None
        yield finding
    elif fault := _not_json(prober):
        line = prober.line_that_writes(probes.AWKWARD_CALL, "Quay")
        yield prober.finding("tool_args_not_json", Severity.ERROR, fault, remedy, probes.AWKWARD_CALL, line)
    elif "{'cook'" in prober.text(probes.NESTED_CALL) and "port=" not in prober.text(probes.NESTED_CALL):
        message = "An argument that is an object is written as a Python literal, which is not JSON."
        line = prober.line_that_writes(probes.NESTED_CALL, "{'cook'")
        yield prober.finding("tool_args_not_json", Severity.WARNING, message, "Use tojson.", probes.NESTED_CALL, line)
    chat = probes.STRING_ARGUMENTS
    if DOUBLE_ENCODED in prober.text(probes.CALL) and not prober.needs_string_arguments:
        message, line = "A call's arguments are encoded twice.", prober.line_that_writes(probes.CALL, DOUBLE_ENCODED)
        yield prober.finding("tool_args_double_encoded", Severity.ERROR, message, remedy, probes.CALL, line)
    elif DOUBLE_ENCODED in prober.text(chat):
        message = "Arguments that arrive as a JSON string, as the OpenAI API sends them, are encoded a second time."
        line = prober.line_that_writes(chat, DOUBLE_ENCODED)
        yield prober.finding("tool_args_double_encoded", Severity.WARNING, message, remedy, chat, line)
    elif prober.crash(chat) or prober.loses(chat, PORT):
        fault = f"fail: {prober.crash(chat)}" if prober.crash(chat) else "vanish"
        message = f"Arguments that arrive as a JSON string, as the OpenAI API sends them, {fault}."
        remedy = "Have the server parse them first."
        yield prober.finding("tool_args_string_fails", Severity.INFO, message, remedy, chat)


def _not_json(prober: Prober) -> str | None:
    """Why arguments that are written as JSON are not valid JSON. Tags and call syntax are not judged."""
    written = prober.between(probes.AWKWARD_CALL, QUESTION) or ""
    if re.search(r"'(port|cars|deck)'[:,]", written):
        return "A call's arguments are written as a Python literal, with single quotes, True and None."
    if re.search(r"&(#34|quot);port", written):
        return "A call's arguments are escaped for HTML."
    if start := re.search(r'\{\s*"(port|cars|deck)"\s*:', written):
        try:
            parsed = json.JSONDecoder().raw_decode(written, start.start())[0]
        except ValueError:
            return "A call's arguments look like JSON but do not parse: quotes, booleans or null are not encoded."
        if any(parsed[key] != value for key, value in probes.AWKWARD_ARGUMENTS.items() if key in parsed):
            return "A call's arguments change their values or types when they are written."
    return None
