"""Edit a template, a conversation and tools, and see the prompt. Nothing is stored."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from flask import Blueprint, render_template, request

from chatplate.chat.catalogue import formats
from chatplate.chat.checks.prober import STAND_IN_TOKENS
from chatplate.chat.rendering import Chat, render_chat
from chatplate.errors import InvalidInputError, NotFoundError
from chatplate.services import jobs
from chatplate.services.paging import MAX_PAGE_SIZE, Cursor
from chatplate.services.versions import TEMPLATES, TOOL_SETS
from chatplate.tools.schemas import parse_tools
from chatplate.web.context import session, signed_in
from chatplate.web.dashboard import diffs, inputs, visitors
from chatplate.web.dashboard.example_chats import EXAMPLES, as_json
from chatplate.web.limits import rate_limited, requests_per_minute

DEFAULT_FORMAT = "chatml"
SHOWN_CHARS = 100_000
MAX_CONTROLS = 32
_TEXTS = ("source", "other", "messages", "tools", "variables")
_SWITCHES = ("generation_prompt", "prefill", "compare")

routes = Blueprint("playground", __name__)


@dataclass(frozen=True)
class Fault:
    field: str
    message: str
    line: int | None


@dataclass
class Result:
    prompts: dict[str, str] = field(default_factory=dict)  # by the field that holds the template
    faults: list[Fault] = field(default_factory=list)
    controls: list[str] = field(default_factory=list)
    rows: list[diffs.Row] | None = None  # None unless two prompts differ

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except InvalidInputError as error:
            fault = Fault(
                "messages" if error.code == "invalid_chat" else name, str(error), getattr(error, "line", None)
            )
            self.faults += [] if fault in self.faults else [fault]


@routes.get("/playground")
@rate_limited()
def show() -> str:
    state = {"other": "", "variables": as_json(STAND_IN_TOKENS), "compare": False, **EXAMPLES["A question"]}
    named = inputs.line("template")
    state["source"] = (TEMPLATES.get(session(), named) if named else formats()[DEFAULT_FORMAT].template()).source
    if job_id := inputs.line("verification"):
        state |= _from_verification(job_id)
    if other := inputs.line("other"):
        state |= {"other": TEMPLATES.get(session(), other).source, "compare": True}
    if tools := inputs.line("tools"):
        state["tools"] = TOOL_SETS.get(session(), tools).source
    return _page(state)


@routes.post("/playground")
@visitors.form(None)
@rate_limited()
def submit() -> str:
    """For a browser that runs no scripts."""
    return _page(_sent_state())


@routes.post("/playground/result")
@visitors.form(None)
@rate_limited()
def result() -> str:
    return render_template("parts/playground_result.html", result=_render(_sent_state()), shown_chars=SHOWN_CHARS)


def _from_verification(job_id: str) -> dict[str, str]:
    verification = jobs.get(session(), job_id, signed_in=signed_in()).verification
    if not verification or not (report := verification.report).template:
        raise NotFoundError("This verification has no template. Open the playground without it.")
    # A template that writes eos_token ends its turns with it, so it is the stop.
    tokens = {"bos_token": (report.bos and report.bos.token) or "", "eos_token": next(iter(report.stop_tokens), "")}
    return {"source": report.template.source, "variables": as_json(tokens)}


def _sent_state() -> dict[str, Any]:
    texts = {name: request.form.get(name, "").replace("\r\n", "\n") for name in _TEXTS}
    return texts | {name: name in request.form for name in _SWITCHES}


def _page(state: dict[str, Any]) -> str:
    return render_template(
        "playground.html",
        state=state,
        result=_render(state),
        shown_chars=SHOWN_CHARS,
        examples=EXAMPLES,
        templates=TEMPLATES.latest(session(), Cursor(limit=MAX_PAGE_SIZE)).items,
        tool_sets=TOOL_SETS.latest(session(), Cursor(limit=MAX_PAGE_SIZE)).items,
        pause_ms=60_000 // requests_per_minute(),
    )


def _render(state: dict[str, Any]) -> Result:
    result, options = Result(), {}
    for name, read in (("messages", _messages), ("tools", _tools), ("variables", _variables)):
        with result.blaming(name):
            options[name] = read(inputs.parse_json(state[name].rstrip() or "null"))
    if result.faults:
        return result
    chat = Chat(**options, add_generation_prompt=state["generation_prompt"], continue_final_message=state["prefill"])
    tokens = [value for name, value in chat.variables.items() if name.endswith("_token") and isinstance(value, str)]
    result.controls = [token[:100] for token in tokens[:MAX_CONTROLS]]
    for name in ("source", "other") if state["compare"] else ("source",):
        with result.blaming(name):
            result.prompts[name] = render_chat(state[name], chat).text
    if len(set(result.prompts.values())) == 2:
        old, new = (prompt[:SHOWN_CHARS] for prompt in result.prompts.values())
        result.rows = diffs.rows(old, new, diffs.match_deadline(), as_prompts=True)
    return result


def _messages(document: Any) -> Any:
    messages = document.get("messages") if isinstance(document, dict) else document
    if not isinstance(messages, list):
        example = json.dumps([{"role": "user", "content": "Hello"}])
        raise InvalidInputError(f"Write a list of messages, such as {example}.")
    return messages


def _tools(document: Any) -> Any:
    """A list goes to the template as it was written, as in transformers."""
    if document is None or (isinstance(document, list) and all(isinstance(one, dict) for one in document)):
        return document
    return [tool.as_openai() for tool in parse_tools(document)]


def _variables(document: Any) -> Any:
    if not isinstance(document, dict | None):
        raise InvalidInputError('Write an object, such as {"enable_thinking": false}.')
    return document or {}
