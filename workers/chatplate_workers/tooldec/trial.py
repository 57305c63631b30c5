"""The tool trial of a verification: the same questions, with and without the grammar."""

from collections.abc import Sequence

from chatplate.errors import InvalidInputError
from chatplate.report import ToolTrial, TrialCase
from chatplate.tools.calls import Completion, ToolCall
from chatplate.tools.schemas import Tool
from chatplate_workers.tooldec.caller import ToolCaller

CASES = 3
MAX_NEW_TOKENS = 36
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


def run_trial(caller: ToolCaller, tools: Sequence[Tool] | None) -> ToolTrial:
    expected: dict[str, ToolCall | None] = {**_EXPECTED}
    limit = MAX_NEW_TOKENS
    if tools:
        expected = {f"Call {tool.name} with example arguments.": None for tool in tools[:CASES]}
        limit = MAX_NEW_TOKENS_WITH_GIVEN_TOOLS
    try:
        guided = caller.ask(list(expected), tools or _TOOLS, max_new_tokens=limit)
        free = caller.ask(list(expected), tools or _TOOLS, constrained=False, max_new_tokens=limit)
    except InvalidInputError as error:
        return ToolTrial(skipped=str(error))
    return ToolTrial(cases=list(map(_case, expected, expected.values(), free, guided)))


def _case(question: str, expected: ToolCall | None, free: Completion, guided: Completion) -> TrialCase:
    return TrialCase(
        question=question,
        unconstrained=_written(free),
        unconstrained_valid=bool(free.tool_calls),
        constrained=_written(guided),
        constrained_valid=bool(guided.tool_calls),
        expected_call=expected.model_dump() if expected else None,
        unconstrained_right=free.tool_calls == [expected] if expected else None,
        constrained_right=guided.tool_calls == [expected] if expected else None,
    )


def _written(completion: Completion) -> str:
    return completion.tool_calls[0].model_dump_json() if completion.tool_calls else completion.content or ""
