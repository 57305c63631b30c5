"""The form for a new template or tool set, or for a new version of one."""

from contextlib import suppress

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue

from chatplate.db.models import Version
from chatplate.errors import InvalidInputError
from chatplate.files import BOM
from chatplate.schemas import Credit
from chatplate.services import browsing, publishing
from chatplate.services.versions import COLLECTIONS
from chatplate.web.api.versions import KIND
from chatplate.web.context import authorize, registry, session
from chatplate.web.dashboard import inputs, json_text, links, visitors
from chatplate.web.dashboard.diffs import with_line_ends_of
from chatplate.web.limits import rate_limited

routes = Blueprint("publishing", __name__)


@routes.get(f"/publish{KIND}")
def new(kind: str) -> str:
    based_on = _based_on(kind)
    source = based_on.source if based_on else ""
    if request.method == "POST":
        source = inputs.editor_text("source", source)
        with suppress(InvalidInputError):  # a browser does not send a file twice, so the editor takes it over
            source = _upload() or source
    last_id = browsing.last_version_id(session(), COLLECTIONS[kind])
    return render_template("publish.html", collection=COLLECTIONS[kind], row=based_on, source=source, last_id=last_id)


@routes.post(f"/publish{KIND}")
@visitors.form("write", new)
@rate_limited()
def publish(kind: str) -> ResponseReturnValue:
    if (source := _upload()) is None:
        based_on = _based_on(kind)
        source = inputs.editor_text("source", based_on.source if based_on else "").removeprefix(BOM)
    if "plain_line_ends" in request.form:
        source = with_line_ends_of("", source)
    row, is_new = _publish(kind, inputs.line("name"), source)
    # A form that is sent twice finds the version that it made the first time.
    outcome = "new" if is_new or row.id > request.form.get("last_id", row.id, type=int) else "same"
    return links.see(links.version(row, published=outcome))


def _based_on(kind: str) -> Version | None:
    return COLLECTIONS[kind].get(session(), reference) if (reference := inputs.line("based_on")) else None


def _upload() -> str | None:
    """The uploaded file's text, less any BOM, as the command line reads a file."""
    if not (file := request.files.get("file")):
        return None
    file.stream.seek(0)
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := file.stream.read().decode("utf-8-sig")):
            return text
    raise InvalidInputError("The file is not UTF-8 text. Save it as UTF-8, and choose it again.")


def _publish(kind: str, name: str, source: str) -> tuple[Version, bool]:
    caller, credit = authorize("write"), inputs.fields(Credit)
    signed = {"author": caller.name} | credit.model_dump(exclude_none=True)
    if kind == "templates":
        return publishing.publish_template(registry().store, name, source, caller.actor, **signed)
    with json_text.tools_document(source) as tools:
        return publishing.publish_tools(registry().store, name, tools, caller.actor, **signed)
