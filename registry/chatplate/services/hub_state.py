"""Records what the Hub says of a repository: its name, its head, and whether anyone may read it."""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from chatplate.db.models import Job, JobState, Model, Revision, Verification, now
from chatplate.db.store import lock_or_create, mark_changed
from chatplate.services import audit, bot_controls, jobs, lookups

CHECK_LEASE = timedelta(minutes=10)
EPOCH = datetime.fromtimestamp(0, UTC)


def _names(hub_id: str) -> dict[str, str]:
    return {"hub_id": hub_id, "name_key": hub_id.lower().rpartition("/")[2]}


def find_or_add(session: Session, hub_id: str, **first_seen: object) -> Model:
    model = lock_or_create(session, Model, {"key": hub_id.lower()}, **_names(hub_id), **first_seen)
    _release_former_name(session, hub_id)
    return model


def _release_former_name(session: Session, hub_id: str) -> None:
    """Stops a name from leading to the repository that once had it, since another has it now."""
    if session.scalars(
        update(Model).filter_by(former_key=hub_id.lower()).values(former_key=None).returning(Model.id)
    ).all():
        mark_changed(session)


def _locked(session: Session, hub_id: str) -> Model | None:
    return session.scalar(select(Model).filter_by(key=hub_id.lower()).with_for_update())


def known(session: Session, keys: Collection[str]) -> set[str]:
    return set(session.scalars(select(Model.key).where(Model.key.in_(keys))))


def hide(session: Session, keys: Collection[str]) -> None:
    """Marks these checkpoints as private or gated, if they were known as public."""
    for key in session.scalars(select(Model.key).where(Model.key.in_(keys), ~Model.restricted)).all():
        note_repository(session, key, restricted=True)


def note_repository(
    session: Session, hub_id: str, *, restricted: bool, head: str | None = None, add_if_new: bool = True
) -> None:
    """Records a repository's head and visibility. If it has turned private, its verdicts and jobs are hidden too."""
    model = find_or_add(session, hub_id, restricted=restricted) if head and add_if_new else _locked(session, hub_id)
    if model:
        model.checked_at = now()
        if model.restricted == restricted and head in (None, model.head):
            return
    elif not add_if_new:
        return
    unfinished = Job.state.in_((*jobs.ACTIVE, JobState.FAILED)) & (Job.model_key == hub_id.lower())
    if model is None:  # nothing was learned of it, and a job that is public was named so by the operator
        unfinished &= Job.place != jobs.REQUESTED_PLACE
    # One that the Hub has said nothing of stays with whoever holds its id, who must learn why it failed.
    session.execute(update(Job).where(unfinished, Job.restricted.is_not(None)).values(restricted=restricted))
    if model:
        model.restricted, model.head, model.hub_id = restricted, head or model.head, hub_id if head else model.hub_id
        verified = select(Verification.job_id).join(Revision).where(Revision.checkpoint_id == model.id)
        session.execute(update(Job).where(Job.id.in_(verified)).values(restricted=restricted))
        lookups.refresh_verdicts(session, Model.id == model.id)
        mark_changed(session)


def note_rename(session: Session, old: str, new: str, *, restricted: bool) -> None:
    """Moves a checkpoint's verdicts, proposal and opt-out to its new name, unless that has verdicts already."""
    if bot_controls.opt_out_of(session, old) and not bot_controls.has_opted_in_since(session, new.lower(), EPOCH):
        bot_controls.opt_out(session, new, "bot", f"It was {old}, which is opted out.")
    if (model := _locked(session, old)) is None:
        return
    note_repository(session, old, restricted=restricted)
    if other := _locked(session, new):
        if session.scalar(select(Revision.id).filter_by(checkpoint_id=other.id).limit(1)):
            return
        session.delete(other)
        session.flush()
    _release_former_name(session, new)
    session.execute(update(Job).filter_by(model_key=model.key).values(model_key=new.lower()))
    session.execute(update(Model).filter_by(id=model.id).values(key=new.lower(), former_key=model.key, **_names(new)))
    audit.record(session, "bot", "checkpoint.rename", new, old)


def claim_check(session: Session, period: timedelta) -> str | None:
    """Leases the checkpoint whose visibility check is most overdue, and returns its id."""
    overdue = select(Model).where(Model.checked_at <= now() - period).order_by(Model.checked_at).limit(1)
    if (model := session.scalar(overdue.with_for_update(skip_locked=True))) is None:
        return None
    model.checked_at = now() - period + min(CHECK_LEASE, period)
    return model.hub_id
