"""Job leases and retries. The attempt number is a fencing token: a worker that lost its lease writes nothing."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, func, select, update
from sqlalchemy.orm import Session

from chatplate.db.models import Job, JobState, Worker, now
from chatplate.errors import ChatplateError
from chatplate.services import queue, workers
from chatplate.services.jobs import REQUESTED_PLACE

LEASE = timedelta(seconds=15)
# A job is tried until its failures have cost this much. Any other kind would only happen again, and costs it all.
RETRY_BUDGET = 12
RETRY_COSTS = {"download_limit": 0, "unavailable": 1, "worker_lost": 2}
RETRY_COSTS |= dict.fromkeys(("machine_fault", "hub_refused", "crashed", "out_of_memory"), 4)
# These say nothing of the checkpoint. A scan queues it again after the first kind, and a day after the second.
TRANSIENT_ERRORS = ("download_limit", "unavailable", "worker_lost", "machine_fault", "hub_refused")
WORKER_ERRORS = ("crashed", "out_of_memory", "time_limit", "missing_extra", "internal_error")
WORKER_ERROR_DELAY = timedelta(days=1)
LONGEST_BACK_OFF_SECONDS = 600
LONGEST_DOWNLOAD_WAIT_SECONDS = 3600


@dataclass(frozen=True)
class Lease:
    job_id: str
    attempt: int


def claim(session: Session, job_id: str, worker: str, memory_bytes: int | None = None) -> Lease | None:
    """Leases a job to a worker. None when the message is a duplicate, is early, or reached too small a worker."""
    is_due = (Job.id == job_id) & (Job.state == JobState.QUEUED) & (Job.due_at <= now())
    if memory_bytes is not None and workers.has_larger(session, memory_bytes):
        is_due &= Job.memory_bytes <= queue.memory_class(memory_bytes)
    running = {"state": JobState.RUNNING, "worker": worker, "due_at": now() + LEASE, "progress": 0.0}
    attempt = session.scalar(
        update(Job).where(is_due).values(attempts=Job.attempts + 1, **running).returning(Job.attempts)
    )
    return Lease(job_id, attempt) if attempt else None


def update_held(session: Session, lease: Lease, **values: Any) -> bool:
    """Renews the lease and sets these columns. False when the job has ended, or has passed to another attempt."""
    held = update(Job).filter_by(id=lease.job_id, attempts=lease.attempt, state=JobState.RUNNING)
    return session.scalar(held.values({"due_at": now() + LEASE, **values}).returning(Job.id)) is not None


def hand_back(session: Session, lease: Lease, **values: Any) -> None:
    """Puts a job back in the queue. That does not count as a try."""
    update_held(session, lease, state=JobState.QUEUED, due_at=now(), step="", progress=0.0, **values)


def fail(session: Session, lease: Lease, error: ChatplateError) -> None:
    failures = session.scalars(select(Job.failures).filter_by(id=lease.job_id)).one()
    failures += RETRY_COSTS.get(error.code, RETRY_BUDGET)
    waiting = {
        "due_at": now() + _back_off(error, failures, lease.attempt),
        "error_code": error.code,
        "error": str(error),
    }
    too_little = select(Worker.memory_bytes).where(Worker.name == Job.worker).scalar_subquery()
    is_held = update_held(
        session,
        lease,
        state=JobState.QUEUED if failures < RETRY_BUDGET else JobState.FAILED,
        failures=failures,
        step="",
        memory_bytes=func.coalesce(too_little + 1, 0) if error.code == "out_of_memory" else Job.memory_bytes,
        **waiting,
    )
    if is_held and error.code == "download_limit":  # it is the account's, so a scan's other jobs need not find out
        others = select(Job.id).where(Job.state == JobState.QUEUED, Job.place > REQUESTED_PLACE, Job.due_at <= now())
        session.execute(update(Job).where(Job.id.in_(others.with_for_update(skip_locked=True))).values(waiting))


def _back_off(error: ChatplateError, failures: int, attempt: int) -> timedelta:
    if error.code == "download_limit":
        return timedelta(seconds=min(2 ** min(attempt + 3, 20), LONGEST_DOWNLOAD_WAIT_SECONDS))
    if error.code not in TRANSIENT_ERRORS or error.code == "worker_lost":
        return timedelta()
    return timedelta(seconds=max(min(2**failures, LONGEST_BACK_OFF_SECONDS), getattr(error, "retry_after", 0)))


def is_retryable() -> ColumnElement[bool]:
    """The condition for a job whose failure was not the checkpoint's fault, so that a scan queues it again."""
    has_waited = Job.error_code.in_(WORKER_ERRORS) & (Job.due_at < now() - WORKER_ERROR_DELAY)
    return (Job.state == JobState.FAILED) & (Job.error_code.in_(TRANSIENT_ERRORS) | has_waited)


def reclaim(session: Session, restarted: str | None = None) -> int:
    """Takes back the jobs whose lease has ended. A worker that has just restarted need not wait for that."""
    is_lost = Job.worker == restarted if restarted else Job.due_at <= now()
    lost = select(Job.id, Job.attempts).where(Job.state == JobState.RUNNING, is_lost)
    rows = session.execute(lost.with_for_update(skip_locked=True)).all()
    error = ChatplateError("Its worker died. Check the worker's log and free memory.", code="worker_lost")
    for job_id, attempt in rows:
        fail(session, Lease(job_id, attempt), error)
    return len(rows)
