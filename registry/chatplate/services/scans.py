"""What scans remember: how far each has come, and the commit at which each repository was last read."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from chatplate.db.models import Job, JobState, Model, Revision, Scan, Sighting, Verification, now
from chatplate.db.store import lock_or_create
from chatplate.hub.checkpoint import Checkpoint
from chatplate.services import jobs, leases, proposals

MAX_QUEUED = jobs.MAX_QUEUED - 5000  # the rest of the queue is kept for people
LAST_PLACE = 2**62
HINT_LEASE = timedelta(minutes=1)


def progress(session: Session, name: str) -> Scan | None:
    return session.scalar(select(Scan).filter_by(name=name))


def save_progress(session: Session, name: str, next_url: str | None) -> None:
    """With no `next_url`, the scan has come to its end."""
    scan = lock_or_create(session, Scan, {"name": name})
    scan.next_url, scan.finished_at = next_url, scan.finished_at if next_url else now()


def settled(session: Session, keys: Collection[str]) -> set[tuple[str, str | None]]:
    """The commits of these repositories that need no other look. A job that failed by no fault of theirs earns one."""
    read = select(Sighting.key, Sighting.commit).outerjoin(Job).where(Sighting.key.in_(keys))
    verified = select(Model.key, Revision.commit).join(Revision).where(Model.key.in_(keys), Model.verdict.is_not(None))
    by_worker = select(Verification.id).join(Job).where(Job.worker.is_distinct_from(jobs.LOCAL))
    verified = verified.where(by_worker.where(Verification.revision_id == Revision.id).exists())
    rows = [*session.execute(read.where(Job.id.is_(None) | ~leases.deserves_another_job())), *session.execute(verified)]
    return {(key, commit) for key, commit in rows}


def note_read(session: Session, hub_id: str, commit: str | None, job: Job | None = None) -> None:
    sighting = lock_or_create(session, Sighting, {"key": hub_id.lower()})
    sighting.commit, sighting.job_id = commit, job.id if job else None


def place_for(downloads: int) -> int:
    return LAST_PLACE - min(downloads, LAST_PLACE - 1)


def queue_job(session: Session, checkpoint: Checkpoint, downloads: int) -> bool:
    """False while a job for it is running, which may be on an older commit."""
    request = Job(model=checkpoint.name, ignore_template=False, restricted=checkpoint.restricted)
    job = jobs.add(session, request, "scan", place=place_for(downloads), room=MAX_QUEUED)
    if job.state != JobState.RUNNING:
        note_read(session, checkpoint.name, checkpoint.revision, job)
    return job.state != JobState.RUNNING


def take_hint(session: Session, hub_id: str, *, has_new_commit: bool) -> None:
    """A webhook's word only makes the bot look sooner. What it then does follows from what the Hub says."""
    proposals.look_soon(session, hub_id)
    if has_new_commit:
        lock_or_create(session, Sighting, {"key": hub_id.lower()}).hinted_at = now()


def due_hints(session: Session, limit: int) -> Sequence[str]:
    due = select(Sighting.key).where(Sighting.hinted_at <= now())
    return session.scalars(due.order_by(Sighting.hinted_at).limit(limit)).all()


def claim_hint(session: Session, key: str) -> datetime | None:
    """When the hint comes due again, should this worker die. None when another has it."""
    due = update(Sighting).where(Sighting.key == key, Sighting.hinted_at <= now())
    return session.scalar(due.values(hinted_at=now() + HINT_LEASE).returning(Sighting.hinted_at))


def finish_hint(session: Session, key: str, until: datetime) -> None:
    """Unless another has come meanwhile."""
    session.execute(update(Sighting).filter_by(key=key, hinted_at=until).values(hinted_at=None))
