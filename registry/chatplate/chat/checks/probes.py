"""The conversations that the checks render. Each is as small as its purpose allows, since it is the example too."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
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


def text_parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def tools(description: str = PURPOSE, /, **more_properties: Any) -> list[dict[str, Any]]:
    properties = {"port": {"type": "string", "description": "Where from."}, **more_properties}
    parameters = {"type": "object", "properties": properties, "required": ["port"]}
    return [{"type": "function", "function": {"name": TOOL, "description": description, "parameters": parameters}}]


def swapped(chat: Chat, text: str, other: str) -> Chat:
    """A copy of the chat, with one text replaced in its messages and tools."""
    messages = [one | {"content": other} if one["content"] == text else one for one in chat.messages]
    offered = [
        {**tool, "function": {key: other if value == text else value for key, value in tool["function"].items()}}
        for tool in chat.tools or []
    ]
    return replace(chat, messages=messages, tools=offered or None)


def with_reply(prompt: Chat, reply: Message) -> Chat:
    return replace(prompt, messages=[*prompt.messages, reply], add_generation_prompt=False)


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
# What each role says, the first time and later. `call` is a reply that calls a tool, and `aside` one with text too.
_MESSAGES = {
    "system": [_SYSTEM, say("system", LATER_RULE)],
    "developer": [say("developer", "Give times in full.")],
    "user": [_USER, _NEXT, say("user", "Is there a night boat?")],
    "assistant": [_REPLY, _LAST],
    "call": [_CALL, _CALL],
    "aside": [_call({"port": PORT}, content="Let me look.")],
    "tool": [_result(), _result("Berths at 08:15")],
    "function": [say("function", RESULT, name=TOOL)],
}


@cache
def _generated(roles: str, has_tools: bool, has_prompt: bool) -> Chat:
    names = roles.split()
    messages = [_MESSAGES[name][names[:place].count(name)] for place, name in enumerate(names)]
    PROBES.append(Chat(messages, tools() if has_tools else None, add_generation_prompt=has_prompt))
    return PROBES[-1]


def chat_of(roles: str, *, with_tools: bool = False, prompt: bool | None = None) -> Chat:
    """The probe with these roles in turn. By default it ends with a generation prompt, unless it ends with a reply."""
    has_tools = with_tools or "call" in roles or "aside" in roles
    return _generated(
        roles, has_tools, not roles.endswith(("assistant", "call", "aside")) if prompt is None else prompt
    )


PROMPT = chat_of("user")
NO_PROMPT = chat_of("user", prompt=False)
EXCHANGE = chat_of("user assistant")
SECOND_PROMPT = chat_of("user assistant user")
TWO_EXCHANGES = chat_of("user assistant user assistant")
SYSTEM = chat_of("system user")
SYSTEM_EXCHANGE = chat_of("system user assistant")
SYSTEM_SECOND_PROMPT = chat_of("system user assistant user")
FOREIGN_TEXT = _probe(say("user", FOREIGN))
# What a template may cut, escape, format or take for a repeat.
_LAID_OUT = 'Fares & "rates":\n\n    <b>{0}</b>  100% it\'s\n\\ ' + "On we sail. " * 400 + "Done."
LAID_OUT = _probe(say("system", f"A {_LAID_OUT}"), say("user", f"B {_LAID_OUT}"), say("assistant", f"C {_LAID_OUT}"))
LAID_OUT_ALONE = Chat(LAID_OUT.messages[1:])  # for a template with no system role
REPEATED = _probe(_USER, _REPLY, _USER)
EMPTY_TEXTS = _probe(say("user", ""), say("assistant", ""), _NEXT)

_probe(_USER, documents=[{"title": "Timetable", "text": RESULT}])  # only for diffs, fixes and conversions

PARTS = _probe(say("user", text_parts(QUESTION, FOLLOW_UP)))
REPLY_PARTS = _probe(_USER, say("assistant", text_parts(ANSWER, LAST_ANSWER)), _NEXT)
SYSTEM_PARTS = _probe(say("system", text_parts(RULE, LATER_RULE)), _USER)
EMPTY_CALLS = _probe(_USER, _REPLY | {"tool_calls": []}, _NEXT)
NULL_CALLS = _on_server(Chat([_USER, _REPLY | {"tool_calls": None}, _NEXT], add_generation_prompt=True))

PREFILL = _probe(_USER, _REPLY, continue_final_message=True)
THOUGHTS = [(_probe(_USER, reply), _probe(_USER, reply, _NEXT)) for reply in (_THINKS_INLINE, _THINKS_APART)]


def thinking_between(opener: str, closer: str) -> tuple[Chat, Chat]:
    """A reply with reasoning between these delimiters: as the last turn, and followed by a question."""
    messages = [_USER, say("assistant", f"{opener}{THOUGHT}{closer}{ANSWER}")]
    return Chat(messages), Chat([*messages, _NEXT], add_generation_prompt=True)


TOOLS = chat_of("user", with_tools=True)
TWO_TOOLS = _probe(_USER, tools=_two_tools())
SYSTEM_TOOLS = chat_of("system user", with_tools=True)
CALL = chat_of("user call")
CALL_RESULT = chat_of("user call tool")
ROUND_TRIP = chat_of("user call tool assistant user")
TWO_ROUNDS = chat_of("user call tool call tool")
BARE_RESULT = chat_of("user tool", with_tools=True)
RESULT_PARTS = _probe(_USER, _CALL, _result(text_parts(RESULT)), tools=tools())
CALL_WITH_TEXT = chat_of("user aside")
PARALLEL = _probe(_USER, _call({"port": PORT}, {"port": OTHER_PORT}), tools=_two_tools())
PARALLEL_RESULTS = _probe(*PARALLEL.messages, _result(), _result(LAST_ANSWER, 2), tools=_two_tools())
NULL_CONTENT = _probe(_USER, _call({"port": PORT}, content=None), tools=tools())
NULL_CONTENT_ON_SERVER = _on_server(NULL_CONTENT)
STRING_ARGUMENTS = _on_server(Chat([_USER, _call(json.dumps({"port": PORT}))], tools=tools()))
AWKWARD_CALL = _probe(_USER, _call(AWKWARD_ARGUMENTS), tools=tools())
FALSY_CALL = _probe(_USER, _call({"port": PORT, "cabins": 0, "pets": False}), tools=tools())
BARE_CALL = _probe(_USER, _call({}), tools=tools())
NESTED_CALL = _probe(_USER, _call({"port": PORT, "crew": {"cook": True}}), tools=tools())
FOREIGN_TOOLS = _probe(_USER, tools=tools(FOREIGN))
FOREIGN_PARAMETER = _probe(_USER, tools=tools(day={"type": "string", "description": FOREIGN}))
FOREIGN_CALL = _probe(_USER, _call({"port": FOREIGN}), tools=tools())
FOREIGN_RESULT = _probe(_USER, _CALL, _result(FOREIGN), tools=tools())

# Parameters that are named like a mapping's methods, or like a schema's own keywords.
CLASHING_NAMES = (
    "items",
    "keys",
    "values",
    "get",
    "type",
    "description",
    "properties",
    "required",
    "name",
    "enum",
    "default",
    "nullable",
)
_CLASHING = {name: {"type": "string", "description": f"The {name} aboard."} for name in CLASHING_NAMES}
_CARGO = {
    "type": "object",
    "properties": {"items": {"type": "string", "description": "Crates."}},
    "description": "A load.",
}
CLASHING_TOOLS = _probe(_USER, tools=tools(**_CLASHING, cargo=_CARGO))
CLASHING_CALL = _probe(
    _USER, _call({"port": PORT, **{name: f"Spare {name}" for name in CLASHING_NAMES}}), tools=tools()
)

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

LONG = Chat(
    [say(("user", "assistant")[turn % 2], f"Ferry number {turn}.") for turn in range(41)], add_generation_prompt=True
)


def _in_every_position() -> Iterator[Chat]:
    """Yields short chats with each role in each position, with tools and without."""
    for usual, roles in (
        ("user", "system developer user assistant tool function"),
        ("user assistant", "system developer user assistant"),
        ("user assistant user", "system developer user assistant tool"),
        ("system user", "system developer"),
        ("", "system developer"),
    ):
        names = usual.split()
        for role, place in product(roles.split(), range(len(names) + 1)):
            if place or role not in ("tool", "function"):  # a result never opens a chat
                yield chat_of(" ".join([*names[:place], role, *names[place:]]))
    for role in ("system", "developer", "user"):
        yield chat_of(f"{role} user", with_tools=True)
        yield chat_of(f"user call tool {role}")
    yield chat_of("system user assistant system user")
    yield chat_of("system user call tool assistant")
    yield chat_of("user aside tool")
    for roles in ("system user", "user system", "user developer", "user assistant user", "user call tool"):
        yield chat_of(roles, prompt=False)
    yield chat_of("user assistant", prompt=True)


_PLAIN = (PROMPT, NO_PROMPT, EXCHANGE, SECOND_PROMPT, TWO_EXCHANGES, SYSTEM, SYSTEM_SECOND_PROMPT, SYSTEM_EXCHANGE)
USUAL = (*_PLAIN, TOOLS, SYSTEM_TOOLS, CALL_RESULT, ROUND_TRIP, TWO_ROUNDS, CALL_WITH_TEXT)
ROLE_ORDERS = list(dict.fromkeys([*USUAL, *_in_every_position()]))

# Between them, these reach most of what a switch can change.
SWITCHED = (
    PROMPT,
    _probe(_SYSTEM, _USER, _THINKS_APART, _NEXT, _LAST | {"reasoning_content": "Noon follows dawn."}),
    _probe(_USER, _CALL | {"reasoning_content": THOUGHT}, _result(), tools=tools()),
)
