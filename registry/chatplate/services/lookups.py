"""Lists and counts the known checkpoints, and finds those that use a template."""

from itertools import product

from sqlalchemy import ColumnElement, case, func, select, text, update
from sqlalchemy.orm import Session

from chatplate.db.models import Model, Revision, TemplateVersion, Verification, starts_with
from chatplate.hub.ids import is_hub_id
from chatplate.report import Verdict
from chatplate.services.history import IS_ABOUT_CHECKPOINT, PRECEDENCE, histories, unknown_model
from chatplate.services.paging import PAGE_SIZE, Cursor, Page, paged

_VERDICT_AT_HEAD = (
    select(case((TemplateVersion.yanked_at.is_(None), Verification.verdict)))
    .join_from(Revision, Verification)
    .outerjoin(TemplateVersion, TemplateVersion.id == Verification.template_version_id)
    .where(Revision.checkpoint_id == Model.id, Revision.commit == Model.head, text(IS_ABOUT_CHECKPOINT))
    .order_by(text(PRECEDENCE))
    .limit(1)
    .scalar_subquery()
)


def find_model(session: Session, hub_id: str, *, signed_in: bool) -> Model:
    model = session.scalar(select(Model).where(Model.named(hub_id))) if is_hub_id(hub_id) else None
    if model is None or (model.restricted and not signed_in):
        raise unknown_model()
    return model


def current_at_head(session: Session, model: Model) -> Verification | None:
    """The checkpoint's current verdict at its default branch."""
    row = histories(session, [model.key], signed_in=True)[model.key].current(model.head)
    return session.get_one(Verification, row.id) if row else None


def models(
    session: Session, cursor: Cursor, search: str = "", *, signed_in: bool, verdict: str | None = None
) -> Page[Model]:
    """A page of checkpoints. `search` is the start of an id, or of a name without its owner."""
    visible = select(Model) if signed_in else select(Model).where(~Model.restricted)
    query = visible.filter_by(verdict=verdict) if verdict else visible
    if words := search.lower().split():
        # Each kind of match is read up to a page, along its own index, and the results are merged.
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
    """Recomputes `Model.verdict`. Call it for the checkpoints whose head, verdicts or template have changed."""
    session.flush()
    session.execute(
        update(Model).where(which).values(verdict=_VERDICT_AT_HEAD), execution_options={"synchronize_session": False}
    )


def verified_with(version: TemplateVersion) -> ColumnElement[bool]:
    """The condition for checkpoints that have a verdict with this template."""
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
