"""The grammar of a JSON tool call, for llguidance."""

import json
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher

from chatplate.errors import InvalidInputError, summarize
from chatplate.tools.schemas import Tool

# Fixed spacing leaves the model fewer choices, so more tokens are forced. Keywords that the grammar cannot
# enforce are let through, because the finished call is checked against the whole schema.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}


def call_grammar(tools: Sequence[Tool], *, allow_text: bool) -> str:
    """One call to one of the tools or, where text is allowed, any reply that does not start as a call."""
    choices = [f"call_{index}" for index in range(len(tools))]
    rules = [f'start: " "? ({" | ".join(choices)})' + (" | TEXT" if allow_text else "")]
    if allow_text:
        rules.append(r"TEXT: /\s*[^{\s](?s:.*)/")
    for index, tool in enumerate(tools):
        opening = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "arguments": '
        rules.append(f'call_{index}: {json.dumps(opening, ensure_ascii=False)} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: %json {json.dumps(_arguments_schema(tool))}")
    grammar = LLMatcher.grammar_from_lark("\n".join(rules))
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error:
        if len(tools) > 1:
            for tool in tools:  # to name the tool at fault
                call_grammar([tool], allow_text=False)
        culprit = tools[0].name if len(tools) == 1 else "these tools"
        raise InvalidInputError(
            f"No grammar can be built for {culprit}: {summarize(ValueError(messages[0]))}. Mend the schema.",
            code="invalid_tools",
        )
    return grammar


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    schema = {**tool.parameters, "type": "object", "x-guidance": _JSON_OPTIONS}
    # JSON Schema allows undeclared keys by default, but a function would refuse them.
    composed = schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    declared = schema.get("properties")
    if declared is not None and not composed and set(schema.get("required", [])) <= declared.keys():
        schema.setdefault("additionalProperties", False)
    return schema
