"""Follows an open pull request until it is merged or closed, and keeps it true meanwhile."""

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    DiscussionComment,
    DiscussionCommit,
    DiscussionWithDetails,
)

from chatplate.db.models import Job, JobState, now
from chatplate.db.models import ProposalState as State
from chatplate.hub.checkpoint import GENERATION_CONFIG, Checkpoint, open_on_hub
from chatplate.hub.client import hub_api
from chatplate.services import bot_controls, leases, proposals
from chatplate.services.pull_request_text import describe, farewell
from chatplate_workers.bot import policy
from chatplate_workers.bot.errand import Errand

FIRST_LOOK_SECONDS = 10
RAREST_LOOK_SECONDS = 6 * 3600


def seconds_to_next_look(errand: Errand) -> float:
    """Most are answered soon or never, so each look waits a tenth of the pull request's age."""
    age = now() - (errand.proposal.sent_at or errand.proposal.created_at)
    return min(max(age.total_seconds() / 10, FIRST_LOOK_SECONDS), RAREST_LOOK_SECONDS)


def follow(errand: Errand) -> None:
    assert errand.proposal.number
    # In this order, or our own template, merged between the two reads, would look like someone else's.
    head = errand.open_head()
    ours = policy.details(head.name, errand.proposal.number)
    errand.heed_opt_out(ours)
    if ours.status in (State.MERGED, State.CLOSED):
        errand.move(ours.status, note="")
    elif not errand.proposal.sent_at or _is_taken_over(ours):
        _wait(errand, State.OPEN, "The bot leaves it alone: someone else has opened or edited it.")
    elif reason := _reason_to_close(errand, head):
        _close(errand, ours, reason)
    elif _is_out_of_date(errand, head):
        note = "The repository has changed. It is being verified again."
        if recheck := errand.verify_again():
            _wait(errand, errand.state, note, checked_commit=head.revision, recheck_id=recheck.id)
        else:
            errand.move(errand.state, note=note, after=FIRST_LOOK_SECONDS * 6)
    elif errand.state == State.APPROVED and not errand.proposal.recheck_id:
        _update(errand, head, ours)
    else:
        note = errand.proposal.note if errand.state != State.OPEN or errand.proposal.recheck_id else ""
        _wait(errand, errand.state, note, checked_commit=head.revision)


def _wait(errand: Errand, state: str, note: str, **values: object) -> None:
    errand.move(state, note=note, after=seconds_to_next_look(errand), attempts=0, **values)


def _is_taken_over(ours: DiscussionWithDetails) -> bool:
    authors = {event.author for event in ours.events if isinstance(event, DiscussionCommit)}
    return bool(authors - {ours.author, "deleted"})  # the client's word for an event with no author


def _reason_to_close(errand: Errand, head: Checkpoint) -> str | None:
    proposal = errand.proposal
    if errand.state in (State.SKIPPED, State.REJECTED):
        return proposal.note or "The checkpoint has changed, and the bot's operator did not approve an update."
    if head.revision != (proposal.checked_commit or errand.commit) and policy.has_template(head):
        return proposals.HAS_TEMPLATE
    if _failure_of_recheck(errand) not in (None, *leases.BAD_LUCK):
        return "The checkpoint has changed, and could not be verified again."
    return errand.objection()


def _failure_of_recheck(errand: Errand) -> str | None:
    with errand.store.read() as session:
        recheck = session.get(Job, errand.proposal.recheck_id) if errand.proposal.recheck_id else None
    return recheck.error_code if recheck and recheck.state == JobState.FAILED else None


def _is_out_of_date(errand: Errand, head: Checkpoint) -> bool:
    proposal = errand.proposal
    if head.revision == (proposal.checked_commit or errand.commit):
        return _failure_of_recheck(errand) in leases.BAD_LUCK
    return bool(proposal.recheck_id) or not policy.is_same_model(head, errand.commit)


def _may_write(errand: Errand) -> bool:
    with errand.store.read() as session:
        return errand.registry.settings.bot_mode != "dry-run" and not bot_controls.is_paused(session)


def _close(errand: Errand, ours: DiscussionWithDetails, reason: str) -> None:
    if not _may_write(errand):
        _wait(errand, State.REJECTED if errand.state == State.REJECTED else State.SKIPPED, reason)
        return
    with hub_api(ours.repo_id) as api:
        api.change_discussion_status(ours.repo_id, ours.num, "closed", comment=farewell(reason))
    errand.move(State.CLOSED, note=f"The bot closed it. {reason}")


def _update(errand: Errand, head: Checkpoint, ours: DiscussionWithDetails) -> None:
    """Each step is left out when it has been done, so a lost reply does no harm."""
    with errand.store.read() as session:
        has_opted_out = bot_controls.opt_out_of(session, errand.repo_id)
    if has_opted_out or policy.card_opts_out(head):
        _close(errand, ours, "The checkpoint has changed, and its owner has asked to hear no more from the bot.")
        return
    if errand.awaits_approval() or errand.awaits_verifier():
        return
    if not _may_write(errand):
        _wait(errand, State.APPROVED, bot_controls.PAUSED)
        return
    files = errand.verified_files(head)
    assert files, "follow has seen that the model is the same"
    ref = f"refs/pr/{ours.num}"
    branch = open_on_hub(head.name, ref, head.cache)
    wanted = {GENERATION_CONFIG: _content(head, GENERATION_CONFIG), **files}  # which undoes a stop that we had added
    changes = [
        CommitOperationDelete(path) if content is None else CommitOperationAdd(path, content)
        for path, content in wanted.items()
        if content != _content(branch, path)
    ]
    comment = describe(errand.proposal, errand.registry.settings)
    said = [event.content.strip() for event in ours.events if isinstance(event, DiscussionComment)]
    with hub_api(head.name) as api:
        if changes:
            message = "Update the chat template"
            api.create_commit(head.name, changes, commit_message=message, revision=ref, parent_commit=branch.revision)
        if comment.strip() not in said:
            api.comment_discussion(head.name, ours.num, comment)
    _wait(errand, State.OPEN, "", checked_commit=head.revision)


def _content(checkpoint: Checkpoint, file: str) -> bytes | None:
    return checkpoint.path(file).read_bytes() if file in checkpoint.files else None
