"""Renders the playground's fields to prompts, and names the field and line of each fault."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from chatplate.chat import catalogue, special_tokens
from chatplate.chat.checks.format_match import best_match
from chatplate.chat.checks.prober import STAND_IN_TOKENS, LimitPassedError, Prober
from chatplate.chat.datasets import parse_chat
from chatplate.chat.rendering import Chat, render_chat
from chatplate.chat.sandbox import Output
from chatplate.chat.tokens import PromptToken
from chatplate.db.models import Version
from chatplate.errors import ChatplateError, InvalidInputError, TemplateError
from chatplate.hub.public_models import PublicModel
from chatplate.services import browsing
from chatplate.services.versions import TEMPLATES, TOOL_SETS
from chatplate.tools.schemas import parse_tools
from chatplate.web.context import session
from chatplate.web.dashboard import diffs, json_text
from chatplate.web.dashboard.playground.fields import Fields, public_model

SHOWN_CHARS = 100_000
MAX_TOKENIZED_CHARS = 20_000
SHOWN_TOKENS = 3000
MAX_CONTROLS = 64


@dataclass(frozen=True)
class FieldFault:
    field: str
    message: str
    line: int | None


@dataclass(frozen=True)
class RenderedPrompt:
    output: Output
    tokens_of: str | None  # the model or format that gave the special tokens
    stand_ins: list[str]  # the special tokens in it that nothing gave
    controls: list[str]
    drops_tools: bool


@dataclass
class Result:
    prompts: dict[str, RenderedPrompt] = field(default_factory=dict)  # by the field that holds the template
    faults: list[FieldFault] = field(default_factory=list)
    yanked: list[Version] = field(default_factory=list)
    rows: list[diffs.DiffRow] | None = None  # None unless two prompts differ
    tokens: list[PromptToken] | None = None

    @contextmanager
    def faults_of(self, name: str) -> Iterator[None]:
        try:
            yield
        except ChatplateError as error:
            at_fault = "messages" if error.code == "invalid_chat" else name
            fault = FieldFault(at_fault, str(error), getattr(error, "line", None))
            self.faults += [] if fault in self.faults else [fault]


def render(fields: Fields) -> Result:
    result, model = Result(), None
    templates = ("source", "other") if fields["compare"] else ("source",)
    yanked = [browsing.yanked_with(session(), TEMPLATES, fields[name]) for name in templates]
    yanked.append(browsing.yanked_with(session(), TOOL_SETS, fields["tools"]))
    result.yanked = list(dict.fromkeys(filter(None, yanked)))
    if (chat := _chat(fields, result)) is None:
        return result
    with result.faults_of("tokenizer"):
        model = public_model(fields["tokenizer"]) if fields["tokenizer"] else None
    for name in templates:
        with result.faults_of(name):
            result.prompts[name] = _prompt(fields[name], chat, model)
    outputs = [prompt.output for prompt in result.prompts.values()]
    if len({output.text for output in outputs}) == 2:
        old, new = (output.text[:SHOWN_CHARS] for output in outputs)
        result.rows = diffs.rows(old, new, diffs.match_deadline(), as_prompts=True)
    elif outputs and model and fields["tokens"]:
        with result.faults_of("tokenizer"):
            result.tokens = model.tokens(replace(outputs[0], text=outputs[0].text[:MAX_TOKENIZED_CHARS]))
    return result


def _prompt(source: str, chat: Chat, model: PublicModel | None) -> RenderedPrompt:
    tokens_of, known = (model.table.name, model.table.special_tokens) if model else format_tokens(source)
    unknown = [] if model else [name for name in STAND_IN_TOKENS if name not in {**known, **chat.variables}]
    stand_ins = {name: STAND_IN_TOKENS[name] for name in unknown}
    chat = replace(chat, variables={**stand_ins, **known, **chat.variables})
    output = render_chat(source, chat)
    given = special_tokens_in(chat.variables).values()
    shown = output.text[:SHOWN_CHARS]
    controls = [text for text in (*given, *(model.table.control_tokens if model else ())) if text in shown]
    return RenderedPrompt(
        output,
        tokens_of if any(text in shown and text in given for text in known.values()) else None,
        [text for name, text in stand_ins.items() if name in source and text in shown],
        [text[:100] for text in controls[:MAX_CONTROLS]],
        bool(chat.tools) and _drops_tools(source, chat, output),
    )


@lru_cache(maxsize=64)
def format_tokens(source: str) -> tuple[str | None, dict[str, str]]:
    """The catalogue format that this template writes, and the special tokens of that format's models."""
    if "_token" not in source:
        return None, {}
    # Some formats differ only in their opening, so a catalogue template is known by its bytes.
    exact = (name for name, one in catalogue.formats().items() if one.template().source == source)
    if not (name := next(exact, None)):
        with suppress(TemplateError, LimitPassedError):
            match = best_match(Prober(source, None))
            name = match.format.name if match and match.is_exact else None
    return (f"the {name} format", special_tokens.of_format(name)) if name else (None, {})


def _drops_tools(source: str, chat: Chat, output: Output) -> bool:
    with suppress(TemplateError):
        return render_chat(source, replace(chat, tools=None)).text == output.text
    return False


def _chat(fields: Fields, result: Result) -> Chat | None:
    """Builds the chat from the fields. None after a fault in any of them."""
    chat = Chat([], add_generation_prompt=fields["generation_prompt"], continue_final_message=fields["prefill"])
    with result.faults_of("messages"):
        chat = parse_chat(json_text.parse(fields["messages"].rstrip() or "null"), chat)
    with result.faults_of("tools"):
        chat = replace(chat, tools=_tools(fields["tools"].rstrip())) if fields["tools"].strip() else chat
    with result.faults_of("variables"):
        chat = replace(chat, variables={**variables_in(fields), **chat.variables})
    return None if result.faults else chat


def variables_in(fields: Fields) -> dict[str, Any]:
    if not isinstance(variables := json_text.parse(fields["variables"].rstrip() or "{}"), dict):
        raise InvalidInputError('Write the variables as an object, such as {"enable_thinking": false}.')
    return variables


def special_tokens_in(variables: Mapping[str, Any]) -> dict[str, str]:
    return {name: text for name, text in variables.items() if name.endswith("_token") and isinstance(text, str)}


def _tools(text: str) -> Any:
    """Parses the tools. A list goes to the template as it was written, as in transformers."""
    with json_text.tools_document(text) as document:
        if document is None or (isinstance(document, list) and all(isinstance(one, dict) for one in document)):
            return document
        return [tool.as_openai() for tool in parse_tools(document)]
