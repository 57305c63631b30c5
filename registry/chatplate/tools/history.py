"""A chat with calls and results: read from OpenAI's or transformers' shape, and written as a template takes it."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from pydantic import BaseModel

from chatplate.chat.template import Message, has_unstorable_characters
from chatplate.errors import InvalidInputError
from chatplate.tools.calls import ToolCall, as_message, call_id

ROLES = ("system", "developer", "user", "assistant", "tool")


def read_history(messages: object) -> list[Message]:
    """Validates a chat. Each content becomes a string, each call a ToolCall, and each result is tied to its call."""
    if not isinstance(messages, list | tuple) or not messages:
        raise _invalid("The chat must be a list of messages, with one at least.")
    history: list[Message] = []
    unanswered: list[ToolCall] = []
    for number, given in enumerate(messages, 1):
        try:
            message = _read_message(given, sum(len(one.get("tool_calls", ())) for one in history))
            if message["role"] == "tool":
                call = _answered(message, unanswered)
                message |= {"tool_call_id": call.id, "name": call.name}
            elif unanswered:
                raise _no_result(unanswered[0])
        except InvalidInputError as error:
            raise _invalid(f"Message {number}: {error}") from error
        unanswered += message.get("tool_calls", [])
        history.append(message)
    if unanswered:
        raise _no_result(unanswered[0])
    if history[-1]["role"] not in ("user", "tool"):
        raise _invalid("The chat leaves nothing to answer. End it with a user's message or a tool's result.")
    return history


def _read_message(given: object, earlier_calls: int) -> Message:
    fields = given.model_dump() if isinstance(given, BaseModel) else given
    if not isinstance(fields, Mapping) or fields.get("role") not in ROLES:
        raise _invalid(f"Write it as an object whose role is one of {', '.join(ROLES)}.")
    message = {key: value for key, value in fields.items() if value is not None}
    message["role"] = "system" if message["role"] == "developer" else message["role"]
    message["content"] = _text(message.get("content", ""), is_result=message["role"] == "tool")
    if calls := message.pop("tool_calls", None):
        if message["role"] != "assistant" or not isinstance(calls, list):
            raise _invalid("Give tool_calls as a list, in an assistant's message.")
        message["tool_calls"] = [_read_call(one, index) for index, one in enumerate(calls, earlier_calls)]
    if has_unstorable_characters(message["content"] + json.dumps(calls, ensure_ascii=False, default=str)):
        raise _invalid("It holds a NUL or an unpaired surrogate. Save it as UTF-8 text.")
    return message


def _text(content: Any, *, is_result: bool) -> str:
    if isinstance(content, str):
        return content
    parts: list[Any] = content if isinstance(content, list) and content else [None]
    if all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts):
        return "".join(str(part.get("text", "")) for part in parts)
    if is_result:
        return json.dumps(content, ensure_ascii=False, default=str)
    raise _invalid("Give its content as a string, or as text parts.")


def _read_call(given: Any, index: int) -> ToolCall:
    try:
        function = given.get("function", given)
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        call = ToolCall(name=function["name"], arguments=arguments, id=given.get("id"))
    except (AttributeError, KeyError, ValueError, RecursionError) as error:
        raise _invalid('Write each call as {"id", "function": {"name", "arguments": a JSON object}}.') from error
    return call.model_copy(update={"id": call_id(call, index)})


def _answered(result: Message, unanswered: list[ToolCall]) -> ToolCall:
    """Finds the call that a result answers: by its id, else by its tool's name, else in order."""
    key, wanted = ("id", result["tool_call_id"]) if "tool_call_id" in result else ("name", result.get("name"))
    if (call := next((one for one in unanswered if wanted in (None, getattr(one, key))), None)) is None:
        raise _invalid("This result answers no call. Put it after the call, with that call's id as tool_call_id.")
    unanswered.remove(call)
    return call


def _no_result(call: ToolCall) -> InvalidInputError:
    return _invalid(f'The call of {call.name} has no result. Add {{"role": "tool", "tool_call_id": "{call.id}", ...}}.')


def _invalid(message: str) -> InvalidInputError:
    return InvalidInputError(message, code="invalid_chat")


def with_native_calls(history: Sequence[Message], *, as_strings: bool) -> list[Message]:
    """The messages for a template that writes calls. Results go in their calls' order, as many omit the ids."""
    messages: list[Message] = []
    for is_result, group in groupby(history, lambda message: message["role"] == "tool"):
        if is_result:
            ids = [call["id"] for call in messages[-1]["tool_calls"]]
            messages += sorted(group, key=lambda result: ids.index(result["tool_call_id"]))
        else:
            messages += (
                one | {"tool_calls": as_message(one["tool_calls"], as_strings=as_strings)["tool_calls"]}
                if "tool_calls" in one
                else one
                for one in group
            )
    return messages


def with_calls_as_text(history: Sequence[Message]) -> list[Message]:
    """The messages for a template that writes no calls, with calls and results as plain text."""
    messages: list[Message] = []
    for is_result, group in groupby(history, lambda message: message["role"] == "tool"):
        if is_result:
            told = "\n".join(f"{result['name']} returned: {result['content']}" for result in group)
            messages.append({"role": "user", "content": f"{told}\nUse this to answer my question."})
        else:
            messages += ({"role": one["role"], "content": _with_json_calls(one)} for one in group)
    return messages


def _with_json_calls(message: Message) -> str:
    calls = [call.model_dump(exclude={"id"}) for call in message.get("tool_calls", [])]
    return "\n".join(filter(None, [message["content"], json.dumps(calls, ensure_ascii=False)[1:-1]]))
