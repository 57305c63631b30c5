"""Queries that only the dashboard's pages ask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, func, select, true
from sqlalchemy.orm import Session, defer

from chatplate.db.models import Job, JobState, Model, Revision, Tag, Verification, Version
from chatplate.services.jobs import ACTIVE
from chatplate.services.paging import Cursor, Page, paged
from chatplate.services.versions import Shelf

MAX_TAGS = 30
RECENT_JOBS = 10_000


def _visible_jobs(signed_in: bool) -> ColumnElement[bool]:
    """A job is public only once the Hub has said that its checkpoint is."""
    return true() if signed_in else Job.restricted.is_(False)


def active_job_counts(session: Session, *, signed_in: bool) -> dict[str, int]:
    query = select(Job.state, func.count()).where(Job.state.in_(ACTIVE), _visible_jobs(signed_in))
    return dict.fromkeys(ACTIVE, 0) | dict(session.execute(query.group_by(Job.state)).all())


def active_job_for(session: Session, hub_id: str, *, signed_in: bool) -> Job | None:
    is_for_it = func.lower(Job.model) == hub_id.lower()
    return session.scalar(select(Job).where(Job.state.in_(ACTIVE), is_for_it, _visible_jobs(signed_in)).limit(1))


def newest_jobs(
    session: Session, cursor: Cursor, *, signed_in: bool, state: str | None = None, hub_id: str = ""
) -> Page[Job]:
    """The cursor counts rows. `hub_id` is matched as it is given, in lower case, and as the Hub spells it."""
    query = select(Job).where(_visible_jobs(signed_in)).order_by(Job.created_at.desc())
    if hub_id:
        spelled = session.scalars(select(Model.hub_id).filter_by(key=hub_id.lower()))
        query = query.where(Job.model.in_([hub_id, hub_id.lower(), *spelled]))
    if state:
        # Put this way, no index is used for it. Nearly all jobs are done, and SQLite would sort them all.
        by_exclusion = Job.state.not_in([other for other in JobState if other != state])
        query = query.where(by_exclusion if hub_id or state == JobState.DONE else Job.state == state)
    rows = session.scalars(query.offset(cursor.row_id).limit(cursor.limit + 1)).all()
    return Page(rows[: cursor.limit], cursor.page + cursor.limit if len(rows) > cursor.limit else None)


def trials_with(session: Session, tool_set: Version, limit: int, *, signed_in: bool) -> Sequence[Job]:
    """Among the latest jobs, since no index leads from a tool set to its jobs."""
    recent = select(Job.id).order_by(Job.created_at.desc()).limit(RECENT_JOBS)
    query = select(Job).where(Job.id.in_(recent), Job.tool_set_version_id == tool_set.id, _visible_jobs(signed_in))
    return session.scalars(query.order_by(Job.created_at.desc()).limit(limit)).all()


def verifications_of(session: Session, model: Model, cursor: Cursor) -> Page[Verification]:
    """Newest first, and without their evidence."""
    query = select(Verification).join(Revision).where(Revision.checkpoint_id == model.id)
    return paged(session, query.options(defer(Verification.evidence)), cursor, Verification.id, descending=True)


def tags_on(session: Session, shelf: Shelf[Any]) -> Sequence[str]:
    query = select(Tag.tag).filter_by(kind=shelf.kind).distinct()
    return session.scalars(query.order_by(Tag.tag).limit(MAX_TAGS)).all()


@dataclass(frozen=True)
class NarrowedShelf(Shelf[Any]):
    """It lists only the names that have a version of this origin, with this tag."""

    origin: str = ""
    tag: str = ""

    def _mentions(self, search: str) -> ColumnElement[bool]:
        of_origin = self.versions.origin == self.origin if self.origin else true()
        tagged = self.versions.tag_rows.any(tag=self.tag) if self.tag else true()
        return super()._mentions(search) & of_origin & tagged
