"""The list of checkpoints, and each one's verdict with its evidence."""

import shlex

from flask import Blueprint, Response, render_template
from flask.typing import ResponseReturnValue
from pydantic_core import to_json

from chatplate.db.models import Job, JobState, Model, Verification
from chatplate.errors import NotFoundError
from chatplate.hub import addresses
from chatplate.hub.ids import is_hub_id
from chatplate.report import Verdict
from chatplate.services import browsing, jobs, lookups, proposals
from chatplate.services.answers import answers, served_report
from chatplate.services.history import History, VerdictRow, histories
from chatplate.services.paging import Cursor
from chatplate.snippets import Snippets
from chatplate.web.context import registry, session, signed_in
from chatplate.web.dashboard import caveats, inputs
from chatplate.web.dashboard.chart import chart_of
from chatplate.web.dashboard.wording import VERDICTS

routes = Blueprint("checkpoints", __name__)


@routes.get("/models")
def index() -> str:
    search, verdict = addresses.split(inputs.line("q")).hub_id, inputs.choice("verdict", VERDICTS)
    page = lookups.models(session(), inputs.cursor(), search, signed_in=signed_in(), verdict=verdict)
    listed = histories(session(), [model.key for model in page.items], signed_in=signed_in())
    rows = [(model, listed[model.key]) for model in page.items]
    refusals = caveats.refusals(history.current(model.head) for model, history in rows)
    return render_template("checkpoints.html", page=page, rows=rows, refusals=refusals, pasted=addresses.parse(search))


@routes.get("/models/<path:hub_id>")
def show(hub_id: str) -> ResponseReturnValue:
    if not is_hub_id(hub_id):
        raise NotFoundError("This is not the address of a checkpoint. Paste its id, as owner/name, on the home page.")
    history, revision = histories(session(), [hub_id], signed_in=signed_in())[hub_id], inputs.line("revision")
    if not history.rows:
        return untested(hub_id, revision), 404
    model = lookups.find_model(session(), hub_id, signed_in=signed_in())
    if job_id := inputs.line("verification"):
        row = next((row for row in history.rows if row.job_id == job_id), None)
        if row is None:
            raise NotFoundError(f"{model.hub_id} has no such verification. Its page lists those that it has.")
    else:
        row = history.at(revision)
    return render_template(
        "checkpoint.html" if row else "untested.html",
        **(_evidence(history, row) if row else {}),
        **_history_context(model, history),
        revision=revision,
    )


def untested(hub_id: str, revision: str | None) -> str:
    job = browsing.active_job_for(session(), hub_id, signed_in=signed_in())
    latest = jobs.listed(session(), Cursor(limit=1), signed_in=signed_in(), hub_id=hub_id).items
    failed = next((one for one in latest if one.state == JobState.FAILED), None)
    return render_template("untested.html", hub_id=hub_id, revision=revision, active_job=job, failed_job=failed)


def _history_context(model: Model, history: History) -> dict[str, object]:
    page = browsing.verifications_of(session(), model, inputs.cursor())
    listed = {one.id for one in page.items}
    commits = dict.fromkeys(one.revision.commit for one in page.items)
    return {
        "model": model,
        "hub_id": model.hub_id,
        "head_has_verdict": history.current(model.head) is not None,
        "history": page,
        "by_commit": {commit: [one for one in page.items if one.revision.commit == commit] for commit in commits},
        "yanked_ids": {row.id for row in history.rows if row.yanked_at},
        "refusals": caveats.refusals(row for row in history.rows if row.id in listed),
        "current_ids": {current.id for current in map(history.current, commits) if current},
        "proposal": proposals.of_model(session(), model),
        "active_job": browsing.active_job_for(session(), model.hub_id, signed_in=signed_in()),
    }


def _evidence(history: History, row: VerdictRow) -> dict[str, object]:
    shown, current = session().get_one(Verification, row.id), history.current(row.commit)
    refusal = caveats.refusals([row]).get(row.id)
    is_current = current is not None and current.id == row.id and not refusal
    job, report = session().get_one(Job, shown.job_id), shown.report
    return {
        "shown": shown,
        "job": job,
        "report": report,
        "snippets": Snippets(row.hub_id, row.commit, report.stop_tokens, report.stop_token_ids, report.packaging),
        "chart": None if row.verdict == Verdict.NOT_CHAT else chart_of(report),
        "command": _command(shown, job),
        "is_current": is_current,
        "refusal": refusal,
        "current": current,
        "is_yanked": bool(row.yanked_at),
        "shipped_test": caveats.shipped_test(history, row.commit),
        "usage": answers(registry().store, session(), [row])[0].usage if is_current else None,
    }


def _command(shown: Verification, job: Job) -> str:
    """The command line that repeats this verification."""
    revision = shown.revision
    words = ["chatplate", "infer" if shown.subject == "inferred" else "verify", revision.model.hub_id]
    words += ["--revision", revision.commit]
    words += ["--ignore-template"] if shown.subject == "inferred" and revision.shipped_sha256 else []
    words += ["--template", job.template_version.reference] if job.template_version else []
    words += ["--tools", job.tool_set_version.reference] if job.tool_set_version and words[1] == "verify" else []
    return shlex.join([*words, *(["--base", job.base] if job.base else [])])


@routes.get("/verifications/<job_id>/report.json")
def report(job_id: str) -> Response:
    """The report as JSON. The API has it too, but does not know who is signed in."""
    if not (verification := jobs.get(session(), job_id, signed_in=signed_in()).verification):
        raise NotFoundError("This verification has no report yet. Its page shows how far it is.")
    return Response(
        to_json(served_report(registry().store, verification.report), indent=2), mimetype="application/json"
    )
