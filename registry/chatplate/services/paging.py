"""Cursor pagination. A cursor names the row that a page starts at, so a late page costs no more than the first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Select
from sqlalchemy.orm import InstrumentedAttribute, Session

from chatplate.db.models import Row
from chatplate.errors import InvalidInputError

PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
MAX_CURSOR = 2**31 - 1


@dataclass(frozen=True)
class Cursor:
    page: int = 1  # 1 for the first page; else one more than the id of the page's first row
    limit: int = PAGE_SIZE

    @property
    def row_id(self) -> int:
        return self.page - 1


@dataclass(frozen=True)
class Page[T]:
    items: Sequence[T]
    next_page: int | None


def paged_by_offset[T](session: Session, query: Select[T], cursor: Cursor) -> Page[T]:
    """One page of an ordered query that has no unique key to page by. Here the cursor counts rows."""
    rows = session.scalars(query.offset(cursor.row_id).limit(cursor.limit + 1)).all()
    return Page(rows[: cursor.limit], cursor.page + cursor.limit if len(rows) > cursor.limit else None)


def paged[RowT: Row](
    session: Session,
    query: Select[RowT],
    cursor: Cursor,
    key: InstrumentedAttribute[Any],
    *,
    descending: bool = False,
    among: Select[RowT] | None = None,
) -> Page[RowT]:
    """One page, ordered by the unique column `key`. The cursor may name any row `among` these, or of the query."""
    if cursor.row_id:
        start = cursor.row_id
        if key.key != "id":  # so that a hidden row's place cannot be probed
            start = session.scalar(
                (query if among is None else among).with_only_columns(key).where(key.class_.id == cursor.row_id)
            )
        if start is None:
            raise InvalidInputError("No page has this cursor. Start again with no `page`.", code="invalid_cursor")
        query = query.where(key <= start if descending else key >= start)
    rows = session.scalars(query.order_by(key.desc() if descending else key).limit(cursor.limit + 1)).all()
    return Page(rows[: cursor.limit], rows[-1].id + 1 if len(rows) > cursor.limit else None)
