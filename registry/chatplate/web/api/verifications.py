"""Queueing a verification, following it, and the workers that run it."""

from typing import Any

from flask import Blueprint, url_for

from chatplate.db.models import Job, JobState
from chatplate.schemas import JobList, JobStatus, NewVerification, WorkerList
from chatplate.services import answers, jobs, workers
from chatplate.web.api.spec import PageQuery, endpoint
from chatplate.web.context import authorize, registry, session, signed_in
from chatplate.web.limits import rate_limited

routes = Blueprint("verifications", __name__)
TAG = "Verifications"


class JobQuery(PageQuery):
    state: JobState | None = None


def _status(job: Job, **report: Any) -> JobStatus:
    error = {"code": job.error_code, "message": job.error} if job.error else None
    status = {key: getattr(job, key) for key in ("id", "model", "step", "progress", "created_at", "attempts")}
    status["waiting"] = jobs.waiting_for(job)
    return JobStatus.model_validate({**status, "state": str(job.state), "error": error, **report})


@routes.post("/verifications")
@endpoint(TAG, "write", HTTP_202=JobStatus)
@rate_limited()
def submit(json: NewVerification) -> tuple[JobStatus, int, dict[str, str]]:
    """Queue a verification. It tests the given template, else the shipped one, else it infers one."""
    job = jobs.submit(registry(), **json.model_dump(), actor=authorize("write").actor)
    return _status(job), 202, {"Location": url_for(".read", job_id=job.id)}


@routes.get("/verifications/<job_id>")
@endpoint(TAG, None, HTTP_200=JobStatus)
def read(job_id: str) -> JobStatus:
    """A verification's progress, and then its verdict and evidence."""
    job = jobs.get(session(), job_id, signed_in=signed_in())
    finished = job.verification if job.state == JobState.DONE else None
    return _status(job, **(answers.served_report(registry().store, finished.report) if finished else {}))


@routes.get("/verifications")
@endpoint(TAG, None, HTTP_200=JobList)
def list_all(query: JobQuery) -> JobList:
    """Jobs, newest first, without their evidence. With no token, only those of checkpoints known to be public."""
    page = jobs.listed(session(), query.cursor, signed_in=signed_in(), state=query.state)
    return JobList(items=[_status(job) for job in page.items], next_page=page.next_page)


@routes.post("/verifications/<job_id>/<any(cancel, retry):action>")
@endpoint(TAG, "write", HTTP_200=JobStatus)
def act(job_id: str, action: str) -> JobStatus:
    """Cancel an unfinished job, which ends `failed` with the code `cancelled`, or try a failed or waiting one now."""
    return _status((jobs.cancel if action == "cancel" else jobs.retry)(registry(), job_id, authorize("write").actor))


@routes.get("/workers")
@endpoint(TAG, "read", HTTP_200=WorkerList)
def list_workers() -> WorkerList:
    """The workers that are alive."""
    return WorkerList.model_validate({"items": workers.alive(session()), "next_page": None}, from_attributes=True)
