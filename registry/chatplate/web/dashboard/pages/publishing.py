"""The form for a new template or tool set, or for a new version of one."""

from flask import Blueprint, render_template, request, url_for
from flask.typing import ResponseReturnValue

from chatplate.db.models import Version
from chatplate.errors import InvalidInputError
from chatplate.schemas import Credit
from chatplate.services import publishing
from chatplate.services.versions import SHELVES
from chatplate.web.api.versions import KIND
from chatplate.web.context import authorize, registry, session
from chatplate.web.dashboard import inputs, links, visitors
from chatplate.web.dashboard.diffs import with_line_ends_of
from chatplate.web.limits import rate_limited

routes = Blueprint("publishing", __name__)


@routes.get(f"/publish{KIND}")
def new(kind: str) -> str:
    return render_template("publish.html", collection=SHELVES[kind], row=_based_on(kind))


@routes.post(f"/publish{KIND}")
@visitors.form("write")
@rate_limited()
def publish(kind: str) -> ResponseReturnValue:
    based_on, source = _based_on(kind), request.form.get("source", "")
    try:
        source = _source(based_on)
        row, is_new = _publish(kind, inputs.line("name"), source)
    except InvalidInputError as error:
        shown = {"source": source, "error": str(error), "error_line": getattr(error, "line", None)}
        return render_template("publish.html", collection=SHELVES[kind], row=based_on, **shown), error.http_status
    outcome = "new" if is_new else "same"
    return links.see(
        url_for("pages.collections.show", kind=kind, name=row.name, version=row.version, published=outcome)
    )


def _based_on(kind: str) -> Version | None:
    return SHELVES[kind].get(session(), reference) if (reference := inputs.line("based_on")) else None


def _source(based_on: Version | None) -> str:
    if file := request.files.get("file"):
        try:
            return file.stream.read().decode()
        except UnicodeDecodeError:
            raise InvalidInputError("The file is not UTF-8 text. Save it as UTF-8, and choose it again.") from None
    original = based_on.source if based_on and "plain_line_ends" not in request.form else ""
    return with_line_ends_of(original, request.form.get("source", ""))


def _publish(kind: str, name: str, source: str) -> tuple[Version, bool]:
    caller, credit = authorize("write"), inputs.fields(Credit)
    signed = {"author": caller.name} | credit.model_dump(exclude_none=True)
    if kind == "templates":
        return publishing.publish_template(registry().store, name, source, caller.actor, **signed)
    return publishing.publish_tools(registry().store, name, inputs.parse_json(source), caller.actor, **signed)
