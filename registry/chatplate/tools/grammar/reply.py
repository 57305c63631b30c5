"""The grammar of a whole reply: free text, in which a call, once started, can only be a valid one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from chatplate.errors import InvalidInputError
from chatplate.tools.call_format import ARGUMENTS, ID, INDEX, NAME, SLOT, CallFormat
from chatplate.tools.grammar.arguments import Arguments
from chatplate.tools.grammar.lark import ANY_TEXT, Lark, holding, quoted
from chatplate.tools.prompting import ToolPrompts
from chatplate.tools.requests import ToolRequest
from chatplate.tools.schemas import Tool

MAX_CALLS = 16  # in one turn
_SLOTS = {ID: "/[A-Za-z0-9]{9}/", INDEX: "/[0-9]{1,2}/"}
_BLANK = r"/[ \n]{1,4}/?"


@dataclass(frozen=True)
class ReplyRules:
    allows_text: bool
    allows_parallel: bool
    starts_in_reasoning: bool
    may_start_with_space: bool  # the prompt ends where a space belongs to the reply's first token

    @classmethod
    def of(
        cls, request: ToolRequest, prompts: ToolPrompts, prompt: str, control_tokens: Collection[str]
    ) -> "ReplyRules":
        return cls(
            allows_text=request.choice == "auto",
            allows_parallel=prompts.allows_parallel(request),
            starts_in_reasoning=prompts.call_format.is_reasoning_after(prompt),
            may_start_with_space=not prompt[-1:].isspace() and not prompt.endswith(tuple(control_tokens)),
        )


def reply_grammar(
    tools: Sequence[Tool],
    call_format: CallFormat,
    rules: ReplyRules,
    control_tokens: Mapping[str, int],
    stop_ids: Collection[int],
) -> str:
    lark = Lark(control_tokens)
    opening, trigger = call_format.opening.lstrip(), call_format.trigger
    calls = _calls(lark, tools, call_format, rules)
    is_padded = rules.may_start_with_space or call_format.reasoning or opening != call_format.opening
    options = [f"{_BLANK * bool(is_padded)} {_with_slots(lark, opening)} {calls}"]
    if rules.allows_text and call_format.trigger_starts_reply:
        start = quoted(call_format.text[0]) if not trigger else f"/\\s*/ (/\\S/ & ~{quoted(trigger[0])})"
        options.append(lark.lexeme(f"{start} {ANY_TEXT}"))
    elif rules.allows_text:
        text, up_to_trigger = _free_text(lark, trigger, stop_ids)
        options = [text, f"{up_to_trigger} {_with_slots(lark, opening.removeprefix(trigger))} {calls}"]
    reply = lark.rule(*options)
    if call_format.reasoning:
        opener, closer = (delimiter.strip() for delimiter in call_format.reasoning)
        thought = _free_text(lark, closer, stop_ids)[1]
        if rules.starts_in_reasoning:
            reply = f"{thought} {reply}"
        elif not rules.allows_text:  # else it is text like any other
            reply = lark.rule(reply, f"{_BLANK} {lark.text(opener)} {thought} {reply}", f"{lark.text(closer)} {reply}")
    return lark.source(reply)


def _with_slots(lark: Lark, text: str, arguments: str = "") -> str:
    return " ".join((_SLOTS | {ARGUMENTS: arguments}).get(piece) or lark.text(piece) for piece in SLOT.split(text))


def _calls(lark: Lark, tools: Sequence[Tool], call_format: CallFormat, rules: ReplyRules) -> str:
    """The rule for one call or several. The lexer matches all the tools' names at once, as a trie would."""
    options = []
    for tool in tools:
        try:
            arguments = Arguments(lark, tool, call_format).rule()
        except InvalidInputError as error:
            raise no_grammar(tool.name, str(error)) from error
        options.append(_with_slots(lark, call_format.call.replace(NAME, tool.name), arguments))
    call, more = lark.rule(*options), ""
    if rules.allows_parallel and call_format.separator is not None:
        more = f"{lark.rule(f'{_with_slots(lark, call_format.separator)} {call}')}{{0,{MAX_CALLS - 1}}}"
    # An end that is one token is among the stops, which every finished grammar allows.
    end = "" if call_format.end in lark.control_tokens else call_format.end
    return lark.rule(f"{call} {more} {lark.text(call_format.closing + end)}")


def _free_text(lark: Lark, delimiter: str, stop_ids: Collection[int]) -> tuple[str, str]:
    """Returns two rules: for any text without the delimiter, and for any text that ends with it."""
    plain, rest = lark.split(delimiter)
    # Nor may a control token be spelled out in pieces: a parser of the text could not tell.
    text = lark.lexeme(f"/(?s:.+)/ & ~{holding(delimiter)}")
    barred = [*stop_ids, *(token for spelling, token in lark.control_tokens.items() if rest.startswith(spelling))]
    controls = lark.control_except(barred)
    earlier = f"{lark.rule(f'{text}? {controls}')}*" if controls else ""
    last = lark.rule(f"{ANY_TEXT} {quoted(plain)}", options="[lazy]") if plain else f"{text}?"
    return f"{earlier} {text}?", f"{earlier} {last} {lark.text(rest)}"


def no_grammar(culprit: str, cause: str) -> InvalidInputError:
    return InvalidInputError(f"No grammar can be built for {culprit}: {cause}. Fix the schema.", code="invalid_tools")
