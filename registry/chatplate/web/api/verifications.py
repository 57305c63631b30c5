"""Queueing a verification, and following it."""

from typing import Any

from flask import Blueprint, url_for
from pydantic import BaseModel, Field
from spectree import Response as Answers

from chatplate.db.models import Job, JobState
from chatplate.hub.ids import REVISION_PATTERN
from chatplate.services import jobs
from chatplate.web.api.spec import TOKEN, Problem, api
from chatplate.web.context import registry, session, signed_in

routes = Blueprint("verifications", __name__)


class NewVerification(BaseModel, extra="forbid"):
    model: str = Field(description="A Hub id.")
    revision: str | None = Field(default=None, pattern=REVISION_PATTERN)
    template: str | None = Field(default=None, description="NAME or NAME@VERSION of a published template.")
    tools: str | None = Field(default=None, description="NAME or NAME@VERSION of a published tool set.")
    ignore_template: bool = Field(default=False, description="Infer a template even if the model ships one.")


class JobError(BaseModel):
    code: str
    message: str


class JobStatus(BaseModel, extra="allow"):
    """When `done`, it also has every key that `chatplate infer --json` prints."""

    id: str
    state: JobState
    model: str
    step: str
    progress: float
    error: JobError | None


def _status(job: Job, report: dict[str, Any]) -> JobStatus:
    error = {"code": job.error_code, "message": job.error} if job.error else None
    status = {
        "id": job.id,
        "state": job.state,
        "model": job.model,
        "step": job.step,
        "progress": job.progress,
    }
    return JobStatus.model_validate({**status, "error": error, **report})


@routes.post("/verifications")
@api.validate(resp=Answers(HTTP_202=JobStatus, HTTP_404=Problem), security=TOKEN)
def submit(json: NewVerification) -> tuple[JobStatus, int, dict[str, str]]:
    """Queue a verification. It tests the given template, else the shipped one, else it infers one."""
    job = jobs.submit(registry(), **json.model_dump())
    return _status(job, {}), 202, {"Location": url_for(".read", job_id=job.id)}


@routes.get("/verifications/<job_id>")
@api.validate(resp=Answers(HTTP_200=JobStatus, HTTP_404=Problem))
def read(job_id: str) -> JobStatus:
    """A verification's progress, and then its verdict and evidence."""
    job = jobs.get(session(), job_id, signed_in=signed_in())
    return _status(job, job.verification.report.model_dump() if job.state == JobState.DONE and job.verification else {})
