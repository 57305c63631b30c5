"""Queries that only the dashboard's pages ask."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session, defer

from chatplate.chat.template import sha256_of
from chatplate.db.models import Job, Model, Revision, Tag, Verification, Version
from chatplate.services import search
from chatplate.services.jobs import ACTIVE, visible
from chatplate.services.paging import Cursor, Page, paged
from chatplate.services.versions import VersionCollection

MAX_TAGS = 30
RECENT_JOBS = 10_000


def active_job_counts(session: Session, *, signed_in: bool) -> dict[str, int]:
    query = select(Job.state, func.count()).where(Job.state.in_(ACTIVE), visible(signed_in=signed_in))
    return dict.fromkeys(ACTIVE, 0) | dict(session.execute(query.group_by(Job.state)).all())


def active_job_for(session: Session, hub_id: str, *, signed_in: bool) -> Job | None:
    is_for_it = Job.model_key == hub_id.lower()
    return session.scalar(select(Job).where(Job.state.in_(ACTIVE), is_for_it, visible(signed_in=signed_in)).limit(1))


def trials_with(session: Session, tool_set: Version, limit: int, *, signed_in: bool) -> Sequence[Job]:
    """The jobs that used a tool set, among the latest only, since no index leads from a tool set to its jobs."""
    recent = select(Job.id).order_by(Job.created_at.desc()).limit(RECENT_JOBS)
    query = select(Job).where(Job.id.in_(recent), Job.tool_set_version_id == tool_set.id, visible(signed_in=signed_in))
    return session.scalars(query.order_by(Job.created_at.desc()).limit(limit)).all()


def verifications_of(session: Session, model: Model, cursor: Cursor) -> Page[Verification]:
    """A checkpoint's verifications, newest first, without their evidence."""
    query = select(Verification).join(Revision).where(Revision.checkpoint_id == model.id)
    return paged(session, query.options(defer(Verification.evidence)), cursor, Verification.id, descending=True)


def tags_on(session: Session, collection: VersionCollection[Any]) -> Sequence[str]:
    query = select(Tag.tag).filter_by(kind=collection.kind).distinct()
    return session.scalars(query.order_by(Tag.tag).limit(MAX_TAGS)).all()


def listed(
    session: Session, collection: VersionCollection[Any], cursor: Cursor, text: str, *, origin: str | None, tag: str
) -> Page[Version]:
    """A page of versions. With an origin or a tag, each name shows the version that has it, not its latest."""
    if not (text or origin or tag):
        return collection.latest(session, cursor)
    versions = collection.versions
    filters = [versions.origin == origin] * bool(origin) + [versions.tag_rows.any(tag=tag)] * bool(tag)
    return search.ranked(session, versions, text, cursor, *filters)


def yanked_with(session: Session, collection: VersionCollection[Any], source: str) -> Version | None:
    """A yanked version that has exactly these bytes."""
    versions = collection.versions
    same = select(versions).filter_by(sha256=sha256_of(source)).where(versions.yanked_at.is_not(None))
    row: Version | None = session.scalar(same.limit(1))
    return row


def last_version_id(session: Session, collection: VersionCollection[Any]) -> int:
    return session.scalar(select(func.max(collection.versions.id))) or 0
