"""The stored state of scans: their progress, each repository's last read commit, and webhook hints."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from chatplate.db.models import Job, JobState, Model, Revision, Scan, ScannedRepository, Verification, now
from chatplate.db.store import lock_or_create
from chatplate.hub.checkpoint import Checkpoint
from chatplate.services import jobs, leases, proposals

MAX_QUEUED = jobs.MAX_QUEUED - 5000  # the rest of the queue is kept for people
LAST_PLACE = 2**62
HINT_LEASE = timedelta(minutes=1)


def progress(session: Session, name: str) -> Scan | None:
    return session.scalar(select(Scan).filter_by(name=name))


def save_progress(session: Session, name: str, next_url: str | None) -> None:
    """Saves where a scan goes on. With no `next_url`, it has come to its end."""
    scan = lock_or_create(session, Scan, {"name": name})
    scan.next_url, scan.finished_at = next_url, scan.finished_at if next_url else now()


def settled(session: Session, keys: Collection[str]) -> set[tuple[str, str | None]]:
    """The commits of these repositories that need no other look. One whose job is retryable is not among them."""
    read = select(ScannedRepository.key, ScannedRepository.commit).outerjoin(Job).where(ScannedRepository.key.in_(keys))
    verified = select(Model.key, Revision.commit).join(Revision).where(Model.key.in_(keys), Model.verdict.is_not(None))
    by_worker = select(Verification.id).join(Job).where(Job.worker.is_distinct_from(jobs.LOCAL))
    verified = verified.where(by_worker.where(Verification.revision_id == Revision.id).exists())
    rows = [*session.execute(read.where(Job.id.is_(None) | ~leases.is_retryable())), *session.execute(verified)]
    return {(key, commit) for key, commit in rows}


def note_read(session: Session, hub_id: str, commit: str | None, job: Job | None = None) -> None:
    scanned = lock_or_create(session, ScannedRepository, {"key": hub_id.lower()})
    scanned.commit, scanned.job_id = commit, job.id if job else None


def place_for(downloads: int) -> int:
    return LAST_PLACE - min(downloads, LAST_PLACE - 1)


def queue_job(session: Session, checkpoint: Checkpoint, downloads: int) -> bool:
    """Queues a checkpoint that a scan found. False while a job for it is running, which may be on an older commit."""
    request = Job(model=checkpoint.name, ignore_template=False, restricted=checkpoint.restricted)
    job = jobs.add(session, request, "scan", place=place_for(downloads), max_queued=MAX_QUEUED)
    if job.state != JobState.RUNNING:
        note_read(session, checkpoint.name, checkpoint.revision, job)
    return job.state != JobState.RUNNING


def take_hint(session: Session, hub_id: str, *, has_new_commit: bool) -> None:
    """Makes the bot look sooner at a repository that a webhook named. What it then does follows from the Hub alone."""
    proposals.look_soon(session, hub_id)
    if has_new_commit:
        lock_or_create(session, ScannedRepository, {"key": hub_id.lower()}).hinted_at = now()


def due_hints(session: Session, limit: int) -> Sequence[str]:
    due = select(ScannedRepository.key).where(ScannedRepository.hinted_at <= now())
    return session.scalars(due.order_by(ScannedRepository.hinted_at).limit(limit)).all()


def claim_hint(session: Session, key: str) -> datetime | None:
    """Leases a hint, and returns when the lease ends. None when another worker has it."""
    due = update(ScannedRepository).where(ScannedRepository.key == key, ScannedRepository.hinted_at <= now())
    return session.scalar(due.values(hinted_at=now() + HINT_LEASE).returning(ScannedRepository.hinted_at))


def finish_hint(session: Session, key: str, until: datetime) -> None:
    """Clears a hint, unless another has come meanwhile."""
    session.execute(update(ScannedRepository).filter_by(key=key, hinted_at=until).values(hinted_at=None))
