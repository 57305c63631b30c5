"""The conversations that the checks render. Each is as small as its purpose allows, since it is the example too."""

import json
from dataclasses import replace
from typing import Any

from chatplate.chat.rendering import Chat
from chatplate.chat.template import Message

RULE, QUESTION, ANSWER = "Speak like a ferryman.", "Which ferry leaves first?", "The dawn ferry does."
FOLLOW_UP, LAST_ANSWER = "And after that one?", "Then comes the noon boat."
THOUGHT, RESULT, LATER_RULE = "Timetables start early.", "Departs 06:40", "Keep every reply brief."
TOOL, PORT, OTHER_PORT, PURPOSE = "next_ferry", "Oban", "Mallaig", "Look up a sailing."
OTHER_TOOL = "last_ferry"
FOREIGN = "Tromsø 渡船"
AWKWARD_ARGUMENTS = {"port": 'The "Old" Quay', "cars": True, "deck": None}

PROBES: list[Chat] = []


def _probe(*messages: Message, **options: Any) -> Chat:
    options.setdefault("add_generation_prompt", messages[-1]["role"] != "assistant")
    PROBES.append(Chat(messages, **options))
    return PROBES[-1]


def _on_server(chat: Chat) -> Chat:
    PROBES.append(replace(chat, normalize=False))
    return PROBES[-1]


def say(role: str, content: Any, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def as_parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def tools(description: str = PURPOSE, **more_properties: Any) -> list[dict[str, Any]]:
    properties = {"port": {"type": "string", "description": "Where from."}, **more_properties}
    parameters = {"type": "object", "properties": properties, "required": ["port"]}
    return [{"type": "function", "function": {"name": TOOL, "description": description, "parameters": parameters}}]


def _two_tools() -> list[dict[str, Any]]:
    [first] = tools()
    return [first, first | {"function": first["function"] | {"name": OTHER_TOOL}}]


def _without(key: str) -> list[dict[str, Any]]:
    function = {name: value for name, value in tools()[0]["function"].items() if name != key}
    if "parameters" in function:
        function["parameters"].pop(key, None)
    return [{"type": "function", "function": function}]


def _call(*arguments: object, content: str | None = "") -> Message:
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": one}}
        for number, name, one in zip((1, 2), (TOOL, OTHER_TOOL), arguments, strict=False)
    ]
    return say("assistant", content, tool_calls=calls)


def _result(text: Any = RESULT, number: int = 1) -> Message:
    return say("tool", text, tool_call_id=f"call0000{number}", name=TOOL)


_SYSTEM, _USER, _REPLY = say("system", RULE), say("user", QUESTION), say("assistant", ANSWER)
_NEXT, _LAST = say("user", FOLLOW_UP), say("assistant", LAST_ANSWER)
_THINKS_INLINE = say("assistant", f"<think>{THOUGHT}</think>{ANSWER}")
_THINKS_APART = say("assistant", ANSWER, reasoning_content=THOUGHT)
_CALL = _call({"port": PORT})

PROMPT = _probe(_USER)
NO_PROMPT = _probe(_USER, add_generation_prompt=False)
EXCHANGE = _probe(_USER, _REPLY)
SECOND_PROMPT = _probe(_USER, _REPLY, _NEXT)
TWO_EXCHANGES = _probe(_USER, _REPLY, _NEXT, _LAST)
SYSTEM = _probe(_SYSTEM, _USER)
SYSTEM_EXCHANGE = _probe(_SYSTEM, _USER, _REPLY)
SYSTEM_SECOND_PROMPT = _probe(_SYSTEM, _USER, _REPLY, _NEXT)
LATER_SYSTEM = _probe(_SYSTEM, _USER, _REPLY, say("system", LATER_RULE), _NEXT)
FOREIGN_TEXT = _probe(say("user", FOREIGN))

PARTS = _probe(say("user", as_parts(QUESTION, FOLLOW_UP)))
REPLY_PARTS = _probe(_USER, say("assistant", as_parts(ANSWER, LAST_ANSWER)), _NEXT)
SYSTEM_PARTS = _probe(say("system", as_parts(RULE, LATER_RULE)), _USER)
EMPTY_CALLS = _probe(_USER, _REPLY | {"tool_calls": []}, _NEXT)
NULL_CALLS = _on_server(Chat([_USER, _REPLY | {"tool_calls": None}, _NEXT], add_generation_prompt=True))

PREFILL = _probe(_USER, _REPLY, continue_final_message=True)
PREFILL_AFTER_THOUGHT = _probe(_USER, _THINKS_INLINE, continue_final_message=True)
PREFILL_IN_THOUGHT = _probe(_USER, say("assistant", f"<think>{THOUGHT}"), continue_final_message=True)
THOUGHTS = [(_probe(_USER, reply), _probe(_USER, reply, _NEXT)) for reply in (_THINKS_INLINE, _THINKS_APART)]


def thinking_between(opener: str, closer: str) -> tuple[Chat, Chat]:
    """As THOUGHTS, with a template's own markers."""
    messages = [_USER, say("assistant", f"{opener}{THOUGHT}{closer}{ANSWER}")]
    return Chat(messages), Chat([*messages, _NEXT], add_generation_prompt=True)


TOOLS = _probe(_USER, tools=tools())
TWO_TOOLS = _probe(_USER, tools=_two_tools())
SYSTEM_TOOLS = _probe(_SYSTEM, _USER, tools=tools())
CALL = _probe(_USER, _CALL, tools=tools())
CALL_RESULT = _probe(_USER, _CALL, _result(), tools=tools())
ROUND_TRIP = _probe(_USER, _CALL, _result(), _REPLY, _NEXT, tools=tools())
TWO_ROUNDS = _probe(_USER, _CALL, _result(), _CALL, _result(), tools=tools())
BARE_RESULT = _probe(_USER, _result(), tools=tools())
RESULT_PARTS = _probe(_USER, _CALL, _result(as_parts(RESULT)), tools=tools())
CALL_WITH_TEXT = _probe(_USER, _call({"port": PORT}, content=ANSWER), tools=tools())
PARALLEL = _probe(_USER, _call({"port": PORT}, {"port": OTHER_PORT}), tools=_two_tools())
PARALLEL_RESULTS = _probe(*PARALLEL.messages, _result(), _result(LAST_ANSWER, 2), tools=_two_tools())
NULL_CONTENT = _probe(_USER, _call({"port": PORT}, content=None), tools=tools())
NULL_CONTENT_ON_SERVER = _on_server(NULL_CONTENT)
STRING_ARGUMENTS = _on_server(Chat([_USER, _call(json.dumps({"port": PORT}))], tools=tools()))
AWKWARD_CALL = _probe(_USER, _call(AWKWARD_ARGUMENTS), tools=tools())
NESTED_CALL = _probe(_USER, _call({"port": PORT, "crew": {"cook": True}}), tools=tools())
FOREIGN_TOOLS = _probe(_USER, tools=tools(FOREIGN))
FOREIGN_PARAMETER = _probe(_USER, tools=tools(day={"type": "string", "description": FOREIGN}))
FOREIGN_CALL = _probe(_USER, _call({"port": FOREIGN}), tools=tools())
FOREIGN_RESULT = _probe(_USER, _CALL, _result(FOREIGN), tools=tools())

_DESCRIBED = {"description": "A day."}
_HOUR = {"type": "integer", "description": "An hour."}
# What transformers itself writes for Python functions, then what other sources of schemas write.
COMMON_SCHEMAS = {
    "a list of types": tools(day={"type": ["string", "null"], **_DESCRIBED}),
    "anyOf in place of a type": tools(day={"anyOf": [{"type": "integer"}, {"type": "null"}], **_DESCRIBED}),
    "an array": tools(day={"type": "array", "items": {"type": "integer"}, **_DESCRIBED}),
    "an enum of numbers": tools(day={"type": "integer", "enum": [1, 2], **_DESCRIBED}),
}
RARER_SCHEMAS = {
    "a parameter with no description": tools(day={"type": "string"}),
    "an array with no items": tools(day={"type": "array", **_DESCRIBED}),
    "an object with no properties": tools(day={"type": "object", **_DESCRIBED}),
    "a number as a default": tools(day={"type": "integer", "default": 1, **_DESCRIBED}),
    "an object with properties": tools(day={"type": "object", "properties": {"hour": _HOUR}, **_DESCRIBED}),
    "items with no type": tools(day={"type": "array", "items": {"anyOf": [_HOUR]}, **_DESCRIBED}),
    "no list of required parameters": _without("required"),
    "a tool with no description": _without("description"),
    "a tool with no parameters": _without("parameters"),
}
SCHEMAS = {name: _probe(_USER, tools=offered) for name, offered in (COMMON_SCHEMAS | RARER_SCHEMAS).items()}
