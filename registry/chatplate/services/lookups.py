"""What the registry knows of a checkpoint. It answers from verifications alone, and never guesses."""

import re
from collections.abc import Sequence

from sqlalchemy import Select, case, select
from sqlalchemy.orm import Session

from chatplate.db.models import Job, Model, Revision, Verification
from chatplate.errors import NotFoundError
from chatplate.hub.ids import REVISION_PATTERN, is_hub_id
from chatplate.report import Verdict
from chatplate.services.paging import PAGE_SIZE, Page, paged

# Someone's failed try with another template says nothing of the checkpoint.
_SPEAKS_FOR_MODEL = (Verification.subject != "given") | Verification.verdict.in_((Verdict.VERIFIED, Verdict.NOT_CHAT))
# Of the verified ones, the owner's template comes first, and one that a writer supplied comes last.
_PRECEDENCE = (
    Verification.verdict == Verdict.UNSUPPORTED,
    Verification.verifier_version.desc(),
    Verification.verdict != Verdict.VERIFIED,
    case({"shipped": 0, "inferred": 1}, value=Verification.subject, else_=2),
    Verification.id.desc(),
)


def find_model(session: Session, hub_id: str, *, signed_in: bool) -> Model:
    model = session.scalar(select(Model).filter_by(key=hub_id.lower())) if is_hub_id(hub_id) else None
    if model is None or (model.restricted and not signed_in):
        raise NotFoundError(
            "Nothing is known of this model. Queue it with POST /api/v1/verifications.", code="unknown_model"
        )
    return model


def _verifications_of(model: Model) -> Select[Verification]:
    return select(Verification).join(Revision).where(Revision.checkpoint_id == model.id)


def standing(session: Session, model: Model, commit: str | None) -> Verification | None:
    query = _verifications_of(model).where(Revision.commit == commit, _SPEAKS_FOR_MODEL)
    return session.scalar(query.order_by(*_PRECEDENCE).limit(1))


def look_up(session: Session, hub_id: str, revision: str | None, *, signed_in: bool) -> Verification:
    """At a commit, at the commit that a branch or tag had when it was verified, or at the default branch."""
    model = find_model(session, hub_id, signed_in=signed_in)
    verification = None
    if not revision or revision == "main":
        verification = standing(session, model, model.head)
    elif re.fullmatch(REVISION_PATTERN, revision):
        by_name = _verifications_of(model).join(Job).where(Job.revision == revision)
        named = session.scalar(by_name.order_by(Verification.id.desc()).limit(1))
        verification = standing(session, model, named.revision.commit if named else revision.lower())
    if verification is None:
        raise NotFoundError(
            f"{model.hub_id} has no verdict at this revision. Queue it with POST /api/v1/verifications.",
            code="unknown_revision",
        )
    return verification


def history(session: Session, model: Model) -> Sequence[Verification]:
    return session.scalars(_verifications_of(model).order_by(Verification.id.desc()).limit(PAGE_SIZE)).all()


def public_models(session: Session, page: int) -> Page[tuple[Model, Verification | None]]:
    """Each with the verification that speaks for its default branch."""
    models = paged(session, select(Model).filter_by(restricted=False).order_by(Model.key), page)
    at_head = select(Verification).join(Revision).join(Model).where(Revision.commit == Model.head, _SPEAKS_FOR_MODEL)
    query = at_head.where(Model.id.in_([model.id for model in models.items])).order_by(*_PRECEDENCE)
    best = {row.revision.checkpoint_id: row for row in reversed(session.scalars(query).all())}
    return Page([(model, best.get(model.id)) for model in models.items], models.next_page)
