"""Creates, approves and schedules proposals. A checkpoint has at most one, stored before the Hub is called."""

import json
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, Select, func, select, update
from sqlalchemy.orm import Session

from chatplate.chat.checks.findings import Finding
from chatplate.db.models import Model, Proposal, Verification, now
from chatplate.db.models import ProposalState as State
from chatplate.errors import ConflictError, NotFoundError
from chatplate.hub.edit import EditRecord
from chatplate.report import Verdict
from chatplate.schemas import Wait
from chatplate.services import audit, bot_controls, lookups, queue
from chatplate.services.history import histories
from chatplate.services.paging import Cursor, Page, paged
from chatplate.services.registry import Registry
from chatplate.settings import BotMode

LEASE = timedelta(seconds=20)
LOOK_FOR = timedelta(minutes=15)  # for a pull request whose commit call failed, before a person is asked
APPROVABLE = (State.PENDING, State.FAILED, State.UNCONFIRMED)
REJECTABLE = (*APPROVABLE, State.APPROVED, State.SKIPPED)
HAS_TEMPLATE = "The repository has a template now."
NO_LONGER_VERIFIED = "A later verification did not confirm the template."
OUTDATED = (
    "Its verdict is from an older verifier, so nothing is sent until the checkpoint is verified again. "
    "The next scan queues that, and so does `chatplate jobs submit {model}`."
)
_RENEWABLE = (State.PENDING, State.APPROVED, State.SKIPPED, State.FAILED, State.OPEN)
_MAY_HAVE_BEEN_SENT = (State.SENDING, State.UNCONFIRMED, State.REJECTED, State.SKIPPED)
_IS_FOLLOWED = (Proposal.number > 0) & Proposal.state.in_((*_RENEWABLE, State.REJECTED, State.CLOSED))
_IS_OUTCOME_UNKNOWN = (
    Proposal.number.is_(None) & Proposal.sent_at.is_not(None) & Proposal.state.in_(_MAY_HAVE_BEEN_SENT)
)


def follow_verification(
    session: Session, verification: Verification, edit: EditRecord | None, faults: Sequence[Finding], mode: BotMode
) -> Proposal | None:
    """Creates, renews or withdraws the checkpoint's proposal, and returns it when the hub worker has work to do.

    The caller holds the lock on the checkpoint's row.
    """
    revision = verification.revision
    model = revision.model
    if revision.commit != model.head:
        return None
    proposal = session.scalar(select(Proposal).filter_by(checkpoint_id=model.id).with_for_update(of=Proposal))
    if proposal and (proposal.state not in _RENEWABLE or (proposal.number and not proposal.sent_at)):
        return None
    current = lookups.current_at_head(session, model)
    is_recheck = proposal is not None and proposal.recheck_id == verification.job_id
    if revision.shipped_template or (is_recheck and edit is None) or _refutes(verification, current, proposal):
        if proposal:
            cause = HAS_TEMPLATE if revision.shipped_template else NO_LONGER_VERIFIED
            proposal.state, proposal.note, proposal.due_at = State.SKIPPED, cause, now()
        return proposal if proposal and proposal.number else None
    if edit is None or not (current is verification or is_recheck):
        return None
    _renew(proposal := proposal or Proposal(model=model), verification, edit, mode)
    session.add(proposal)
    if against := edit.fault or reason_not_to_send(session, proposal, faults):
        proposal.state, proposal.note = State.SKIPPED, against
    return proposal if proposal.state == State.APPROVED or proposal.number else None


def _refutes(verification: Verification, current: Verification | None, proposal: Proposal | None) -> bool:
    """Whether the head's verdict contradicts the proposal, or the current verifier fails to confirm an outdated one.

    A failed test of another template is no evidence against it, and neither is a checkpoint that could not be run.
    """
    if current and current.verdict not in (Verdict.VERIFIED, Verdict.UNSUPPORTED):
        return True
    if not proposal or not proposal.verification.is_outdated or verification.is_outdated:
        return False
    is_its_template = verification.template_version_id == proposal.verification.template_version_id
    return verification.verdict != Verdict.VERIFIED and (verification.subject != "given" or is_its_template)


def _renew(proposal: Proposal, verification: Verification, edit: EditRecord, mode: BotMode) -> None:
    """Bases a proposal on a new verification. An approval lasts only if it waited for this, and the edit is equal."""
    is_same_edit = proposal.hashes == edit.hashes
    if not (is_same_edit and proposal.state == State.APPROVED and proposal.verification.is_outdated):
        proposal.approver = None
    proposal.verification, proposal.edit, proposal.diff = verification, json.dumps(edit.hashes), edit.diff
    proposal.checked_commit = proposal.recheck_id = proposal.hub_error = None
    proposal.attempts, proposal.due_at, proposal.note = 0, now(), ""
    if not (is_same_edit and proposal.state == State.OPEN):
        bot_controls.approve_or_hold(proposal, mode)


def note_of(proposal: Proposal) -> str:
    """A proposal's note, preceded by a notice if its verdict is from an older verifier."""
    if proposal.state in (*APPROVABLE, State.APPROVED) and proposal.verification.is_outdated:
        return f"{OUTDATED.format(model=proposal.model.hub_id)} {proposal.note}".strip()
    return proposal.note


def is_outcome_unknown(proposal: Proposal) -> bool:
    """Whether a commit call went out, and no pull request is known to have come of it."""
    return proposal.number is None and proposal.sent_at is not None and proposal.state in _MAY_HAVE_BEEN_SENT


def can_look(proposal: Proposal) -> bool:
    """Whether the hub worker has a pull request to follow or to look for, or a failed call to try again."""
    is_followed = proposal.number is not None and proposal.state != State.MERGED
    is_retried = proposal.state == State.APPROVED and bool(proposal.hub_error)
    return is_followed or is_retried or is_outcome_unknown(proposal)


def waiting_for(proposal: Proposal) -> Wait | None:
    """What the bot is doing about it, and when it next acts."""
    if not can_look(proposal):
        return None
    until = None
    if proposal.number:
        text = "The bot follows the pull request on the Hub."
    elif not proposal.sent_at or proposal.state == State.APPROVED:
        text = "A call to the Hub failed. The bot will try again."
    elif proposal.state == State.UNCONFIRMED:
        text = "No pull request has shown up. The bot still looks now and then, and sends only if approved again."
    elif proposal.state != State.SENDING:
        found = "The bot has found no pull request so far" if proposal.attempts else "The bot is looking for it"
        text = f"An earlier try may have reached the Hub. {found}, and closes one that shows up. It sends no other."
    elif proposal.attempts or proposal.sent_at + LEASE < now():
        text = "The Hub did not confirm the pull request, but may have opened it. The bot is only looking for it."
        until = proposal.sent_at + LOOK_FOR
    else:
        return Wait(text="The bot is sending it.")
    return Wait(text=text, next_at=proposal.due_at, until=until)


def reason_not_to_send(session: Session, proposal: Proposal, faults: Sequence[Finding]) -> str | None:
    """Why the proposal must not be sent, by the store. `faults` are the checks' errors in its template."""
    verification, key = proposal.verification, proposal.model.key
    if verification.template_version and verification.template_version.yanked:
        return f"{verification.template_version.reference} is yanked."
    if faults:
        return f"The template has errors: {', '.join(fault.code for fault in faults)}."
    current = histories(session, [key], signed_in=True)[key].current(verification.revision.commit)
    if not current or current.verdict != Verdict.VERIFIED:
        return NO_LONGER_VERIFIED
    ours, confirmed = verification.report.template, session.get_one(Verification, current.id).report.template
    if not (ours and confirmed and ours.source == confirmed.source):
        return NO_LONGER_VERIFIED
    return bot_controls.OPTED_OUT if not proposal.number and bot_controls.opt_out_of(session, key) else None


def get(session: Session, proposal_id: int, *, signed_in: bool = True) -> Proposal:
    proposal = session.get(Proposal, proposal_id) if 0 < proposal_id < 2**31 else None
    if proposal is None or (proposal.model.restricted and not signed_in):
        raise NotFoundError(f"No proposal has the id {proposal_id}. List the proposals to find it.")
    return proposal


def of_model(session: Session, model: Model) -> Proposal | None:
    return session.scalar(select(Proposal).filter_by(checkpoint_id=model.id))


def _visible(*, signed_in: bool) -> Select[Proposal]:
    query = select(Proposal).join(Model)
    return query if signed_in else query.where(~Model.restricted)


def newest(
    session: Session, cursor: Cursor, *, signed_in: bool, state: str | None = None, search: str = ""
) -> Page[Proposal]:
    query = _visible(signed_in=signed_in)
    query = query.where(Proposal.state == state) if state else query
    query = query.where(*(Model.key.contains(word, autoescape=True) for word in search.lower().split()))
    return paged(session, query, cursor, Proposal.id, descending=True)


def counts(session: Session, *, signed_in: bool) -> dict[str, int]:
    counted = _visible(signed_in=signed_in).with_only_columns(Proposal.state, func.count()).group_by(Proposal.state)
    return dict.fromkeys(State, 0) | dict(session.execute(counted).all())


def sent_to(session: Session, owner: str, limit: int) -> Sequence[Proposal]:
    """Our latest pull requests in this owner's repositories."""
    ours = _visible(signed_in=True).where(Model.within(owner), Proposal.number > 0, Proposal.sent_at.is_not(None))
    return session.scalars(ours.order_by(Proposal.sent_at.desc()).limit(limit)).all()


def move(session: Session, proposal: Proposal, allowed: Collection[str], state: str, **values: Any) -> bool:
    """Changes state in one statement, so that of two racing callers only one succeeds."""
    unchanged = update(Proposal).filter_by(id=proposal.id, verification_id=proposal.verification_id)
    change = unchanged.where(Proposal.state.in_(allowed)).values(
        {"state": state, "due_at": now(), "hub_error": None, **values}
    )
    return session.scalar(change.returning(Proposal.id)) is not None


def approve(registry: Registry, proposal_id: int, actor: str, *, seen: int | None = None) -> Proposal:
    """Approves a proposal and sends its task. `seen` is the `verification_id` of what the approver was shown."""
    with registry.store.write() as session:
        proposal = get(session, proposal_id)
        if registry.settings.bot_mode == "dry-run":
            raise ConflictError(
                "The bot is in dry-run mode and sends nothing. Set CHATPLATE_BOT_MODE=approve.",
                code="dry_run",
            )
        if seen not in (None, proposal.verification_id):
            raise ConflictError(f"Proposal {proposal_id} has changed since you read it. Read it again.", code="stale")
        if not move(session, proposal, APPROVABLE, State.APPROVED, note="", attempts=0, approver=actor):
            raise ConflictError(f"Proposal {proposal_id} is {proposal.state}, so it cannot be approved.")
        audit.record(session, actor, "proposal.approve", proposal.model.hub_id)
    queue.send(registry.celery, queue.PROPOSE_TASK, proposal.id)
    return proposal


def reject(registry: Registry, proposal_id: int, actor: str) -> Proposal:
    """Rejects a proposal. The hub worker closes its pull request, if it has one or may have."""
    with registry.store.write() as session:
        proposal = get(session, proposal_id)
        if not move(session, proposal, REJECTABLE, State.REJECTED, note=""):
            advice = " To withdraw it, close it on the Hub." if proposal.state == State.OPEN else ""
            raise ConflictError(f"Proposal {proposal_id} is {proposal.state}, so it cannot be rejected.{advice}")
        audit.record(session, actor, "proposal.reject", proposal.model.hub_id)
    if can_look(proposal):
        queue.send(registry.celery, queue.PROPOSE_TASK, proposal.id)
    return proposal


def look_now(registry: Registry, proposal_id: int, actor: str) -> Proposal:
    """Has the hub worker take its next step at once."""
    with registry.store.write() as session:
        proposal = get(session, proposal_id)
        if not can_look(proposal):
            raise ConflictError(f"Proposal {proposal_id} is {proposal.state}, so there is nothing to look for.")
        proposal.due_at = now()
        audit.record(session, actor, "proposal.look", proposal.model.hub_id)
    queue.send(registry.celery, queue.PROPOSE_TASK, proposal.id)
    return proposal


def _is_due(session: Session) -> ColumnElement[bool]:
    has_work = _IS_FOLLOWED | _IS_OUTCOME_UNKNOWN
    if not bot_controls.is_paused(session):
        has_work |= Proposal.state == State.APPROVED
    return has_work & (Proposal.due_at <= now())


def due(session: Session, limit: int) -> Sequence[int]:
    """The proposals that have waited longest for the hub worker."""
    return session.scalars(select(Proposal.id).where(_is_due(session)).order_by(Proposal.due_at).limit(limit)).all()


def claim(session: Session, proposal_id: int) -> bool:
    """Leases a due proposal. False when the message is a duplicate, or early."""
    claimed = update(Proposal).where(Proposal.id == proposal_id, _is_due(session)).values(due_at=now() + LEASE)
    return session.scalar(claimed.returning(Proposal.id)) is not None


def look_soon(session: Session, hub_id: str) -> None:
    """Makes this repository's proposal due now, if the bot follows or looks for its pull request."""
    here = Proposal.checkpoint_id.in_(select(Model.id).where(Model.named(hub_id)))
    session.execute(update(Proposal).where(here, _IS_FOLLOWED | _IS_OUTCOME_UNKNOWN).values(due_at=now()))
