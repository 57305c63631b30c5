"""Queueing a verification, and following it."""

from typing import Any

from flask import Blueprint, url_for

from chatplate.db.models import Job, JobState
from chatplate.schemas import JobStatus, NewVerification
from chatplate.services import jobs
from chatplate.web.api.spec import endpoint
from chatplate.web.context import authorize, registry, session, signed_in
from chatplate.web.limits import rate_limited

routes = Blueprint("verifications", __name__)
TAG = "Verifications"


def _status(job: Job, report: dict[str, Any]) -> JobStatus:
    error = {"code": job.error_code, "message": job.error} if job.error else None
    status = {"id": job.id, "state": str(job.state), "model": job.model, "step": job.step, "progress": job.progress}
    return JobStatus.model_validate({**status, "error": error, **report})


@routes.post("/verifications")
@endpoint(TAG, "write", HTTP_202=JobStatus)
@rate_limited()
def submit(json: NewVerification) -> tuple[JobStatus, int, dict[str, str]]:
    """Queue a verification. It tests the given template, else the shipped one, else it infers one."""
    job = jobs.submit(registry(), **json.model_dump(), actor=authorize("write").actor)
    return _status(job, {}), 202, {"Location": url_for(".read", job_id=job.id)}


@routes.get("/verifications/<job_id>")
@endpoint(TAG, None, HTTP_200=JobStatus)
def read(job_id: str) -> JobStatus:
    """A verification's progress, and then its verdict and evidence."""
    job = jobs.get(session(), job_id, signed_in=signed_in())
    return _status(job, job.verification.report.model_dump() if job.state == JobState.DONE and job.verification else {})
