"""Verification jobs, as those who ask for them see them. `leases` has the workers' side."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import ColumnElement, func, select, true
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from chatplate.db.models import UNFINISHED, Job, JobState, now
from chatplate.errors import ConflictError, InvalidInputError, NotFoundError, RateLimitError
from chatplate.hub.ids import is_hub_id
from chatplate.services import audit, queue
from chatplate.services.paging import Cursor, Page
from chatplate.services.registry import Registry
from chatplate.services.versions import TEMPLATES, TOOL_SETS, Shelf

MAX_QUEUED = 20_000
ACTIVE = (JobState.QUEUED, JobState.RUNNING)
ASKED_FOR = 0  # the place in the queue of what a person asked for. A scan's jobs come after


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
        request = Job(
            model=model,
            revision=revision,
            template_version_id=_usable(session, TEMPLATES, template),
            tool_set_version_id=_usable(session, TOOL_SETS, tools),
            base=base,
            ignore_template=ignore_template,
            restricted=False if known_public else None,
        )
        job = add(session, request, actor)
    queue.send(registry.celery, queue.VERIFY_TASK, job.id)
    return job


def _usable(session: Session, shelf: Shelf[Any], reference: str | None) -> int | None:
    row = None if reference is None else shelf.get(session, reference)
    if row and row.yanked:
        raise ConflictError(f"{row.reference} is yanked. Name another version.", code="yanked")
    return row.id if row else None


def add(session: Session, job: Job, actor: str, *, place: int = ASKED_FOR, room: int = MAX_QUEUED) -> Job:
    """The job, or the unfinished one for the same request, which moves up to this place."""
    job.request_key = request_key(job)
    while not (twin := _unfinished(session, job.request_key)):
        if session.scalar(select(Job.id).filter_by(state=JobState.QUEUED).offset(room - 1).limit(1)):
            raise RateLimitError(f"{room:,} verifications are waiting already.", retry_after=600)
        job.place, job.due_at = place, now()
        with suppress(IntegrityError):  # another writer has added it just now
            with session.begin_nested():
                session.add(job)
            audit.record(session, actor, "verification.request", job.model, job.revision)
            return job
    twin.place = min(twin.place, place)
    return twin


def request_key(job: Job) -> str:
    asked = (job.model.lower(), job.revision or "main", job.template_version_id, job.tool_set_version_id)
    return json.dumps([*asked, job.base and job.base.lower(), job.ignore_template])


def repeat(first: Job, hub_id: str) -> Job:
    """A request for the default branch, with an earlier job's options."""
    kept = ("template_version_id", "tool_set_version_id", "base", "ignore_template", "restricted")
    return Job(model=hub_id, **{key: getattr(first, key) for key in kept})


def _unfinished(session: Session, key: str | None) -> Job | None:
    return session.scalar(select(Job).where(Job.request_key == key, UNFINISHED)) if key else None


def get(session: Session, job_id: str, *, signed_in: bool) -> Job:
    # An id cannot be guessed, so whoever holds it may watch until the Hub says that the model is private.
    job = session.get(Job, job_id) if job_id.isalnum() and job_id.isascii() else None
    if job is None or (job.restricted and not signed_in):
        raise NotFoundError("No verification has this id. One of a private or gated model needs a token.")
    return job


def visible(*, signed_in: bool) -> ColumnElement[bool]:
    """A job is public only once the Hub has said that its checkpoint is."""
    return true() if signed_in else Job.restricted.is_(False)


def listed(
    session: Session,
    cursor: Cursor,
    *,
    signed_in: bool,
    state: str | None = None,
    hub_id: str = "",
    cancelled: bool | None = None,
) -> Page[Job]:
    """Newest first. Ids are random, so here the cursor counts rows."""
    query = select(Job).where(visible(signed_in=signed_in)).order_by(Job.created_at.desc())
    if hub_id:
        query = query.where(Job.model_key == hub_id.lower())
    if cancelled is not None:
        query = query.where(Job.error_code.is_not_distinct_from("cancelled") == cancelled)
    if state:
        # Put this way, no index is used for it. Nearly all jobs are done, and SQLite would sort them all.
        by_exclusion = Job.state.not_in([other for other in JobState if other != state])
        query = query.where(by_exclusion if hub_id or state == JobState.DONE else Job.state == state)
    rows = session.scalars(query.offset(cursor.row_id).limit(cursor.limit + 1)).all()
    return Page(rows[: cursor.limit], cursor.page + cursor.limit if len(rows) > cursor.limit else None)


def counts(session: Session) -> dict[str, int]:
    return dict.fromkeys(JobState, 0) | dict(session.execute(select(Job.state, func.count()).group_by(Job.state)).all())


def any_exist(session: Session, states: Sequence[JobState] = tuple(JobState)) -> bool:
    return session.scalar(select(Job.id).where(Job.state.in_(states)).limit(1)) is not None


def cancel(registry: Registry, job_id: str, actor: str) -> Job:
    """It ends as `failed`, which is what those who wait for it look for. Its worker stops it within seconds."""
    with registry.store.write() as session:
        job = _locked(session, job_id)
        if job.error_code == "cancelled":
            return job
        if job.state not in ACTIVE:
            raise ConflictError(f"This job is {job.state} already, so there is nothing to cancel.")
        job.state, job.step, job.error_code, job.error = JobState.FAILED, "", "cancelled", "It was cancelled."
        audit.record(session, actor, "verification.cancel", job.model, job.id)
    return job


def retry(registry: Registry, job_id: str, actor: str) -> Job:
    """Queues a failed job again, or returns the unfinished one for the same request."""
    with registry.store.write() as session:
        job = _locked(session, job_id)
        if job.state != JobState.FAILED:
            raise ConflictError(f"This job is {job.state}. Only a failed one can be tried again.")
        if twin := _unfinished(session, job.request_key):
            return twin
        job.state, job.failures, job.memory_bytes, job.progress, job.due_at = JobState.QUEUED, 0, 0, 0.0, now()
        job.error_code = job.error = None
        audit.record(session, actor, "verification.retry", job.model, job.id)
    queue.send(registry.celery, queue.VERIFY_TASK, job.id)
    return job


def _locked(session: Session, job_id: str) -> Job:
    session.refresh(job := get(session, job_id, signed_in=True), with_for_update=True)
    return job
