"""Edit a template, a conversation and tools, and see the prompt and the findings. Nothing is stored."""

from contextlib import suppress

from flask import Blueprint, Response, g, jsonify, render_template, request
from flask.typing import ResponseReturnValue

from chatplate.chat.tokens import TokenTable
from chatplate.errors import ChatplateError
from chatplate.services.paging import MAX_PAGE_SIZE, Cursor
from chatplate.services.versions import TEMPLATES, TOOL_SETS
from chatplate.web.context import session
from chatplate.web.dashboard import inputs, visitors
from chatplate.web.dashboard.playground import checks, downloads, examples, fields, prompts
from chatplate.web.dashboard.playground.fields import Fields
from chatplate.web.limits import rate_limited, requests_per_minute

routes = Blueprint("playground", __name__)


@routes.context_processor
def _modules() -> dict[str, object]:
    return {"examples": examples, "prompts": prompts}


@routes.get("/playground")
@rate_limited()
def show() -> str:
    named = fields.named_in_query()
    if "tools" in named:
        named.setdefault("source", examples.TOOL_TEMPLATE)
    return _page(fields.defaults() | named, is_default="source" not in named)


@routes.get("/playground/fields")
@rate_limited()
def load() -> Response:
    """What `show` would put in the fields for the same query."""
    return jsonify(fields.named_in_query())


def _refused() -> str:
    return _page(fields.sent())


@routes.post("/playground")
@visitors.form(None, _refused)
@rate_limited()
def submit() -> ResponseReturnValue:
    """A download, or for a browser that runs no scripts the whole page."""
    sent = fields.sent()
    if kind := inputs.choice("download", downloads.KINDS):
        return downloads.respond(kind, sent)
    if "load" in request.form:
        sent |= fields.of_model(inputs.line("model"))
    return _page(sent, checked=checks.check(sent["source"], tokenizer := _tokenizer(sent)), tokenizer=tokenizer)


@routes.post("/playground/result")
@visitors.form(None)
@rate_limited()
def result() -> str:
    return render_template("parts/playground_result.html", state=(sent := fields.sent()), result=prompts.render(sent))


@routes.post("/playground/findings")
@visitors.form(None)
@rate_limited("findings")  # so that they never hold the prompt up
def findings() -> str:
    sent = fields.sent()
    checked = checks.check(sent["source"], tokenizer := _tokenizer(sent))
    return render_template("parts/playground_findings.html", checked=checked, tokenizer=tokenizer)


def _tokenizer(sent: Fields) -> TokenTable | None:
    with suppress(ChatplateError):  # the prompt's part of the page says why
        return fields.public_model(sent["tokenizer"]).table if sent["tokenizer"] else None
    return None


def _page(state: Fields, **shown: object) -> str:
    return render_template(
        "playground.html",
        state=state,
        # A refused request may be past the rate limit, so it renders nothing.
        result=prompts.Result() if "refusal" in g else prompts.render(state),
        downloads=downloads.KINDS,
        templates=TEMPLATES.latest(session(), Cursor(limit=MAX_PAGE_SIZE)).items,
        tool_sets=TOOL_SETS.latest(session(), Cursor(limit=MAX_PAGE_SIZE)).items,
        pause_ms=60_000 // requests_per_minute(),
        **shown,
    )
