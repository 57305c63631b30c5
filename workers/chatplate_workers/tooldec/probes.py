"""The tools and questions with which tool use is tried. They are short, since every token costs a forward pass."""

import json
from typing import NamedTuple

from chatplate.tools.calls import ToolCall
from chatplate.tools.schemas import Tool


class Probe(NamedTuple):
    question: str
    call: ToolCall
    result: str  # nothing that a model would say unless it had read it


def _tool(name: str, description: str, **types: str) -> Tool:
    properties = {key: {"type": kind, "description": key.title()} for key, kind in types.items()}
    return Tool(name, description, {"type": "object", "properties": properties, "required": list(types)})


def _probe(question: str, result: str, name: str, **arguments: object) -> Probe:
    return Probe(question, ToolCall(name=name, arguments=arguments), result)


TOOLS = [
    _tool("get_temperature", "Get the temperature in a city.", city="string"),
    _tool("count_parcels", "Count the parcels on a shelf.", depot="string", shelf="integer"),
]
PROBES = [
    _probe("What is the temperature in Oslo?", "14.6", "get_temperature", city="Oslo"),
    _probe("How many parcels are on shelf 17 in Leeds?", "472", "count_parcels", depot="Leeds", shelf=17),
    _probe("How warm is it in Lima now?", "23.8", "get_temperature", city="Lima"),
]


def bare_list(*, has_tool_tokens: bool) -> str:
    """A system prompt that lists tools but no call syntax, so that a call after it shows how the model was trained.

    Models with tokens for tools mostly expect tags around the list, and others tend to copy them.
    """
    listed = "\n".join(json.dumps(tool.as_function()) for tool in TOOLS)
    listed = f"<tools>\n{listed}\n</tools>" if has_tool_tokens else listed
    return f"You have access to these tools:\n{listed}\n\nTo use a tool, return a tool call."
