"""Lists come a page at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from sqlalchemy import Select
from sqlalchemy.orm import Session

PAGE_SIZE = 100
MAX_PAGE = 1_000_000

T = TypeVar("T")


@dataclass(frozen=True)
class Page(Generic[T]):
    items: Sequence[T]
    next_page: int | None


def paged(session: Session, query: Select[T], page: int) -> Page[T]:
    rows = session.scalars(query.offset((page - 1) * PAGE_SIZE).limit(PAGE_SIZE + 1)).all()
    return Page(rows[:PAGE_SIZE], page + 1 if len(rows) > PAGE_SIZE else None)


def every(fetch: Callable[[int], Page[T]]) -> Iterator[T]:
    number: int | None = 1
    while number:
        page = fetch(number)
        yield from page.items
        number = page.next_page
