"""What the registry knows of a checkpoint. It answers from verifications alone, and never guesses."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Row, bindparam, select
from sqlalchemy.orm import Session

from chatplate.db.models import Job, Model, Revision, TemplateVersion, Verification
from chatplate.errors import NotFoundError
from chatplate.hub.ids import is_hub_id
from chatplate.report import Verdict
from chatplate.services.paging import PAGE_SIZE, Cursor, Page, paged

# Plain rows and no evidence: a lookup of 1,000 models is one query, and reads only the evidence that it serves.
_VERDICTS = (
    select(
        *(Model.key, Model.hub_id, Model.restricted, Model.head, Revision.commit, Revision.shipped_sha256),
        *(Verification.id, Verification.job_id, Verification.subject, Verification.verdict),
        *(Verification.verifier_version, Verification.created_at, Job.revision.label("asked")),
        *(TemplateVersion.name, TemplateVersion.version, TemplateVersion.yanked_at),
    )
    .join_from(Model, Revision)
    .join(Verification)
    .join(Job, Job.id == Verification.job_id)
    .outerjoin(TemplateVersion, TemplateVersion.id == Verification.template_version_id)
    .where(Model.key.in_(bindparam("keys", expanding=True)))
)

Standing = Row[*tuple[Any, ...]]  # one of those rows


@dataclass(frozen=True)
class History:
    """All the verdicts on one checkpoint."""

    rows: Sequence[Standing]

    def at(self, revision: str | None) -> Standing | None:
        """At a commit, at the commit that a branch or tag had when it was verified, or at the default branch.

        If that branch has moved to a commit with no verdict, the answer is about where it last had one.
        """
        if not self.rows:
            return None
        on_default = revision in (None, "", "main")
        if on_default and any(row.commit == self.rows[0].head for row in self._speaking()):
            return self.standing(self.rows[0].head)
        asked = [row for row in self.rows if row.asked in ((None, "main") if on_default else (revision,))]
        return self.standing(max(asked, key=lambda row: row.id).commit if asked else (revision or "").lower())

    def standing(self, commit: str | None) -> Standing | None:
        rows = [row for row in self._speaking() if row.commit == commit]
        # A yank must not bring back a verdict that the yanked one had overruled.
        best = min(rows, key=_precedence, default=None)
        peers = [row for row in rows if best and _precedence(row)[:3] == _precedence(best)[:3] and not row.yanked_at]
        return min(peers, key=_precedence, default=None)

    def _speaking(self) -> list[Standing]:
        """Someone's failed try with another template says nothing of the checkpoint."""
        return [
            row for row in self.rows if row.subject != "given" or row.verdict in (Verdict.VERIFIED, Verdict.NOT_CHAT)
        ]


def _precedence(row: Standing) -> tuple[int, ...]:
    """Of the verified ones, the owner's template comes first, and one that a writer supplied comes last."""
    subject = ("shipped", "inferred", "given").index(row.subject)
    return row.verdict == Verdict.UNSUPPORTED, -row.verifier_version, row.verdict != Verdict.VERIFIED, subject, -row.id


def histories(session: Session, hub_ids: Collection[str], *, signed_in: bool) -> dict[str, History]:
    """By each id as it was given. A hidden model's is empty, like an unknown one's."""
    rows: dict[str, list[Standing]] = defaultdict(list)
    keys = list({hub_id.lower() for hub_id in hub_ids if is_hub_id(hub_id)})
    for row in session.connection().execute(_VERDICTS, {"keys": keys}):
        if signed_in or not row.restricted:
            rows[row.key].append(row)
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
    model = session.scalar(select(Model).filter_by(key=hub_id.lower())) if is_hub_id(hub_id) else None
    if model is None or (model.restricted and not signed_in):
        raise _unknown_model()
    return model


def standing_at_head(session: Session, model: Model) -> Verification | None:
    row = histories(session, [model.key], signed_in=True)[model.key].standing(model.head)
    return session.get_one(Verification, row.id) if row else None


def history(session: Session, model: Model) -> Sequence[Verification]:
    query = select(Verification).join(Revision).where(Revision.checkpoint_id == model.id)
    return session.scalars(query.order_by(Verification.id.desc()).limit(PAGE_SIZE)).all()


def models(
    session: Session, cursor: Cursor, prefix: str = "", *, signed_in: bool
) -> Page[tuple[Model, Standing | None]]:
    """Each with the verdict that speaks for its default branch."""
    query = select(Model) if signed_in else select(Model).where(~Model.restricted)
    if prefix := re.sub(r"\s", "", prefix.lower()):
        query = query.where(Model.key >= prefix, Model.key < prefix + "\x7f")
    page = paged(session, query, cursor, Model.key)
    known = histories(session, [model.key for model in page.items], signed_in=True)
    return Page([(model, known[model.key].standing(model.head)) for model in page.items], page.next_page)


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
