"""Proposals: at most one for a checkpoint, ever, and written before the Hub is called."""

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from chatplate.chat.checks.findings import Finding
from chatplate.db.models import Model, Proposal, Verification, now
from chatplate.db.models import ProposalState as State
from chatplate.errors import ConflictError, NotFoundError
from chatplate.report import Verdict
from chatplate.services import audit, lookups, queue
from chatplate.services.paging import Cursor, Page, paged
from chatplate.services.registry import Registry
from chatplate.settings import BotMode

RETRY_AFTER = timedelta(seconds=60)
_NEVER_SENT = (State.PENDING, State.APPROVED, State.SKIPPED, State.FAILED)
_APPROVABLE = (State.PENDING, State.FAILED, State.UNCONFIRMED)
_WAITING_NOTES = {"dry-run": "Dry run: nothing is sent.", "approve": "It waits for approval.", "auto": ""}


def follow_verification(
    session: Session, verification: Verification, faults: Sequence[Finding], mode: BotMode
) -> Proposal | None:
    """Creates, renews or withdraws the checkpoint's proposal, and returns it when it is to be sent now.

    The caller holds the lock on the checkpoint's row.
    """
    revision = verification.revision
    model = revision.model
    if revision.commit != model.head:
        return None
    proposal = session.scalar(select(Proposal).filter_by(checkpoint_id=model.id).with_for_update(of=Proposal))
    if proposal and proposal.state not in _NEVER_SENT:
        return None
    standing = lookups.standing_at_head(session, model)
    if revision.shipped_template or not standing or standing.verdict != Verdict.VERIFIED:
        if proposal:
            proposal.state, proposal.note = State.SKIPPED, "A later verification found nothing to propose."
        return None
    if standing is not verification:
        return None
    proposal = proposal or Proposal(checkpoint_id=model.id)
    proposal.verification = verification
    proposal.state = State.APPROVED if mode == "auto" else State.PENDING
    proposal.note, proposal.attempts, proposal.due_at = _WAITING_NOTES[mode], 0, now() + RETRY_AFTER
    if objection := objection_to_template(verification, faults):
        proposal.state, proposal.note = State.SKIPPED, objection
    session.add(proposal)
    return proposal if proposal.state == State.APPROVED else None


def objection_to_template(verification: Verification, faults: Sequence[Finding]) -> str | None:
    """`faults` are the errors that the checks find in it."""
    if verification.template_version and verification.template_version.yanked:
        return f"{verification.template_version.reference} is yanked."
    return f"The template has errors: {', '.join(fault.code for fault in faults)}." if faults else None


def get(session: Session, proposal_id: int, *, signed_in: bool = True) -> Proposal:
    proposal = session.get(Proposal, proposal_id) if 0 < proposal_id < 2**31 else None
    if proposal is None or (proposal.model.restricted and not signed_in):
        raise NotFoundError(f"No proposal has the id {proposal_id}. List the proposals to find it.")
    return proposal


def newest(session: Session, cursor: Cursor, *, signed_in: bool, state: str | None = None) -> Page[Proposal]:
    query = select(Proposal).filter_by(state=state) if state else select(Proposal)
    visible = query if signed_in else query.join(Model).where(~Model.restricted)
    return paged(session, visible, cursor, Proposal.id, descending=True)


def move(session: Session, proposal: Proposal, allowed: Collection[str], state: str, **values: Any) -> bool:
    """Changes state in one statement, so that of two racing callers only one succeeds."""
    unchanged = update(Proposal).filter_by(id=proposal.id, verification_id=proposal.verification_id)
    change = unchanged.where(Proposal.state.in_(allowed)).values(state=state, due_at=now() + RETRY_AFTER, **values)
    return session.scalar(change.returning(Proposal.id)) is not None


def approve(registry: Registry, proposal_id: int, actor: str) -> Proposal:
    with registry.store.write() as session:
        proposal = get(session, proposal_id)
        if registry.settings.bot_mode == "dry-run":
            raise ConflictError(
                "The bot is in dry-run mode and sends nothing. Set CHATPLATE_BOT_MODE=approve.",
                code="dry_run",
            )
        if not move(session, proposal, _APPROVABLE, State.APPROVED, note="", attempts=0):
            raise ConflictError(f"Proposal {proposal_id} is {proposal.state}, so it cannot be approved.")
        audit.record(session, actor, "proposal.approve", proposal.model.hub_id)
    queue.send(registry.celery, queue.PROPOSE_TASK, proposal.id)
    return proposal


def reject(registry: Registry, proposal_id: int, actor: str) -> Proposal:
    with registry.store.write() as session:
        proposal = get(session, proposal_id)
        if not move(session, proposal, (*_NEVER_SENT, State.UNCONFIRMED), State.REJECTED, note=""):
            raise ConflictError(f"Proposal {proposal_id} is {proposal.state}, so it cannot be rejected.")
        audit.record(session, actor, "proposal.reject", proposal.model.hub_id)
    return proposal


def sweep(registry: Registry) -> None:
    """Wakes the hub worker for each proposal that is overdue."""
    overdue = update(Proposal).where(Proposal.state.in_((State.APPROVED, State.SENDING)), Proposal.due_at <= now())
    with registry.store.write() as session:
        ids = session.scalars(overdue.values(due_at=now() + RETRY_AFTER).returning(Proposal.id)).all()
    for proposal_id in ids:
        queue.send(registry.celery, queue.PROPOSE_TASK, proposal_id)
