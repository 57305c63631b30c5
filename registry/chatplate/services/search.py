"""Searches templates and tool sets as people name models: "Llama 3.1" finds llama-3, and names come before notes."""

import re
from typing import Any

from sqlalchemy import ColumnElement, SQLColumnExpression, Text, and_, case, func, or_, select
from sqlalchemy.orm import Session, defer

from chatplate.db.models import Version
from chatplate.services.paging import Cursor, Page, paged_by_offset
from chatplate.services.version_reads import USER_ORIGINS

MAX_WORDS = 8
_SEPARATORS = " -_"
_FAMILY = re.compile(r"(?P<major>[a-z]\D*\d+)(\.\d+)?")


def ranked[VersionT: Version](
    session: Session, versions: type[VersionT], text: str, cursor: Cursor, *filters: ColumnElement[bool]
) -> Page[VersionT]:
    """Searches, best match first. Each name gives its latest version that is not yanked and passes the filters."""
    phrases = _phrases(text.lower())
    name, note = _joined(versions.name), _joined(versions.message)
    texts = (name, note, _joined(versions.author), _joined(versions.provenance))

    def mentions(phrase: str) -> ColumnElement[bool]:
        return or_(*(column.contains(phrase, autoescape=True) for column in texts))

    usable = select(versions.name).filter_by(yanked_at=None).where(*filters).correlate(None)
    matching = usable.where(or_(*map(mentions, phrases)))
    if not session.scalar(matching.limit(1)):
        # In any order, and without numbers: a note says "Gemma 1 to 3" for Gemma 2.
        words = re.findall(r"[^\W\d_]{2,}", text.lower().rpartition("/")[2])[:MAX_WORDS]
        if not words:
            return Page([], None)
        matching, phrases = usable.where(and_(*map(mentions, words))), words
    tests = [
        *(name == phrase for phrase in phrases),
        *(name.startswith(phrase, autoescape=True) for phrase in phrases),
        *(column.contains(phrase, autoescape=True) for column in (name, note) for phrase in phrases),
    ]
    rank = case(*((test, place) for place, test in enumerate(tests)), else_=len(tests))
    # A version that a worker or an old catalogue added never displaces a user's.
    newest = func.coalesce(func.max(case((versions.origin.in_(USER_ORIGINS), versions.id))), func.max(versions.id))
    latest = usable.with_only_columns(newest).where(versions.name.in_(matching)).group_by(versions.name)
    query = select(versions).where(versions.id.in_(latest)).options(defer(versions.source))
    best_first = query.order_by(*([rank, func.length(versions.name)] if text else []), versions.name)
    return paged_by_offset(session, best_first, cursor)


def _phrases(text: str) -> list[str]:
    """The whole text, and then its family: "meta-llama/Llama-3.1-8B" gives llama3.1 and llama3."""
    family = _FAMILY.match(text.rpartition("/")[2])
    phrases = [text, family[0], family["major"]] if family else [text]
    return list(dict.fromkeys(phrase.translate(str.maketrans("", "", _SEPARATORS)) for phrase in phrases))


def _joined(column: SQLColumnExpression[Any]) -> ColumnElement[str]:
    joined: ColumnElement[str] = func.lower(column, type_=Text)
    for separator in _SEPARATORS:
        joined = func.replace(joined, separator, "", type_=Text)
    return joined
