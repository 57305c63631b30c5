"""The dashboard's pages. They are public and read-only, and show no private or gated checkpoint."""

from flask import Blueprint, render_template, request

from chatplate.errors import NotFoundError
from chatplate.services import jobs, lookups, proposals
from chatplate.services.paging import MAX_CURSOR, Cursor
from chatplate.services.versions import SHELVES
from chatplate.web.context import registry, session

RECENT_JOBS = 12

pages = Blueprint("pages", __name__)


def _cursor() -> Cursor:
    return Cursor(min(max(request.args.get("page", 1, type=int), 1), MAX_CURSOR))


@pages.get("/")
def home() -> str:
    recent = jobs.recent_public(session(), RECENT_JOBS)
    return render_template("home.html", jobs=recent, busy=jobs.any_exist(session(), jobs.ACTIVE))


@pages.get("/<any(templates, tools):kind>")
def shelf(kind: str) -> str:
    return render_template("shelf.html", kind=kind, page=SHELVES[kind].latest(session(), _cursor()))


@pages.get("/<any(templates, tools):kind>/<name>")
def versions(kind: str, name: str) -> str:
    return render_template("versions.html", kind=kind, page=SHELVES[kind].history(session(), name, _cursor()))


@pages.get("/models")
def models() -> str:
    return render_template("models.html", page=lookups.models(session(), _cursor(), signed_in=False))


@pages.get("/models/<owner>/<name>")
def model(owner: str, name: str) -> str:
    found = lookups.find_model(session(), f"{owner}/{name}", signed_in=False)
    history = lookups.history(session(), found)
    if not history:
        raise NotFoundError(f"{found.hub_id} has no verdict yet. The home page shows how far its job is.")
    chosen = next((row for row in history if row.job_id == request.args.get("verification")), None)
    shown = chosen or lookups.standing_at_head(session(), found) or history[0]
    return render_template("model.html", model=found, shown=shown, report=shown.report, history=history)


@pages.get("/pull-requests")
def pull_requests() -> str:
    page = proposals.newest(session(), _cursor(), signed_in=False)
    return render_template("pull_requests.html", page=page, mode=registry().settings.bot_mode)
