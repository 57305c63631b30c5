"""The tool trial of a verification: the same questions with and without the grammar, and one whole round trip."""

from collections.abc import Sequence

from chatplate.errors import InvalidInputError
from chatplate.report import RoundTrip, ToolTrial, TrialCase
from chatplate.tools.calls import Completion, ToolCall
from chatplate.tools.schemas import Tool
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.tooldec.decoder import ToolDecoder
from chatplate_workers.tooldec.guide import Request
from chatplate_workers.tooldec.reply import Decoding

CASES = 3
MAX_NEW_TOKENS = 40
MAX_REASONING_TOKENS = 512
RESULT = "4172"  # nothing that a model would say unless it had read it
MAX_NEW_TOKENS_WITH_GIVEN_TOOLS = 160


def _tool(name: str, description: str, **types: str) -> Tool:
    properties = {argument: {"type": kind} for argument, kind in types.items()}
    return Tool(name, description, {"type": "object", "properties": properties, "required": list(types)})


_TOOLS = [
    _tool("get_weather", "Get the weather in a city.", city="string"),
    _tool("add", "Add two numbers.", a="integer", b="integer"),
    _tool("set_timer", "Start a timer.", minutes="integer"),
]
_EXPECTED = {
    "What is the weather in Oslo?": ToolCall(name="get_weather", arguments={"city": "Oslo"}),
    "Add 17 and 25.": ToolCall(name="add", arguments={"a": 17, "b": 25}),
    "Set a timer for 12 minutes.": ToolCall(name="set_timer", arguments={"minutes": 12}),
}


def run_trial(model: LanguageModel, template: str, tools: Sequence[Tool] | None) -> ToolTrial:
    expected: dict[str, ToolCall | None] = {**_EXPECTED}
    if tools:
        expected = {f"Call {tool.name} with example arguments.": None for tool in tools[:CASES]}
    requests = [Request.asking(question, tools or _TOOLS) for question in expected]
    try:
        decoder = ToolDecoder(model, template, spares_memory=True)
        prompts = decoder.guide.prompts
        limit = MAX_NEW_TOKENS_WITH_GIVEN_TOOLS if tools or prompts.is_native else MAX_NEW_TOKENS
        limit += MAX_REASONING_TOKENS if prompts.call_format.reasoning else 0
        guided = decoder.complete(requests, Decoding(max_new_tokens=limit, explain=True))
        free = decoder.complete(requests, Decoding(constrained=False, max_new_tokens=limit))
        made = [pair for pair in zip(requests, guided, strict=True) if pair[1].tool_calls]
        round_trip = _round_trip(decoder, *made[min(1, len(made) - 1)], limit) if made else None
    except InvalidInputError as error:
        return ToolTrial(skipped=str(error))
    return ToolTrial(
        cases=list(map(_case, expected, expected.values(), free, guided)),
        call_format=prompts.call_format.shape if prompts.is_native else None,
        round_trip=round_trip,
    )


def _round_trip(decoder: ToolDecoder, request: Request, called: Completion, limit: int) -> RoundTrip:
    turns = decoder.guide.prompts.with_results(called.tool_calls[:1], [RESULT])
    [answer] = decoder.complete(
        [Request([*request.messages, *turns], request.tools, "auto")], Decoding(max_new_tokens=limit)
    )
    return RoundTrip(
        question=request.messages[0]["content"],
        call=called.tool_calls[0].model_dump_json(),
        result=RESULT,
        answer=_written(answer),
        used_result=RESULT in (answer.content or "").replace(",", "") and not answer.tool_calls and not answer.error,
    )


def _case(question: str, expected: ToolCall | None, free: Completion, guided: Completion) -> TrialCase:
    def is_right(completion: Completion) -> bool | None:
        made = [(call.name, call.arguments) for call in completion.tool_calls]
        return made == [(expected.name, expected.arguments)] if expected else None

    return TrialCase(
        question=question,
        unconstrained=_written(free),
        unconstrained_valid=bool(free.tool_calls),
        constrained=_written(guided),
        constrained_valid=bool(guided.tool_calls),
        expected_call=expected.model_dump() if expected else None,
        unconstrained_right=is_right(free),
        constrained_right=is_right(guided),
        removed_probability=round(guided.removed_probability, 3),
    )


def _written(completion: Completion) -> str:
    return " ".join(call.model_dump_json() for call in completion.tool_calls) or completion.content or ""
