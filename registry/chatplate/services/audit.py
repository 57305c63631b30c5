"""The audit trail. A write and its record share a transaction."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from chatplate.db.models import Event
from chatplate.db.store import mark_changed
from chatplate.services.paging import Cursor, Page, paged


def record(session: Session, actor: str, action: str, subject: str, detail: str | None = None) -> None:
    session.add(Event(actor=actor, action=action, subject=subject, detail=detail or ""))
    mark_changed(session)


def newest(session: Session, cursor: Cursor) -> Page[Event]:
    return paged(session, select(Event), cursor, Event.id, descending=True)
