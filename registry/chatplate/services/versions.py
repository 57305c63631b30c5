"""Numbered, immutable versions of templates and of tool sets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from chatplate.chat import catalogue, sandbox
from chatplate.chat.template import Template, has_unstorable_characters, sha256_of
from chatplate.db.models import Named, TemplateName, TemplateVersion, ToolSetName, ToolSetVersion, Version
from chatplate.db.store import Store, lock_or_create
from chatplate.errors import InvalidInputError, NotFoundError, TemplateError
from chatplate.services.paging import Page, paged
from chatplate.tools.schemas import dump_tools, parse_tools

MAX_CANDIDATES = 1000
_NAME = r"[a-z0-9][a-z0-9._-]{0,99}"
_REFERENCE = re.compile(rf"({_NAME})(?:@([0-9]{{1,9}}))?")

VersionT = TypeVar("VersionT", bound=Version)


@dataclass(frozen=True)
class Shelf(Generic[VersionT]):
    """Names ignore letter case, and are kept in lower case."""

    noun: str
    names: type[Named]
    versions: type[VersionT]

    def add(self, session: Session, name: str, source: str, origin: str) -> tuple[VersionT, bool]:
        """The version that holds these bytes, and whether it is new."""
        name = name.lower()
        if not re.fullmatch(_NAME, name):
            raise InvalidInputError(
                f"A {self.noun}'s name has up to 100 letters, digits, dots, dashes and underscores, "
                "and starts with a letter or digit.",
                code="invalid_name",
            )
        lock_or_create(session, self.names, {"name": name})
        sha256 = sha256_of(source)
        if existing := session.scalar(select(self.versions).filter_by(name=name, sha256=sha256)):
            return existing, False
        latest = session.scalar(select(func.max(self.versions.version)).filter_by(name=name)) or 0
        row = self.versions(name=name, version=latest + 1, source=source, sha256=sha256, origin=origin)
        session.add(row)
        session.flush()
        return row, True

    def get(self, session: Session, reference: str) -> VersionT:
        """By `NAME@VERSION`, or the latest by `NAME`."""
        if match := _REFERENCE.fullmatch(reference.lower()):
            query = select(self.versions).filter_by(name=match[1]).order_by(self.versions.version.desc())
            if row := session.scalar((query.filter_by(version=int(match[2])) if match[2] else query).limit(1)):
                return row
        raise NotFoundError(
            f"The registry has no {self.noun} {reference[:120]!r}. Give NAME or NAME@VERSION of a published one."
        )

    def history(self, session: Session, name: str) -> Sequence[VersionT]:
        query = select(self.versions).filter_by(name=self.get(session, name).name)
        return session.scalars(query.order_by(self.versions.version.desc())).all()

    def latest(self, session: Session, page: int) -> Page[VersionT]:
        newest = select(func.max(self.versions.id)).group_by(self.versions.name)
        query = select(self.versions).where(self.versions.id.in_(newest)).order_by(self.versions.name)
        return paged(session, query, page)


TEMPLATES = Shelf("template", TemplateName, TemplateVersion)
TOOL_SETS = Shelf("tool set", ToolSetName, ToolSetVersion)
SHELVES: dict[str, Shelf[Any]] = {"templates": TEMPLATES, "tools": TOOL_SETS}


def publish_template(store: Store, name: str, source: str) -> tuple[TemplateVersion, bool]:
    if not source.strip():
        raise TemplateError("The template is empty. Give its Jinja source.")
    if has_unstorable_characters(source):
        raise TemplateError("The template holds a NUL or an unpaired surrogate. Save it as UTF-8 text.")
    sandbox.check_compiles(source)
    with store.write() as session:
        return TEMPLATES.add(session, name, source, "published")


def publish_tools(store: Store, name: str, document: object) -> tuple[ToolSetVersion, bool]:
    source = dump_tools(parse_tools(document))
    with store.write() as session:
        return TOOL_SETS.add(session, name, source, "published")


def publish_catalogue(store: Store) -> None:
    with store.write() as session:
        for chat_format in catalogue.formats().values():
            TEMPLATES.add(session, chat_format.name, chat_format.template().source, "catalogue")


def published_candidates(session: Session) -> list[Template]:
    """The latest version of what users have published, for `infer` to try beside the catalogue."""
    published = select(func.max(TemplateVersion.id)).filter_by(origin="published").group_by(TemplateVersion.name)
    query = select(TemplateVersion).where(TemplateVersion.id.in_(published)).order_by(TemplateVersion.id.desc())
    return [row.template() for row in session.scalars(query.limit(MAX_CANDIDATES))]
