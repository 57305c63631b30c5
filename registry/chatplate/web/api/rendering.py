"""Rendering, checking, and grammars of tool calls. They store nothing, so they need no token."""

from typing import Annotated, Any

from flask import Blueprint
from pydantic import Field

from chatplate import schemas
from chatplate.chat.checks.fixes import repair
from chatplate.chat.checks.suite import check_template
from chatplate.chat.rendering import Chat, render_chat
from chatplate.errors import InvalidInputError
from chatplate.services import version_reads
from chatplate.tools.grammar.export import Grammar, export_grammar
from chatplate.tools.schemas import load_tools, parse_tools
from chatplate.web.api.spec import endpoint
from chatplate.web.context import registry
from chatplate.web.limits import rate_limited

routes = Blueprint("rendering", __name__)
TAG = "Rendering and checks"
MAX_CONTROL_TOKENS = 20_000


class GrammarRequest(schemas.TemplateChoice):
    tools: list[dict[str, Any]] | dict[str, Any] | schemas.Line = Field(
        description="Tool schemas, or a published set as NAME[@VERSION]."
    )
    tool_choice: schemas.Line = Field(default="auto", description="auto, required, or a tool's name.")
    parallel: bool | None = Field(default=None, description="Several calls in a turn. Default: as the template has.")
    control_tokens: dict[schemas.Line, Annotated[int, Field(ge=0, lt=2**31)]] | None = Field(
        default=None,
        max_length=MAX_CONTROL_TOKENS,
        description="The tokenizer's `get_added_vocab()`. Without it, the likes of <tool_call> are matched as text.",
    )
    variables: dict[str, Any] = Field(default={}, description="Such as eos_token or enable_thinking.")


def _source(choice: schemas.TemplateChoice) -> str:
    if choice.source is not None and choice.template is None:
        return choice.source
    if choice.template is not None and choice.source is None:
        return str(version_reads.find(registry().store, "templates", choice.template).source)
    raise InvalidInputError("Give either `source`, which is Jinja, or `template`, a published template's name.")


@routes.post("/render")
@endpoint(TAG, None, HTTP_200=schemas.Rendered)
@rate_limited()
def render(json: schemas.RenderRequest) -> schemas.Rendered:
    """Write a conversation as a prompt, exactly as transformers does."""
    options = {key: value for key, value in json if key not in schemas.TemplateChoice.model_fields}
    output = render_chat(_source(json), Chat(**options))
    return schemas.Rendered(prompt=output.text, generation_spans=list(map(list, output.spans)))


@routes.post("/check")
@endpoint(TAG, None, HTTP_200=schemas.Checked)
@rate_limited()
def check(json: schemas.CheckRequest) -> schemas.Checked:
    """A template's findings and capabilities. With `fix`, those of its fixed source."""
    if not json.fix:
        return schemas.Checked(**dict(check_template(_source(json))))
    repaired = repair(_source(json), None)
    return schemas.Checked(**dict(repaired.result), mended=repaired.fixed_codes, fixed_source=repaired.source)


@routes.post("/grammar")
@endpoint(TAG, None, HTTP_200=Grammar)
@rate_limited()
def grammar(json: GrammarRequest) -> Grammar:
    """The llguidance grammar that allows only valid calls of these tools, in the template's own syntax."""
    if isinstance(json.tools, str):
        tools = load_tools(version_reads.find(registry().store, "tools", json.tools).source)
    else:
        tools = parse_tools(json.tools)
    return export_grammar(
        _source(json),
        tools,
        json.tool_choice,
        parallel=json.parallel,
        variables=json.variables,
        control_tokens=json.control_tokens,
    )
