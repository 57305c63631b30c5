"""Finds the verdicts of older verifiers, and queues their checkpoints again."""

from collections.abc import Collection, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from chatplate.db.models import UNFINISHED, Job, JobState, Model, Proposal, ProposalState, Verification
from chatplate.report import VERIFIER_VERSION
from chatplate.services import bot_controls, jobs, leases, scans
from chatplate.services.history import VerdictRow, histories

PROPOSALS_PLACE = jobs.REQUESTED_PLACE + 1  # a proposal waits on these, so they go before a scan's other jobs
_LIVE = (ProposalState.PENDING, ProposalState.APPROVED, ProposalState.FAILED, ProposalState.OPEN)


def outdated_verdicts(session: Session, keys: Collection[str]) -> dict[str, VerdictRow]:
    """By key, the default branch's verdict, where the current verifier has given none on that commit."""
    found = {}
    for key, history in histories(session, keys, signed_in=True).items():
        # An `unsupported` displaces no older verdict, but a second try would only repeat it.
        versions = [row.verifier_version for row in history.rows if row.is_about_checkpoint and row.commit == row.head]
        if versions and max(versions) < VERIFIER_VERSION and (verdict := history.current(history.rows[0].head)):
            found[key] = verdict
    return found


def outdated_proposals(session: Session) -> Sequence[tuple[str, int]]:
    """The checkpoint and the outdated verification of each proposal that waits, and of our open pull requests."""
    is_ours = Proposal.number.is_(None) | Proposal.sent_at.is_not(None)
    query = select(Model.hub_id, Verification.id).join_from(Proposal, Model).join(Proposal.verification)
    outdated = query.where(Proposal.state.in_(_LIVE), is_ours, Verification.verifier_version < VERIFIER_VERSION)
    return [(hub_id, key) for hub_id, key in session.execute(outdated.order_by(Proposal.id))]


def queue(
    session: Session, verification_id: int, actor: str, place: int = PROPOSALS_PLACE, *, dry_run: bool = False
) -> bool:
    """Repeats a verification. False when that is under way, has failed for good, or the owner has opted out."""
    old = session.get_one(Verification, verification_id)
    hub_id = old.revision.model.hub_id
    request = jobs.repeat(session.get_one(Job, old.job_id), hub_id)
    # A given template that fails leaves the old verdict in place, so the checkpoint itself is tested next.
    if request.template_version_id and _was_tried_again(session, old):
        request.template_version_id = None
    has_failed = (Job.state == JobState.FAILED) & ~leases.is_retryable()
    same = select(Job.id).where(Job.request_key == jobs.request_key(request))
    # Two queries, so that each has an index.
    waiting, failed = (
        same.where(UNFINISHED),
        same.where(Job.model_key == hub_id.lower(), Job.created_at > old.created_at, has_failed),
    )
    if session.scalar(waiting) or session.scalar(failed.limit(1)) or bot_controls.opt_out_of(session, hub_id):
        return False
    return dry_run or jobs.add(session, request, actor, place=place, max_queued=scans.MAX_QUEUED) is request


def _was_tried_again(session: Session, old: Verification) -> bool:
    same = select(Verification.id).filter_by(revision_id=old.revision_id, template_version_id=old.template_version_id)
    return session.scalar(same.where(Verification.verifier_version >= VERIFIER_VERSION).limit(1)) is not None
