"""Numbered, immutable versions of templates and of tool sets, with their tags and yanks."""

import re
from dataclasses import dataclass
from typing import Any

from sqlalchemy import delete, exists, func, select
from sqlalchemy.orm import Session, defer

from chatplate.chat import catalogue
from chatplate.chat.template import sha256_of
from chatplate.db.models import Named, Tag, TemplateName, TemplateVersion, ToolSetName, ToolSetVersion, Version, now
from chatplate.db.store import lock_or_create
from chatplate.errors import ConflictError, InvalidInputError, NotFoundError
from chatplate.services import audit, lookups, version_reads
from chatplate.services.paging import Cursor, Page, paged
from chatplate.services.search import ranked
from chatplate.services.version_reads import CATALOGUE_PREFIX, NAME, TAG, is_users_name


@dataclass(frozen=True)
class VersionCollection[VersionT: Version]:
    """The versions of all templates, or of all tool sets. Names ignore letter case, and are kept in lower case.

    A template's name belongs to the catalogue or to users, whichever had it first. Where users had it first, the
    catalogue's format is kept as `catalogue:NAME`.
    """

    kind: str
    noun: str
    names: type[Named]
    versions: type[VersionT]

    def add(
        self, session: Session, name: str, source: str, actor: str, at_least: int = 1, /, **credit: str | None
    ) -> tuple[VersionT, bool]:
        """Stores these bytes unless the name has them. Returns the version, and whether it is new."""
        if not re.fullmatch(NAME, name := name.lower()):
            raise InvalidInputError(
                f"A {self.noun}'s name has up to 100 letters, digits, dots, dashes and underscores, "
                "and starts with a letter or digit.",
                code="invalid_name",
            )
        lock_or_create(session, self.names, {"name": name})
        if (is_catalogue := credit["origin"] == "catalogue") and is_users_name(session, self.kind, name):
            lock_or_create(session, self.names, {"name": (name := CATALOGUE_PREFIX + name)})
        sha256 = sha256_of(source)
        if existing := session.scalar(select(self.versions).filter_by(name=name, sha256=sha256)):
            return existing, False
        if not is_catalogue and self.is_catalogue_name(session, name):
            if not (listed := catalogue.find_template(name)) or listed.source != source:
                raise ConflictError(
                    f"{name} is the name of a format in the catalogue. Publish under another, such as my-{name}.",
                    code="catalogue_name",
                )
            credit = {"origin": "catalogue"}  # its own bytes, which the store did not have yet
        latest = session.scalar(select(func.max(self.versions.version)).filter_by(name=name)) or 0
        row = self.versions(name=name, version=max(latest + 1, at_least), source=source, sha256=sha256, **credit)
        session.add(row)
        session.flush()
        if not is_catalogue:
            audit.record(session, actor, f"{self.kind}.publish", row.reference, sha256)
        return row, True

    def is_catalogue_name(self, session: Session, name: str) -> bool:
        if self.versions is not TemplateVersion or is_users_name(session, self.kind, name):
            return False
        return bool(session.scalar(select(exists().where(self.versions.name == name))) or catalogue.find_template(name))

    def get(self, session: Session, reference: str) -> VersionT:
        session.flush()
        return session.get_one(self.versions, version_reads.find(session, self.kind, reference).id)

    def history(self, session: Session, name: str, cursor: Cursor) -> Page[VersionT]:
        query = select(self.versions).filter_by(name=name.lower())
        if not (page := paged(session, query, cursor, self.versions.id, descending=True)).items:
            raise NotFoundError(f"The registry has no {self.noun} {name[:120]!r}. List them to find its name.")
        return page

    def latest(self, session: Session, cursor: Cursor, search: str = "") -> Page[VersionT]:
        """Under each name, the latest version that is not yanked. With `search`, the best matches first."""
        if search:
            return ranked(session, self.versions, search, cursor)
        versions, names = self.versions, self.names
        usable = (versions.name == names.name) & versions.yanked_at.is_(None)
        page = paged(session, select(names).where(exists().where(usable)), cursor, names.name, among=select(names))
        ids = [row.id for row in version_reads.latest(session, self.kind, [row.name for row in page.items])]
        rows = session.scalars(select(versions).where(versions.id.in_(ids)).options(defer(versions.source)))
        by_name = {row.name: row for row in rows}
        return Page([by_name[row.name] for row in page.items if row.name in by_name], page.next_page)

    def set_yanked(
        self, session: Session, reference: str, actor: str, *, yanked: bool, reason: str | None = None
    ) -> VersionT:
        row = self._locked(session, reference)
        if row.yanked != yanked:
            row.yanked_at, row.yank_reason = (now(), reason) if yanked else (None, None)
            audit.record(session, actor, f"{self.kind}.{'yank' if yanked else 'restore'}", row.reference, reason)
            if isinstance(row, TemplateVersion):
                lookups.refresh_verdicts(session, lookups.verified_with(row))
        return row

    def set_tag(self, session: Session, reference: str, tag: str, actor: str) -> VersionT:
        if not re.fullmatch(TAG, tag := tag.lower()) or tag == "latest":
            raise InvalidInputError(
                "A tag has up to 40 letters, digits, dots, dashes and underscores, starts with a letter, "
                "and is not `latest`.",
                code="invalid_name",
            )
        row = self._locked(session, reference)
        if row.yanked:
            raise ConflictError(f"{row.reference} is yanked. Tag another version.", code="yanked")
        key = {"kind": self.kind, "name": row.name, "tag": tag}
        lock_or_create(session, Tag, key, version=row.version).version = row.version
        audit.record(session, actor, f"{self.kind}.tag", row.reference, tag)
        session.flush()
        session.refresh(row)
        return row

    def remove_tag(self, session: Session, name: str, tag: str, actor: str) -> None:
        tagged = delete(Tag).filter_by(kind=self.kind, name=name.lower(), tag=tag.lower())
        if session.scalar(tagged.returning(Tag.id)) is None:
            raise NotFoundError(f"The {self.noun} {name[:120]!r} has no tag {tag[:60]!r}.")
        audit.record(session, actor, f"{self.kind}.untag", name.lower(), tag.lower())

    def _locked(self, session: Session, reference: str) -> VersionT:
        row = self.get(session, reference)
        lock_or_create(session, self.names, {"name": row.name})
        session.refresh(row)
        return row


TEMPLATES = VersionCollection("templates", "template", TemplateName, TemplateVersion)
TOOL_SETS = VersionCollection("tools", "tool set", ToolSetName, ToolSetVersion)
COLLECTIONS: dict[str, VersionCollection[Any]] = {collection.kind: collection for collection in (TEMPLATES, TOOL_SETS)}
