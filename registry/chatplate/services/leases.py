"""A worker holds a job by a lease. The attempt's number fences off a worker that has lost it."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from chatplate.db.models import Job, JobState, Worker, now
from chatplate.errors import ChatplateError, UnavailableError
from chatplate.services import workers

LEASE = timedelta(seconds=15)
# A job is tried until its failures have cost this much. Any other kind would only happen again, and costs it all.
PATIENCE = 12
COSTS = {"unavailable": 1, "worker_lost": 2, "crashed": 4, "out_of_memory": 4}
BAD_LUCK = ("unavailable", "worker_lost")  # failures that say nothing of the checkpoint
LONGEST_BACK_OFF_SECONDS = 600


@dataclass(frozen=True)
class Lease:
    job_id: str
    attempt: int


def claim_next(session: Session, worker: str, memory_bytes: int) -> Lease | None:
    """The first job that fits. The largest worker also takes those that fit nowhere, to give them their verdict."""
    waiting = select(Job.id).where(Job.state == JobState.QUEUED, Job.due_at <= now())
    if memory_bytes < workers.most_memory(session):
        waiting = waiting.where(Job.memory_bytes <= memory_bytes)
    first = session.scalar(waiting.order_by(Job.place, Job.created_at).limit(1).with_for_update(skip_locked=True))
    return claim(session, first, worker) if first else None


def claim(session: Session, job_id: str, worker: str) -> Lease | None:
    attempt = session.scalar(
        update(Job)
        .filter_by(id=job_id, state=JobState.QUEUED)
        .values(state=JobState.RUNNING, worker=worker, attempts=Job.attempts + 1, due_at=now() + LEASE, progress=0.0)
        .returning(Job.attempts)
    )
    return Lease(job_id, attempt) if attempt else None


def update_held(session: Session, lease: Lease, **values: Any) -> bool:
    """Renews the lease and sets these columns. False when the job has ended, or has passed to another attempt."""
    held = update(Job).filter_by(id=lease.job_id, attempts=lease.attempt, state=JobState.RUNNING)
    return session.scalar(held.values({"due_at": now() + LEASE, **values}).returning(Job.id)) is not None


def hand_back(session: Session, lease: Lease, **values: Any) -> None:
    """For another worker, or a later one. It does not count as a try."""
    update_held(session, lease, state=JobState.QUEUED, due_at=now(), step="", progress=0.0, **values)


def fail(session: Session, lease: Lease, error: ChatplateError) -> None:
    failures = session.scalars(select(Job.failures).filter_by(id=lease.job_id)).one()
    failures += COSTS.get(error.code, PATIENCE)
    back_off = min(2**failures, LONGEST_BACK_OFF_SECONDS)
    wait = max(back_off, error.retry_after) if isinstance(error, UnavailableError) else 0
    too_little = select(Worker.memory_bytes).where(Worker.name == Job.worker).scalar_subquery()
    update_held(
        session,
        lease,
        state=JobState.QUEUED if failures < PATIENCE else JobState.FAILED,
        failures=failures,
        due_at=now() + timedelta(seconds=wait),
        step="",
        error_code=error.code,
        error=str(error),
        memory_bytes=func.coalesce(too_little + 1, 0) if error.code == "out_of_memory" else Job.memory_bytes,
    )


def sweep(session: Session, restarted: str | None = None) -> int:
    """Takes back the jobs whose lease has ended. A worker that has just restarted need not wait for that."""
    is_lost = Job.worker == restarted if restarted else Job.due_at <= now()
    lost = select(Job.id, Job.attempts).where(Job.state == JobState.RUNNING, is_lost)
    rows = session.execute(lost.with_for_update(skip_locked=True)).all()
    error = ChatplateError("Its worker died. Check the worker's log and free memory.", code="worker_lost")
    for job_id, attempt in rows:
        fail(session, Lease(job_id, attempt), error)
    return len(rows)
