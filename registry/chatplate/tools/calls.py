"""JSON tool calls: how a model is asked for one, and how its reply is read."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from chatplate.tools.schemas import Tool

FinishReason = Literal["tool_calls", "stop", "length", "invalid_call"]

_CALL_START = re.compile(r'\{\s*"(?:name|arguments)"\s*:')


class ToolCall(BaseModel):
    name: str
    arguments: dict[str, Any]


class Completion(BaseModel):
    """An invalid or cut-off call is never listed as a call: its text is `content`, and `error` says why."""

    content: str | None = None
    tool_calls: list[ToolCall] = []
    finish_reason: FinishReason
    error: str | None = None


def describe_tools(tools: Sequence[Tool], *, required: bool) -> str:
    listing = "\n".join(json.dumps(tool.as_function(), ensure_ascii=False) for tool in tools)
    when = "Answer by calling one of them." if required else "Call one if it helps; if not, answer in words."
    return (
        f"You have these functions:\n{listing}\n\n{when} "
        'A call is one JSON object and nothing else: {"name": <function name>, "arguments": <arguments>}'
    )


def read_reply(text: str, tools: Sequence[Tool], *, finished: bool) -> Completion:
    """A reply holds a call wherever a call object starts, so text or a code fence around one is allowed."""
    start = _CALL_START.search(text) if tools else None
    if start is None:
        return Completion(content=text.strip(), finish_reason="stop" if finished else "length")
    try:
        call = ToolCall.model_validate(json.JSONDecoder().raw_decode(text, start.start())[0])
    except (ValueError, RecursionError):
        if not finished:
            return Completion(content=text, finish_reason="length", error="the call was cut off")
        return Completion(content=text, finish_reason="invalid_call", error="not a JSON call object")
    tool = next((tool for tool in tools if tool.name == call.name), None)
    if fault := tool.fault_in(call.arguments) if tool else f"no tool is named {call.name!r}":
        return Completion(content=text, finish_reason="invalid_call", error=fault)
    return Completion(content=text[: start.start()].strip() or None, tool_calls=[call], finish_reason="tool_calls")
