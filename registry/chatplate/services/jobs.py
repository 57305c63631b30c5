"""Submits, lists, cancels and retries verification jobs. `leases` has the workers' side."""

import json
from contextlib import suppress
from typing import Any

from sqlalchemy import ColumnElement, select, true, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from chatplate.db.models import UNFINISHED, Job, JobState, now
from chatplate.errors import ConflictError, InvalidInputError, NotFoundError, RateLimitError
from chatplate.hub.ids import is_hub_id
from chatplate.schemas import Wait
from chatplate.services import audit, queue, workers
from chatplate.services.history import histories
from chatplate.services.paging import Cursor, Page, paged_by_offset
from chatplate.services.registry import Registry
from chatplate.services.versions import TEMPLATES, TOOL_SETS, VersionCollection

MAX_QUEUED = 20_000
ACTIVE = (JobState.QUEUED, JobState.RUNNING)
REQUESTED_PLACE = 0  # in the queue, for a job that a person asked for. A scan's jobs come after
LOCAL = "local"  # in place of a worker's name, for the record of a command's own run, which proposes nothing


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
    for field, hub_id in {"model": model, "base": base}.items():
        if hub_id is not None and not is_hub_id(hub_id):
            raise InvalidInputError(f"Give the {field} as a Hub id, such as owner/name.", code="invalid_model_id")
    with registry.store.write() as session:
        if revision:  # pages show short commits
            revision = histories(session, [model], signed_in=True)[model].full_commit(revision) or revision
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
    send(registry, job)
    return job


def send(registry: Registry, job: Job) -> None:
    """Sends a queued job's Celery task. Call this after the row is committed."""
    if job.state == JobState.QUEUED:
        with registry.store.read() as session:
            chosen = route(job.place, job.memory_bytes, workers.most_memory(session))
        queue.send(registry.celery, queue.VERIFY_TASK, job.id, **chosen._asdict())


def route(place: int, memory_bytes: int, most_memory: int) -> queue.Route:
    return queue.job_route(memory_bytes, most_memory, is_urgent=place == REQUESTED_PLACE)


def waiting_for(job: Job) -> Wait | None:
    """What a queued job waits for, beyond its turn."""
    if job.state != JobState.QUEUED or not job.error_code or job.due_at <= now():
        return None
    awaited = {"download_limit": "the Hub to allow downloads again", "unavailable": "the outage to pass"}
    return Wait(text=f"It waits for {awaited.get(job.error_code, 'another try')}.", next_at=job.due_at)


def _usable(session: Session, collection: VersionCollection[Any], reference: str | None) -> int | None:
    row = None if reference is None else collection.get(session, reference)
    if row and row.yanked:
        raise ConflictError(f"{row.reference} is yanked. Name another version.", code="yanked")
    return row.id if row else None


def add(session: Session, job: Job, actor: str, *, place: int = REQUESTED_PLACE, max_queued: int = MAX_QUEUED) -> Job:
    """Adds the job, or returns the unfinished one for the same request, which moves up to this place."""
    job.request_key = request_key(job)
    while not (duplicate := _unfinished(session, job.request_key)):
        if session.scalar(select(Job.id).filter_by(state=JobState.QUEUED).offset(max_queued - 1).limit(1)):
            raise RateLimitError(f"{max_queued:,} verifications are waiting already.", retry_after=600)
        job.place, job.due_at = place, now()
        with suppress(IntegrityError):  # another writer has added it just now
            with session.begin_nested():
                session.add(job)
            audit.record(session, actor, "verification.request", job.model, job.revision)
            return job
    duplicate.place = min(duplicate.place, place)
    if place == REQUESTED_PLACE:
        _end_wait(session, duplicate)
    return duplicate


def _end_wait(session: Session, job: Job) -> None:
    # Only while it is queued: for a running job, this time is the end of its lease.
    session.execute(update(Job).filter_by(id=job.id, state=JobState.QUEUED).values(due_at=now()))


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
    """The condition for the jobs that a caller may see. One is public once the Hub has said that its checkpoint is."""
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
    """A page of jobs, newest first."""
    query = select(Job).where(visible(signed_in=signed_in)).order_by(Job.created_at.desc())
    if hub_id:
        query = query.where(Job.model_key == hub_id.lower())
    if cancelled is not None:
        query = query.where(Job.error_code.is_not_distinct_from("cancelled") == cancelled)
    if state:
        # Put this way, no index is used for it. Nearly all jobs are done, and SQLite would sort them all.
        by_exclusion = Job.state.not_in([other for other in JobState if other != state])
        query = query.where(by_exclusion if hub_id or state == JobState.DONE else Job.state == state)
    return paged_by_offset(session, query, cursor)


def any_exist(session: Session) -> bool:
    return session.scalar(select(Job.id).limit(1)) is not None


def cancel(registry: Registry, job_id: str, actor: str) -> Job:
    """Ends a job as `failed`, with the code `cancelled`. Its worker stops it within seconds."""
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
    """Queues a failed job again, unless the same request has an unfinished one, and ends a queued one's wait."""
    with registry.store.write() as session:
        job = _locked(session, job_id)
        if job.state == JobState.DONE:
            raise ConflictError("This job is done. To verify the checkpoint again, submit it.")
        job = _unfinished(session, job.request_key) or job
        if job.state == JobState.FAILED:
            job.state, job.failures, job.memory_bytes, job.progress = JobState.QUEUED, 0, 0, 0.0
            job.error_code = job.error = None
            audit.record(session, actor, "verification.retry", job.model, job.id)
        job.place = REQUESTED_PLACE
        _end_wait(session, job)
    send(registry, job)
    return job


def _locked(session: Session, job_id: str) -> Job:
    session.refresh(job := get(session, job_id, signed_in=True), with_for_update=True)
    return job
