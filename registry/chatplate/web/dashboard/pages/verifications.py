"""The queue: asking for a verification, and watching it."""

from contextlib import suppress

from flask import Blueprint, render_template, url_for
from flask.typing import ResponseReturnValue

from chatplate.errors import ConflictError
from chatplate.hub import addresses
from chatplate.schemas import NewVerification
from chatplate.services import jobs, workers
from chatplate.web.context import authorize, registry, session, signed_in
from chatplate.web.dashboard import inputs, links, visitors
from chatplate.web.dashboard.wording import JOB_STATES
from chatplate.web.limits import rate_limited

routes = Blueprint("verifications", __name__)


@routes.get("/verifications")
def index() -> str:
    state, hub_id = inputs.choice("state", JOB_STATES), addresses.split(inputs.line("q")).hub_id
    # A cancelled job is stored as a failed one.
    cancelled = {"cancelled": True, "failed": False}.get(state or "")
    state = "failed" if cancelled else state
    page = jobs.listed(
        session(), inputs.cursor(), signed_in=signed_in(), state=state, hub_id=hub_id, cancelled=cancelled
    )
    return render_template("verifications.html", page=page)


@routes.get("/verifications/new")
def new() -> str:
    return render_template("new_verification.html")


@routes.post("/verifications/new")
@visitors.form("write", new)
@rate_limited()
def submit() -> ResponseReturnValue:
    asked = inputs.fields(NewVerification)
    asked.model, revision = addresses.split(asked.model)
    asked.revision, asked.base = asked.revision or revision, asked.base and addresses.split(asked.base).hub_id
    job = jobs.submit(registry(), **asked.model_dump(), actor=authorize("write").actor)
    return links.see(url_for(".show", job_id=job.id))


@routes.get("/verifications/<job_id>")
def show(job_id: str) -> ResponseReturnValue:
    job = jobs.get(session(), job_id, signed_in=signed_in())
    if job.verification:
        return links.see(links.checkpoint(job.verification.revision.model.hub_id, verification=job.id))
    return render_template("verification.html", job=job, has_worker=workers.any_alive(session(), "gpu"))


@routes.post("/verifications/<job_id>/<any(cancel, retry):action>")
@visitors.form("write")
@rate_limited()
def act(job_id: str, action: str) -> ResponseReturnValue:
    with suppress(ConflictError):  # it has got there already, or has ended. Its page shows which
        job_id = (jobs.cancel if action == "cancel" else jobs.retry)(registry(), job_id, authorize("write").actor).id
    return links.see(url_for(".show", job_id=job_id))
