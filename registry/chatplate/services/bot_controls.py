"""The limits on the bot: approval, the pause switch, the daily caps and the opt-outs."""

from collections.abc import Collection
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, delete, func, select, true, update
from sqlalchemy.orm import Session

from chatplate.db.models import Event, Model, OptOut, Proposal, Switch, now
from chatplate.db.models import ProposalState as State
from chatplate.db.store import lock_or_create
from chatplate.errors import InvalidInputError, NotFoundError
from chatplate.hub.ids import owner_or_repository
from chatplate.schemas import BotStatus
from chatplate.services import audit
from chatplate.services.paging import Cursor, Page, paged
from chatplate.settings import BotMode, Settings

DAY = timedelta(days=1)
PAUSED = "The bot is paused."
OPTED_OUT = "Its owner has opted out."


def lock(session: Session) -> Switch:
    """Locks the pause switch. Sending, pausing and opting out all do, so that none acts on an old answer."""
    return lock_or_create(session, Switch, {"name": "paused"}, is_on=False)


def is_paused(session: Session) -> bool:
    return bool(session.scalar(select(Switch.is_on).filter_by(name="paused")))


def set_paused(session: Session, paused: bool, actor: str) -> None:
    if (switch := lock(session)).is_on != paused:
        switch.is_on = paused
        audit.record(session, actor, "bot.pause" if paused else "bot.resume", "bot")


def status(session: Session, settings: Settings, *, signed_in: bool = True) -> BotStatus:
    return BotStatus(
        mode=settings.bot_mode,
        paused=is_paused(session),
        sent_today=_sent_today(session, true() if signed_in else ~Model.restricted),
        daily_cap=settings.bot_daily_cap,
        owner_cap=settings.bot_owner_cap,
    )


def reason_to_hold(proposal: Proposal, mode: BotMode) -> str | None:
    """Why a proposal waits for a person's approval, or None."""
    hold = None if proposal.approver else proposal.verification.report.hold_reason
    if mode == "dry-run":
        return f"Dry run: nothing is sent. {hold or ''}".strip()
    return hold or ("It waits for approval." if mode == "approve" and not proposal.approver else None)


def approve_or_hold(proposal: Proposal, mode: BotMode) -> None:
    """Makes a proposal `pending` if it needs a person's approval, and else `approved`."""
    proposal.note = reason_to_hold(proposal, mode) or ""
    proposal.state = State.PENDING if proposal.note else State.APPROVED


def reason_to_wait(session: Session, settings: Settings, hub_id: str) -> str | None:
    """Why no new pull request may go to this repository just now."""
    if is_paused(session):
        return PAUSED
    if _sent_today(session, true()) >= settings.bot_daily_cap:
        return f"It waits: the bot opens at most {settings.bot_daily_cap} a day."
    if _sent_today(session, Model.within(owner_of(hub_id))) >= settings.bot_owner_cap:
        return f"It waits: an owner gets at most {settings.bot_owner_cap} a day."
    return None


def _sent_today(session: Session, checkpoints: ColumnElement[bool]) -> int:
    sent = select(func.count()).select_from(Proposal).where(Proposal.sent_at > now() - DAY)
    return session.scalars(sent.join(Model).where(checkpoints)).one()


def owner_of(hub_id: str) -> str:
    return hub_id.lower().partition("/")[0]


def opt_out(session: Session, target: str, actor: str, reason: str | None = None) -> OptOut:
    """Opts out an owner or one repository. A pull request that is open already stays for its owner to decide."""
    lock(session)
    if row := session.scalar(select(OptOut).filter_by(target=(target := _target(target)))):
        return row
    session.add(row := OptOut(target=target, reason=reason or "", actor=actor))
    affected = Proposal.checkpoint_id.in_(select(Model.id).where(Model.within(target)))
    unsent = Proposal.state.in_((State.PENDING, State.APPROVED, State.FAILED)) & Proposal.number.is_(None)
    session.execute(update(Proposal).where(affected, unsent).values(state=State.SKIPPED, note=OPTED_OUT))
    audit.record(session, actor, "bot.opt_out", target, reason)
    return row


def opt_in(session: Session, target: str, actor: str, mode: BotMode) -> None:
    """Takes an opt-out back. The proposals that it stopped go on, unless another still covers them."""
    lock(session)
    if session.scalar(delete(OptOut).filter_by(target=(target := _target(target))).returning(OptOut.id)) is None:
        raise NotFoundError(f"{target} has not opted out. `chatplate prs opt-outs` lists those who have.")
    stopped = select(Proposal).join(Model).where(Model.within(target), Proposal.state == State.SKIPPED)
    for proposal in session.scalars(stopped.where(Proposal.note == OPTED_OUT).with_for_update(of=Proposal)).all():
        if not opt_out_of(session, proposal.model.key):
            proposal.approver, proposal.attempts, proposal.due_at = None, 0, now()
            approve_or_hold(proposal, mode)
    audit.record(session, actor, "bot.opt_in", target)


def has_opted_in_since(session: Session, target: str, time: datetime) -> bool:
    later = select(Event.id).filter_by(action="bot.opt_in", subject=target).where(Event.created_at > time)
    return opt_out_of(session, target) is None and session.scalar(later.limit(1)) is not None


def _target(text: str) -> str:
    if (target := owner_or_repository(text)) is None:
        message = "Give an owner, a repository as owner/name, or the address of either's page on the Hub."
        raise InvalidInputError(message, code="invalid_model_id")
    return target


def opt_outs(session: Session, cursor: Cursor) -> Page[OptOut]:
    return paged(session, select(OptOut), cursor, OptOut.id, descending=True)


def opted_out_among(session: Session, keys: Collection[str]) -> set[str]:
    targets = set(session.scalars(select(OptOut.target).where(OptOut.target.in_({*keys, *map(owner_of, keys)}))))
    return {key for key in keys if key in targets or owner_of(key) in targets}


def opt_out_of(session: Session, hub_id: str) -> OptOut | None:
    return session.scalar(select(OptOut).where(OptOut.target.in_((owner_of(hub_id), hub_id.lower()))).limit(1))
