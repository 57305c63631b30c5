"""Works out how any chat template writes tool calls, by rendering calls whose every part can be recognised."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from chatplate.chat.formats import DELIMITER, Delimiters
from chatplate.chat.rendering import render
from chatplate.chat.template import Message
from chatplate.errors import InvalidInputError, TemplateError, TemplateLimitError
from chatplate.tools.call_format import (
    ARGUMENTS,
    ID,
    INDEX,
    NAME,
    SLOT,
    CallFormat,
    Notation,
    Pairs,
    shared_end,
    shared_start,
)
from chatplate.tools.calls import ToolCall, as_message
from chatplate.tools.parse import read_reply
from chatplate.tools.schemas import Tool

QUESTION, ANSWER, THOUGHT = "Jovial question?", "Vexing answer.", "Quaint thought."
_NAMES, _IDS = ("zinnia_tool", "yarrow_tool"), ("idzinnia1", "idyarrow2")
_KEY, _NEXT_KEY, _INNER_KEY = "walnut_key", "almond_key", "pecan_key"  # out of order, to show sorting
_VALUE, _NEXT_VALUE, _NUMBER = "Vexvalue", "Juxvalue", 9137
_AWKWARD = 'a "b" < c\\d &\ne'
_THINK = ("<think>", "</think>")


def _tool(name: str, kind: str = "string") -> Tool:
    described = {"description": "An argument."}
    properties = {key: {"type": one, **described} for key, one in ((_KEY, kind), (_NEXT_KEY, "string"))}
    return Tool(name, "Quizzical purpose.", {"type": "object", "properties": properties, "required": []})


class UnknownCallFormatError(InvalidInputError):
    """A template writes calls, but in no way that can be read back without doubt."""

    code = "unknown_call_format"


def _refusal(reason: str) -> UnknownCallFormatError:
    return UnknownCallFormatError(f"The template's tool calls cannot be read: {reason}.")


@dataclass
class _Renderer:
    source: str
    variables: Mapping[str, Any]
    takes_string_arguments: bool = False

    def after_question(self, *replies: Message, is_prompt: bool = False) -> str:
        tools = [_tool(name).as_openai() for name in _NAMES]
        messages = [{"role": "user", "content": QUESTION}, *replies]
        prompt = render(self.source, messages, tools=tools, add_generation_prompt=is_prompt, variables=self.variables)
        return prompt.rpartition(QUESTION)[2]

    def calls(self, *arguments: dict[str, Any], **fields: str) -> str:
        calls = [
            ToolCall(name=name, arguments=one, id=key) for name, key, one in zip(_NAMES, _IDS, arguments, strict=False)
        ]
        return self.after_question(as_message(calls, as_strings=self.takes_string_arguments) | fields)

    def slotted(self, *arguments: dict[str, Any]) -> str:
        text = self.calls(*arguments)
        for slot, sentinels in ((NAME, _NAMES), (ID, _IDS)):
            text = re.sub("|".join(sentinels), slot, text)
        return re.sub(r"(?<![\w.])[0-2](?![\w.])", INDEX, text)


def derive_call_format(source: str, variables: Mapping[str, Any]) -> CallFormat | None:
    """Derives a template's call format, and tests that it reads calls back. None if it writes no calls."""
    failure = None
    for takes_strings in (False, True):
        renderer = _Renderer(source, variables, takes_strings)
        try:
            if _VALUE not in renderer.calls({_KEY: _VALUE}):
                continue
        except TemplateLimitError:
            raise
        except TemplateError as error:
            failure = failure or (None if error.is_refusal or "tool_calls" not in source else error.cause)
            continue
        try:
            call_format = _derive(renderer)
            _check_round_trip(call_format, renderer)
        except TemplateError as error:
            raise _refusal(f"it fails on one ({error.cause})") from error
        return call_format
    if failure:
        raise _refusal(f"it fails on one ({failure})")
    return None


def _derive(renderer: _Renderer) -> CallFormat:
    one = renderer.slotted({_KEY: _VALUE})
    if NAME not in one:
        raise _refusal("it leaves out the tool's name")
    pairs, notation, written = _arguments(renderer, one)
    whole = one.replace(written, ARGUMENTS, 1)
    slots = [slot for slot in SLOT.finditer(whole) if slot[0] != INDEX]
    before, call, after = whole[: slots[0].start()], whole[slots[0].start() : slots[-1].end()], whole[slots[-1].end() :]
    separator = None
    with suppress(TemplateError):
        two = renderer.slotted({_KEY: _VALUE}, {_KEY: _VALUE}).replace(written, ARGUMENTS)
        if two.count(call) == 2:
            _, separator, after_two = two.split(call)
            # Some templates close the list of calls only when there are several.
            after = after_two if len(after_two) > len(after) and not after_two.startswith(after) else after
    prompt, plain = renderer.after_question(is_prompt=True), _plain_reply(renderer)
    header = shared_start(prompt, before)
    # The prompt may write something else, such as an empty reasoning block, before the same delimiter.
    if (delimiter := DELIMITER.match(before, len(header))) and prompt.endswith(delimiter[0]):
        header += delimiter[0]
    # Some templates end every chat with the same instructions.
    postscript = DELIMITER.sub("", renderer.after_question(), count=1).strip()
    after, plain = after.removesuffix(postscript), plain.removesuffix(postscript)
    reasoning, opening = _reasoning(renderer, prompt, header, before.removeprefix(header))
    before_text, _, after_text = plain.partition(ANSWER)
    closing, end, text_closing = _closing(after, separator or "", after_text)
    text_opening = _without_reasoning(before_text.removeprefix(shared_start(header, before_text)), reasoning)
    both = renderer.calls({_KEY: _VALUE, _NEXT_KEY: _NEXT_VALUE})
    call_format = CallFormat(
        opening=opening,
        call=call,
        separator=separator,
        closing=closing,
        end=end,
        pairs=pairs,
        notation=notation,
        sorts_keys=both.find(_NEXT_KEY) < both.find(_KEY),
        header=header,
        reasoning=reasoning,
        text=(text_opening if text_opening.strip() else "", text_closing),
        takes_string_arguments=renderer.takes_string_arguments,
    )
    if end and call_format.trigger == end:
        raise _refusal("a call is a turn of its own, which opens only after the reply has ended")
    if not call_format.trigger and not call_format.text[0]:
        raise _refusal("nothing marks where a call starts")
    return call_format


def _plain_reply(renderer: _Renderer) -> str:
    return renderer.after_question({"role": "assistant", "content": ANSWER})


def _reasoning(renderer: _Renderer, prompt: str, header: str, opening: str) -> tuple[Delimiters | None, str]:
    """The delimiters around reasoning, and the calls' opening without an empty block of it."""
    if _THINK[1] in renderer.source or _THINK[0] in prompt:
        return _THINK, _without_reasoning(opening, _THINK)
    with suppress(TemplateError):
        thinking = renderer.calls({_KEY: _VALUE}, reasoning_content=THOUGHT, tool_plan=THOUGHT)
        before, found, after = thinking.partition(THOUGHT)
        opener = before.removeprefix(header)
        if not opener.strip() or not before.startswith(header):  # the prompt opens it
            opener = "".join(DELIMITER.findall(before)[-1:])
        literal_opening = SLOT.split(opening)[0].strip()
        closer = after.partition(literal_opening)[0] if literal_opening and literal_opening in after else ""
        if found and not closer.strip():  # the opening holds an empty block
            closer = (DELIMITER.match(after.lstrip()) or [""])[0]
        if found and opener.strip() and closer.strip():
            return (opener, closer), _without_reasoning(opening, (opener, closer))
    return None, opening


def _without_reasoning(text: str, reasoning: Delimiters | None) -> str:
    _, closed, rest = text.partition(reasoning[1].strip()) if reasoning else ("", "", "")
    return rest if closed else text


def _closing(after: str, separator: str, after_text: str) -> tuple[str, str, str]:
    """What closes the calls, the delimiter that then ends the turn, and what closes a text before that delimiter."""
    of_call = shared_start(after, separator)
    rest = after.removeprefix(of_call)
    if ending := next((delimiter for delimiter in DELIMITER.findall(after_text) if delimiter in rest), None):
        return (of_call + rest.partition(ending)[0]).rstrip(), ending, after_text.partition(ending)[0].strip()
    last = [delimiter for delimiter in DELIMITER.finditer(rest) if not rest[delimiter.end() :].strip()]
    if last:
        return of_call + rest[: last[0].start()], last[0][0], ""
    return after.removesuffix(after_text).rstrip() if after_text.strip() else after.rstrip(), "", ""


def _arguments(renderer: _Renderer, one: str) -> tuple[Pairs | None, Notation, str]:
    """How arguments are written, and the text of those in `one`."""
    if as_json := re.search(rf'\{{\s*"{_KEY}"(\s*:\s*)"{_VALUE}"\s*\}}', one):
        two = renderer.slotted({_KEY: _VALUE, _NEXT_KEY: _NEXT_VALUE})
        between = re.search(r'value"(\s*,\s*)"', two)
        separators = {"item_separator": between[1] if between else ", ", "key_separator": as_json[1]}
        return (
            None,
            Notation(is_indented=True) if "\n" in as_json[0] else Notation.model_validate(separators),
            as_json[0],
        )
    return _pairs(renderer, one)


def _cut(text: str, *sentinels: str) -> list[str]:
    """The texts around the sentinels, in whatever order they stand."""
    pieces = re.split("|".join(sentinels), text)
    if len(pieces) != len(sentinels) + 1:
        raise _refusal("it leaves out or repeats an argument")
    return pieces


def _pairs(renderer: _Renderer, one: str) -> tuple[Pairs, Notation, str]:
    def around(value: object, other: object) -> tuple[str, str, str, str]:
        """Between key and value; after the value; from there to the next key; and from there to the very end."""
        _, middle, joint, _, last = _cut(
            renderer.slotted({_KEY: value, _NEXT_KEY: other}), _KEY, _NEXT_KEY, str(value), str(other)
        )
        closer = shared_start(joint, last)
        return middle, closer, joint.removeprefix(closer), last.removeprefix(closer)

    text_middle, text_closer, joiner, last = around(_VALUE, _NEXT_VALUE)
    other_middle, other_closer, other_joiner, other_last = around(_NUMBER, _NUMBER + 111)
    if (joiner, last) != (other_joiner, other_last) or not text_closer:
        raise _refusal("nothing shows where an argument ends")
    first, bare = one.partition(_KEY)[0], renderer.slotted({})
    head = shared_start(first, bare)
    tail = shared_end(last, bare.removeprefix(head))

    def spelled(value: object, middle: str = other_middle, closer: str = other_closer) -> str:
        return renderer.slotted({_KEY: value}).removeprefix(first + _KEY + middle).removesuffix(closer + last)

    nested = {_INNER_KEY: [_VALUE, True, False, None, _AWKWARD]}
    pairs = Pairs(
        lead=first.removeprefix(head),
        joiner=joiner,
        trail=last.removesuffix(tail),
        empty=bare.removeprefix(head).removesuffix(tail),
        text=(text_middle, text_closer),
        other=(other_middle, other_closer),
        escapes_text=spelled(_AWKWARD, text_middle, text_closer) != _AWKWARD and text_closer[0] in "'\"",
        list_notation=_notation(spelled([nested])[1:-1]),
        constants=(spelled(True), spelled(False), spelled(None)),
    )
    if not all(constant.lower() in ("true", "false", "null", "none") for constant in pairs.constants):
        raise _refusal("it does not spell true, false and null in a known way")
    written = pairs.lead + _KEY + text_middle + _VALUE + text_closer + pairs.trail
    return pairs, _notation(spelled(nested)), written


def _notation(nested: str) -> Notation:
    found = re.fullmatch(
        rf"\{{(.*){_INNER_KEY}\1(: ?)\[(.+){_VALUE}\3(, ?)(\w+)\4(\w+)\4(\w+)\4\3(.*)\3\]\}}", nested, re.DOTALL
    )
    if not found:
        raise _refusal("it writes nested arguments in no known notation")
    key_quote, key_separator, quote, item_separator, true, false, null, awkward = found.groups()
    return Notation(
        quote=quote,
        escapes=awkward != _AWKWARD,
        quotes_keys=bool(key_quote),
        item_separator=item_separator,
        key_separator=key_separator,
        true=true,
        false=false,
        null=null,
    )


def _check_round_trip(call_format: CallFormat, renderer: _Renderer) -> None:
    trials: list[Sequence[dict[str, Any]]] = [[{}], [{_KEY: _AWKWARD, _NEXT_KEY: "é 7"}]]
    trials += [[{_KEY: value}] for value in (-1.5, False, {_INNER_KEY: [7, None, {"k": _VALUE}]})]
    trials += [[{_KEY: _VALUE}, {_NEXT_KEY: _VALUE}]] if call_format.separator is not None else []
    for trial in trials:
        kinds = {float: "number", bool: "boolean", dict: "object"}
        tools = [_tool(name, kinds.get(type(trial[0].get(_KEY)), "string")) for name in _NAMES]
        reply = read_reply(
            reply_in(renderer.calls(*trial), call_format),
            tools,
            call_format,
            in_reasoning=call_format.is_reasoning_after(call_format.header),
        )
        if [(call.name, call.arguments) for call in reply.tool_calls] != list(zip(_NAMES, trial, strict=False)):
            raise _refusal(f"the arguments {json.dumps(trial[0])} do not read back as they were")


def reply_in(turn: str, call_format: CallFormat) -> str:
    """The model's own part of a rendered assistant turn: no header, and no end-of-turn token."""
    reply = turn.removeprefix(call_format.header)
    return reply.partition(call_format.end)[0] if call_format.end else reply
