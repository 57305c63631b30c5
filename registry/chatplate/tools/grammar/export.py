"""A template's grammar for an inference server that runs llguidance."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel, Field

from chatplate.chat.formats import DELIMITER
from chatplate.errors import InvalidInputError
from chatplate.tools.call_format import CallFormat
from chatplate.tools.grammar.reply import ReplyRules, reply_grammar
from chatplate.tools.grammar.schema_forms import unenforced_keywords
from chatplate.tools.prompting import ToolPrompts
from chatplate.tools.requests import ToolRequest
from chatplate.tools.schemas import Tool


class Grammar(BaseModel):
    grammar: str = Field(description="In llguidance's Lark dialect. It covers one whole reply.")
    call_format: CallFormat
    unenforced: list[str] = Field(description="Schema keywords that the grammar cannot enforce.")
    warnings: list[str]


def export_grammar(
    source: str,
    tools: Sequence[Tool],
    tool_choice: str = "auto",
    *,
    parallel: bool | None = None,
    variables: Mapping[str, object] | None = None,
    control_tokens: Mapping[str, int] | None = None,
) -> Grammar:
    """Builds the grammar. `control_tokens` are the added tokens; without them, delimiters are matched as text."""
    request = ToolRequest([], tools, tool_choice, parallel, shortlist=len(tools))
    if not request.offered:
        raise InvalidInputError("With the tool choice `none`, any text is allowed. Use no grammar, or another choice.")
    variables = {"bos_token": "<s>", "eos_token": "</s>", **(variables or {})}
    prompts, tokens = (
        ToolPrompts(source, variables),
        {text: one for text, one in (control_tokens or {}).items() if text.strip()},
    )
    # The server ends a finished grammar with its own stop token.
    call_format = prompts.call_format.model_copy(update={"end": ""})
    prompt = prompts.prompt(ToolRequest.asking("?", request.offered[:1]))
    rules = ReplyRules.of(request, prompts, prompt, tokens)
    eos = [one for text, one in tokens.items() if text == variables["eos_token"]]
    warnings = []
    if not prompts.is_native:
        cause = prompts.refusal or "The template writes no tool calls."
        warnings.append(f"{cause} The grammar is for plain JSON calls, so describe the tools in your prompt.")
    if control_tokens is None and (
        delimiter := DELIMITER.search(call_format.opening + call_format.call + call_format.closing)
    ):
        warnings.append(
            f"{delimiter[0]} is matched as text. If the model has it as a token, give the tokenizer's tokens."
        )
    return Grammar(
        grammar=reply_grammar(request.offered, call_format, rules, tokens, eos) + "\n",
        call_format=prompts.call_format,
        unenforced=sorted({key for tool in request.offered for key in unenforced_keywords(tool, call_format)}),
        warnings=warnings,
    )
