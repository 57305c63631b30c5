"""Verification jobs. A worker holds one by a lease; the attempt's number fences off a worker that lost it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from chatplate.db.models import Job, JobState, now
from chatplate.errors import (
    ChatplateError,
    ConflictError,
    InvalidInputError,
    NotFoundError,
    RateLimitError,
    UnavailableError,
)
from chatplate.hub.ids import is_hub_id
from chatplate.services import audit, queue
from chatplate.services.registry import Registry
from chatplate.services.versions import TEMPLATES, TOOL_SETS, Shelf

LEASE = timedelta(seconds=20)
RESEND_AFTER = timedelta(seconds=15)
MAX_ATTEMPTS = 3
MAX_QUEUED = 20_000
ACTIVE = (JobState.QUEUED, JobState.RUNNING)


@dataclass(frozen=True)
class Lease:
    job_id: str
    attempt: int


def submit(
    registry: Registry,
    model: str,
    *,
    revision: str | None = None,
    template: str | None = None,
    tools: str | None = None,
    base: str | None = None,
    ignore_template: bool = False,
    actor: str = "serve",
    known_public: bool = False,
) -> Job:
    """Queues a verification, or returns the unfinished job for the same request."""
    if not is_hub_id(model) or (base is not None and not is_hub_id(base)):
        raise InvalidInputError("`model` and `base` must be Hub ids, such as owner/name.", code="invalid_model_id")
    with registry.store.write() as session:
        request = {
            "model": model,
            "revision": revision,
            "template_version_id": _usable(session, TEMPLATES, template),
            "tool_set_version_id": _usable(session, TOOL_SETS, tools),
            "base": base,
            "ignore_template": ignore_template,
        }
        if job := session.scalar(select(Job).filter_by(**request).where(Job.state.in_(ACTIVE)).limit(1)):
            return job
        if session.scalar(select(Job.id).filter_by(state=JobState.QUEUED).offset(MAX_QUEUED - 1).limit(1)):
            raise RateLimitError(f"{MAX_QUEUED:,} verifications are waiting already.", retry_after=600)
        audit.record(session, actor, "verification.request", model, revision)
        job = Job(**request, restricted=False if known_public else None, due_at=now() + RESEND_AFTER)
        session.add(job)
    queue.send(registry.celery, queue.VERIFY_TASK, job.id)
    return job


def _usable(session: Session, shelf: Shelf[Any], reference: str | None) -> int | None:
    row = None if reference is None else shelf.get(session, reference)
    if row and row.yanked:
        raise ConflictError(f"{row.reference} is yanked. Name another version.", code="yanked")
    return row.id if row else None


def get(session: Session, job_id: str, *, signed_in: bool) -> Job:
    # An id cannot be guessed, so whoever holds it may watch until the Hub says that the model is private.
    job = session.get(Job, job_id) if job_id.isalnum() and job_id.isascii() else None
    if job is None or (job.restricted and not signed_in):
        raise NotFoundError("No verification has this id. One of a private or gated model needs a token.")
    return job


def recent_public(session: Session, limit: int) -> Sequence[Job]:
    query = select(Job).filter_by(restricted=False).order_by(Job.created_at.desc())
    return session.scalars(query.limit(limit)).all()


def any_exist(session: Session, states: Sequence[JobState] = tuple(JobState)) -> bool:
    return session.scalar(select(Job.id).where(Job.state.in_(states)).limit(1)) is not None


def claim(session: Session, job_id: str) -> Lease | None:
    """None when the message was a double."""
    attempt = session.scalar(
        update(Job)
        .filter_by(id=job_id, state=JobState.QUEUED)
        .values(state=JobState.RUNNING, attempts=Job.attempts + 1, due_at=now() + LEASE, progress=0.0)
        .returning(Job.attempts)
    )
    return Lease(job_id, attempt) if attempt else None


def update_held(session: Session, lease: Lease, **values: Any) -> bool:
    """Renews the lease and sets these columns. False when the job has passed to another attempt."""
    held = update(Job).filter_by(id=lease.job_id, attempts=lease.attempt, state=JobState.RUNNING)
    return session.scalar(held.values({"due_at": now() + LEASE, **values}).returning(Job.id)) is not None


def fail(session: Session, lease: Lease, error: ChatplateError) -> None:
    retry = isinstance(error, UnavailableError) and lease.attempt < MAX_ATTEMPTS
    state = JobState.QUEUED if retry else JobState.FAILED
    update_held(session, lease, state=state, step="", error_code=error.code, error=str(error))


def sweep(registry: Registry) -> None:
    """Takes back jobs whose worker died, and sends again those whose message may have been lost."""
    with registry.store.write() as session:
        abandoned = update(Job).where(Job.state == JobState.RUNNING, Job.due_at <= now())
        session.execute(
            abandoned.where(Job.attempts >= MAX_ATTEMPTS).values(
                state=JobState.FAILED,
                error_code="worker_lost",
                error=f"Its worker died {MAX_ATTEMPTS} times. Check the worker's log and free memory.",
            )
        )
        waiting = list(session.scalars(abandoned.values(state=JobState.QUEUED).returning(Job.id)))
        # Behind a running job, waiting is normal. Sending more than the oldest would only pile up messages.
        if not waiting and not any_exist(session, [JobState.RUNNING]):
            overdue = select(Job).where(Job.state == JobState.QUEUED, Job.due_at <= now())
            if oldest := session.scalar(overdue.order_by(Job.created_at).limit(1)):
                oldest.due_at, waiting = now() + RESEND_AFTER, [oldest.id]
    for job_id in waiting:
        queue.send(registry.celery, queue.VERIFY_TASK, job_id)
