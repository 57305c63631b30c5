"""The tables. The migrations build them, and a test fails when the two drift apart."""

import json
from datetime import UTC, datetime
from enum import StrEnum
from functools import cached_property
from typing import Any, ClassVar
from uuid import uuid4

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    DateTime,
    Dialect,
    ForeignKey,
    Index,
    MetaData,
    SQLColumnExpression,
    String,
    Text,
    TypeDecorator,
    UniqueConstraint,
    text,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, declared_attr, mapped_column, relationship

from chatplate.chat.template import Template
from chatplate.report import VERIFIER_VERSION, Report

_BYTE_ORDERED = Text().with_variant(Text(collation="C"), "postgresql")
UNFINISHED = text("state IN ('queued', 'running')")


def now() -> datetime:
    return datetime.now(UTC)


def starts_with(key: SQLColumnExpression[Any], start: str) -> ColumnElement[bool]:
    """A prefix test for a key in ASCII. Unlike LIKE, it uses the index on both databases."""
    return (key >= start) & (key < start + "\x7f")


class UtcTime(TypeDecorator[datetime]):
    """A datetime that is always read in UTC, since SQLite forgets time zones."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC)


class Base(DeclarativeBase):
    type_annotation_map: ClassVar = {str: Text, datetime: UtcTime}
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )


class Row(Base):
    __abstract__ = True

    id: Mapped[int] = mapped_column(primary_key=True, sort_order=-1)
    created_at: Mapped[datetime] = mapped_column(default=now)


class Named(Row):
    __abstract__ = True

    name: Mapped[str] = mapped_column(unique=True)


class Tag(Row):
    __tablename__ = "tags"
    __table_args__ = (UniqueConstraint("kind", "name", "tag"),)

    kind: Mapped[str]
    name: Mapped[str]
    tag: Mapped[str]
    version: Mapped[int]


class Version(Row):
    """One version of a template or tool set. Triggers refuse to delete it, or to change its name, number or bytes."""

    __abstract__ = True
    kind: ClassVar[str]

    name: Mapped[str]
    version: Mapped[int]
    source: Mapped[str]
    sha256: Mapped[str] = mapped_column(String(64), index=True)
    origin: Mapped[str]
    author: Mapped[str | None]
    message: Mapped[str | None]
    licence: Mapped[str | None]
    provenance: Mapped[str | None]
    yanked_at: Mapped[datetime | None]
    yank_reason: Mapped[str | None]

    @declared_attr
    @classmethod
    def tag_rows(cls) -> Mapped[list[Tag]]:
        own = f"foreign(Tag.name) == {cls.__name__}.name, foreign(Tag.version) == {cls.__name__}.version"
        return relationship(Tag, primaryjoin=f"and_({own}, Tag.kind == '{cls.kind}')", viewonly=True, lazy="selectin")

    @property
    def tags(self) -> list[str]:
        return sorted(row.tag for row in self.tag_rows)

    @property
    def yanked(self) -> bool:
        return self.yanked_at is not None

    @property
    def reference(self) -> str:
        return f"{self.name}@{self.version}"


class TemplateName(Named):
    __tablename__ = "templates"


class TemplateVersion(Version):
    kind = "templates"
    __tablename__ = "template_versions"
    __table_args__ = (UniqueConstraint("name", "version"), UniqueConstraint("name", "sha256"))

    name: Mapped[str] = mapped_column(ForeignKey("templates.name"))

    def template(self) -> Template:
        return Template(name=self.name, version=self.version, source=self.source)


class TemplateFacts(Row):
    """A template's check results, by hash, so that all versions and checkpoints with those bytes share them."""

    __tablename__ = "template_facts"
    __table_args__ = (UniqueConstraint("sha256", "checks_version"),)

    sha256: Mapped[str] = mapped_column(String(64))
    checks_version: Mapped[int]
    facts: Mapped[str]  # as JSON


class ToolSetName(Named):
    __tablename__ = "tool_sets"


class ToolSetVersion(Version):
    """A tool set's version. Its source is text, because JSONB reorders keys and key order changes prompts."""

    kind = "tools"
    __tablename__ = "tool_set_versions"
    __table_args__ = (UniqueConstraint("name", "version"), UniqueConstraint("name", "sha256"))

    name: Mapped[str] = mapped_column(ForeignKey("tool_sets.name"))


class Model(Row):
    __tablename__ = "checkpoints"
    __table_args__ = (Index(None, "verdict", "key", "restricted"),)

    # Lower case, since the Hub ignores case. Sorted by bytes, so that its index finds a prefix.
    key: Mapped[str] = mapped_column(_BYTE_ORDERED, unique=True)
    hub_id: Mapped[str]
    restricted: Mapped[bool]  # private or gated: hidden from anonymous readers
    head: Mapped[str | None]  # the default branch's commit when we last looked
    verdict: Mapped[str | None]  # the current one for that commit, kept here for lists and filters
    name_key: Mapped[str | None] = mapped_column(_BYTE_ORDERED, index=True)  # the key without its owner
    former_key: Mapped[str | None] = mapped_column(index=True)  # before a rename; lookups still answer to it
    checked_at: Mapped[datetime | None] = mapped_column(default=now, index=True)  # when `restricted` was last asked

    @classmethod
    def named(cls, hub_id: str) -> ColumnElement[bool]:
        return (cls.key == hub_id.lower()) | (cls.former_key == hub_id.lower())

    @classmethod
    def within(cls, target: str) -> ColumnElement[bool]:
        """The condition for an owner's checkpoints, or for the one with this key."""
        return (cls.key == target) | starts_with(cls.key, f"{target}/")


class Revision(Row):
    __tablename__ = "checkpoint_revisions"
    __table_args__ = (UniqueConstraint("checkpoint_id", "commit"), Index(None, "shipped_sha256", "id"))

    checkpoint_id: Mapped[int] = mapped_column(ForeignKey("checkpoints.id"))
    commit: Mapped[str]
    shipped_template: Mapped[str | None]
    shipped_sha256: Mapped[str | None] = mapped_column(String(64))
    quantized_from: Mapped[str | None]  # the Hub id that its card names

    model: Mapped[Model] = relationship(lazy="joined", innerjoin=True)


class Verification(Row):
    """A verdict with its evidence. Triggers refuse to change or delete one."""

    __tablename__ = "verifications"
    __table_args__ = (Index(None, "template_version_id", "revision_id"),)

    revision_id: Mapped[int] = mapped_column(ForeignKey("checkpoint_revisions.id"), index=True)
    template_version_id: Mapped[int | None] = mapped_column(ForeignKey("template_versions.id"))
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), unique=True)
    subject: Mapped[str]
    verdict: Mapped[str]
    verifier_version: Mapped[int]
    evidence: Mapped[str]  # the report, as JSON

    revision: Mapped[Revision] = relationship(lazy="joined", innerjoin=True)
    template_version: Mapped[TemplateVersion | None] = relationship()

    @cached_property
    def report(self) -> Report:
        return Report.model_validate_json(self.evidence)

    @property
    def is_outdated(self) -> bool:
        return self.verifier_version < VERIFIER_VERSION


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"


class Job(Base):
    """A requested verification. This row is the source of truth, whatever the broker loses or repeats."""

    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "state", "place", "created_at"),
        Index(None, "request_key", unique=True, sqlite_where=UNFINISHED, postgresql_where=UNFINISHED),
    )

    id: Mapped[str] = mapped_column(String(32), primary_key=True, default=lambda: uuid4().hex)
    created_at: Mapped[datetime] = mapped_column(default=now, index=True)
    model: Mapped[str]
    model_key: Mapped[str | None] = mapped_column(
        default=lambda context: context.get_current_parameters()["model"].lower(), index=True
    )
    revision: Mapped[str | None]
    template_version_id: Mapped[int | None] = mapped_column(ForeignKey("template_versions.id"))
    tool_set_version_id: Mapped[int | None] = mapped_column(ForeignKey("tool_set_versions.id"))
    ignore_template: Mapped[bool]
    base: Mapped[str | None]
    restricted: Mapped[bool | None]  # None until the Hub has said
    state: Mapped[str] = mapped_column(default=JobState.QUEUED, index=True)
    request_key: Mapped[str | None]
    place: Mapped[int] = mapped_column(BigInteger, server_default="0")  # in the queue: the lowest goes first
    memory_bytes: Mapped[int] = mapped_column(BigInteger, server_default="0")  # that it is known to need
    worker: Mapped[str | None]
    attempts: Mapped[int] = mapped_column(default=0)  # only ever rises
    failures: Mapped[int] = mapped_column(server_default="0")  # weighted by their kind
    due_at: Mapped[datetime]  # running: when the lease ends; queued: when it may start
    step: Mapped[str] = mapped_column(default="")
    progress: Mapped[float] = mapped_column(default=0.0)
    error_code: Mapped[str | None]
    error: Mapped[str | None]

    template_version: Mapped[TemplateVersion | None] = relationship()
    tool_set_version: Mapped[ToolSetVersion | None] = relationship()
    verification: Mapped[Verification | None] = relationship(viewonly=True)


class Worker(Named):
    __tablename__ = "workers"

    queue: Mapped[str]
    device: Mapped[str]
    memory_bytes: Mapped[int] = mapped_column(BigInteger)
    seen_at: Mapped[datetime]


class Scan(Named):
    """The progress of a scan, which is named by its query."""

    __tablename__ = "scans"

    next_url: Mapped[str | None]  # where an unfinished one goes on
    finished_at: Mapped[datetime | None]


class ScannedRepository(Row):
    """A repository whose files a scan has read, or is to read."""

    __tablename__ = "sightings"

    key: Mapped[str] = mapped_column(unique=True)
    commit: Mapped[str | None]
    job_id: Mapped[str | None] = mapped_column(ForeignKey("jobs.id"))
    hinted_at: Mapped[datetime | None] = mapped_column(index=True)  # when to act on a webhook's word of a change


class ProposalState(StrEnum):
    PENDING = "pending"  # waits for approval
    APPROVED = "approved"  # waits for the hub worker
    SENDING = "sending"  # the Hub may have it, so it is never sent again unasked
    UNCONFIRMED = "unconfirmed"  # the Hub's reply was lost, and no pull request has shown up
    OPEN = "open"
    MERGED = "merged"
    CLOSED = "closed"
    REJECTED = "rejected"
    SKIPPED = "skipped"  # not sent: the rules forbid it
    FAILED = "failed"  # not sent: the Hub refused


class Proposal(Row):
    """A pull request that the bot would open, or has opened if it has a `number`. Later states are of an update."""

    __tablename__ = "proposals"
    __table_args__ = (Index(None, "state", "number"),)

    checkpoint_id: Mapped[int] = mapped_column(ForeignKey("checkpoints.id"), unique=True)
    verification_id: Mapped[int] = mapped_column(ForeignKey("verifications.id"))
    state: Mapped[str] = mapped_column(index=True)
    note: Mapped[str] = mapped_column(default="")
    url: Mapped[str | None]
    attempts: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[datetime] = mapped_column(default=now)
    approver: Mapped[str | None]  # None when only the auto mode has approved it
    number: Mapped[int | None]
    sent_at: Mapped[datetime | None] = mapped_column(index=True)  # None with a number: another bot sent it
    edit: Mapped[str | None]  # as JSON: the hash of each edited file, as transformers loaded it
    diff: Mapped[str | None]
    checked_commit: Mapped[str | None]  # the last head that was compared with the verified commit
    recheck_id: Mapped[str | None]  # the job that verifies that head
    hub_error: Mapped[str | None]  # why the last call to the Hub failed; while `sending`, why the commit did
    sent_description: Mapped[str | None]
    sent_comment: Mapped[str | None]  # with the latest update

    model: Mapped[Model] = relationship(lazy="joined", innerjoin=True)
    verification: Mapped[Verification] = relationship(lazy="joined", innerjoin=True)

    @property
    def hashes(self) -> dict[str, str]:
        return dict(json.loads(self.edit or "{}"))


class OptOut(Row):
    __tablename__ = "opt_outs"

    target: Mapped[str] = mapped_column(unique=True)  # an owner or a repository, in lower case
    reason: Mapped[str]
    actor: Mapped[str]


class Switch(Named):
    __tablename__ = "switches"

    is_on: Mapped[bool]


class ApiToken(Row):
    __tablename__ = "api_tokens"

    name: Mapped[str]
    scope: Mapped[str]
    sha256: Mapped[str] = mapped_column(String(64), unique=True)
    revoked_at: Mapped[datetime | None]


class SignIn(Row):
    """A browser's session. Only the hash of its id is stored."""

    __tablename__ = "sign_ins"

    token_id: Mapped[int] = mapped_column(ForeignKey("api_tokens.id"))
    sha256: Mapped[str] = mapped_column(String(64), unique=True)


class Secret(Named):
    """A key that all web processes share. It is never exported."""

    __tablename__ = "secrets"

    value: Mapped[str]


class Event(Row):
    __tablename__ = "events"

    actor: Mapped[str]
    action: Mapped[str]
    subject: Mapped[str]
    detail: Mapped[str]


class Changes(Row):
    """One row, which counts the commits that could change an answer. Web processes watch it."""

    __tablename__ = "changes"

    count: Mapped[int] = mapped_column(BigInteger)
