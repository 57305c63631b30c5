"""What the registry knows of a checkpoint. It answers from verifications alone, and never guesses."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from sqlalchemy import ColumnElement, Row, Text, bindparam, case, func, select, update
from sqlalchemy.orm import Session

from chatplate.db.models import Job, Model, Revision, TemplateVersion, Verification, starts_with
from chatplate.errors import NotFoundError
from chatplate.hub.ids import is_hub_id
from chatplate.report import Verdict
from chatplate.services.paging import PAGE_SIZE, Cursor, Page, paged

# Someone's failed try with another template says nothing of the checkpoint.
_SPEAKS = (Verification.subject != "given") | Verification.verdict.in_((Verdict.VERIFIED, Verdict.NOT_CHAT))
_IS_YANKED = TemplateVersion.yanked_at.is_not(None)
# A commit's first verdict in this order stands, unless it is yanked: a yank must not bring back one that it overruled.
_PRECEDENCE = (
    Verification.verdict == Verdict.UNSUPPORTED,
    Verification.verifier_version.desc(),
    Verification.verdict != Verdict.VERIFIED,
    _IS_YANKED,
    case({"shipped": 0, "inferred": 1}, value=Verification.subject, else_=2),
    Verification.id.desc(),
)
_KEYS = bindparam("keys", expanding=True, type_=Text)
# Plain rows and no evidence: a lookup of 1,000 models is one query, and reads only the evidence that it serves.
_VERDICTS = (
    select(
        *(Model.key, Model.hub_id, Model.restricted, Model.head, Revision.commit, Revision.shipped_sha256),
        *(Model.former_key, Revision.quantized_from),
        *(Verification.id, Verification.job_id, Verification.subject, Verification.verdict, _SPEAKS.label("speaks")),
        *(Verification.verifier_version, Verification.created_at, Job.revision.label("asked")),
        *(TemplateVersion.name, TemplateVersion.version, TemplateVersion.yanked_at),
    )
    .join_from(Model, Revision)
    .join(Verification)
    .join(Job, Job.id == Verification.job_id)
    .outerjoin(TemplateVersion, TemplateVersion.id == Verification.template_version_id)
    .where(Model.key.in_(_KEYS) | Model.former_key.in_(_KEYS))
    .order_by(*_PRECEDENCE)
)
_VERDICT_AT_HEAD = (
    select(case((~_IS_YANKED, Verification.verdict)))
    .join_from(Revision, Verification)
    .outerjoin(TemplateVersion, TemplateVersion.id == Verification.template_version_id)
    .where(Revision.checkpoint_id == Model.id, Revision.commit == Model.head, _SPEAKS)
    .order_by(*_PRECEDENCE)
    .limit(1)
    .scalar_subquery()
)

Standing = Row[*tuple[Any, ...]]  # one of those rows


@dataclass(frozen=True)
class History:
    """All the verdicts on one checkpoint, in order of precedence."""

    rows: Sequence[Standing]

    def at(self, revision: str | None) -> Standing | None:
        """At a commit, at the commit that a branch or tag had when it was verified, or at the default branch.

        If that branch has moved to a commit with no verdict, the answer is about where it last had one.
        """
        if not self.rows:
            return None
        on_default = revision in (None, "", "main")
        if on_default and any(row.speaks and row.commit == row.head for row in self.rows):
            return self.standing(self.rows[0].head)
        asked = [row for row in self.rows if row.asked in ((None, "main") if on_default else (revision,))]
        return self.standing(max(asked, key=lambda row: row.id).commit if asked else self._commit(revision or ""))

    def _commit(self, start: str) -> str | None:
        """The one commit that starts so. Pages show commits cut to 7 or 12 characters."""
        found = {row.commit for row in self.rows if row.commit.startswith(start.lower())}
        return found.pop() if len(found) == 1 and len(start) >= 7 else None

    def standing(self, commit: str | None) -> Standing | None:
        best = next((row for row in self.rows if row.speaks and row.commit == commit), None)
        return None if best is None or best.yanked_at else best


def histories(session: Session, hub_ids: Collection[str], *, signed_in: bool) -> dict[str, History]:
    """By each id as it was given. A hidden model's is empty, like an unknown one's."""
    rows: dict[str, list[Standing]] = defaultdict(list)
    keys = list({hub_id.lower() for hub_id in hub_ids if is_hub_id(hub_id)})
    for row in session.connection().execute(_VERDICTS, {"keys": keys}):
        if signed_in or not row.restricted:
            rows[row.key].append(row)
            rows[row.former_key].append(row)
    return {hub_id: History(rows[hub_id.lower()]) for hub_id in hub_ids}


def look_up(session: Session, hub_id: str, revision: str | None, *, signed_in: bool) -> Standing:
    history = histories(session, [hub_id], signed_in=signed_in)[hub_id]
    if standing := history.at(revision):
        return standing
    if not history.rows:
        raise _unknown_model()
    cause = " Its template was yanked." if any(row.yanked_at for row in history.rows) else ""
    raise NotFoundError(
        f"{history.rows[0].hub_id} has no verdict at this revision.{cause} Queue it with POST /api/v1/verifications.",
        code="unknown_revision",
    )


def _unknown_model() -> NotFoundError:
    message = "Nothing is known of this model. Queue it with POST /api/v1/verifications."
    return NotFoundError(message, code="unknown_model")


def find_model(session: Session, hub_id: str, *, signed_in: bool) -> Model:
    model = session.scalar(select(Model).where(Model.named(hub_id))) if is_hub_id(hub_id) else None
    if model is None or (model.restricted and not signed_in):
        raise _unknown_model()
    return model


def standing_at_head(session: Session, model: Model) -> Verification | None:
    row = histories(session, [model.key], signed_in=True)[model.key].standing(model.head)
    return session.get_one(Verification, row.id) if row else None


def models(
    session: Session, cursor: Cursor, search: str = "", *, signed_in: bool, verdict: str | None = None
) -> Page[Model]:
    """`search` is the start of an id, or of a name without its owner."""
    visible = select(Model) if signed_in else select(Model).where(~Model.restricted)
    query = visible.filter_by(verdict=verdict) if verdict else visible
    if words := search.lower().split():
        # A page of each, so that neither many ids nor many names make the other slow.
        first = session.scalar(visible.with_only_columns(Model.key).where(Model.id == cursor.row_id)) or ""
        ids = query.with_only_columns(Model.id).order_by(Model.key).limit(cursor.limit + 1)
        starts = product((Model.key, Model.name_key), {separator.join(words) for separator in ("", "-", "_")})
        matches = (ids.where(starts_with(key, start), Model.key >= first) for key, start in starts)
        query = visible.where(Model.id.in_([one for match in matches for one in session.scalars(match)]))
    return paged(session, query, cursor, Model.key, among=visible)


def coverage(session: Session) -> dict[str, int]:
    """How many public checkpoints have each verdict."""
    counted = select(Model.verdict, func.count()).where(~Model.restricted).group_by(Model.verdict)
    return {verdict: count for verdict, count in session.execute(counted) if verdict}


def refresh_verdicts(session: Session, which: ColumnElement[bool]) -> None:
    """Call this for the checkpoints whose head, verdicts or template have changed."""
    session.flush()
    session.execute(
        update(Model).where(which).values(verdict=_VERDICT_AT_HEAD), execution_options={"synchronize_session": False}
    )


def verified_with(version: TemplateVersion) -> ColumnElement[bool]:
    users = select(Revision.checkpoint_id).join(Verification).where(Verification.template_version_id == version.id)
    return Model.id.in_(users)


def users_of(session: Session, sha256: str, cursor: Cursor, *, signed_in: bool) -> Page[Revision]:
    """The revisions that ship this template, or for which it was verified."""
    visible = select(Revision).join(Model) if signed_in else select(Revision).join(Model).where(~Model.restricted)
    queries = [(visible.where(Revision.shipped_sha256 == sha256), Revision.id)]
    for version_id in session.scalars(select(TemplateVersion.id).filter_by(sha256=sha256).limit(PAGE_SIZE)):
        verified = Verification.template_version_id == version_id, Verification.verdict == Verdict.VERIFIED
        queries.append((visible.join(Verification).where(*verified), Verification.revision_id))
    found: set[Revision] = set()
    # A revision that was verified twice takes two places, so a list that was cut short ends the page there.
    ends = []
    for query, key in queries:
        rows = session.scalars(query.where(key >= cursor.row_id).order_by(key).limit(cursor.limit + 1)).all()
        found.update(rows)
        ends += [max(rows[-1].id, rows[0].id + 1)] if len(rows) > cursor.limit else []
    ordered = sorted(found, key=lambda revision: revision.id)
    end = min([*ends, *(revision.id for revision in ordered[cursor.limit :])], default=None)
    return Page([revision for revision in ordered if end is None or revision.id < end], end and end + 1)
