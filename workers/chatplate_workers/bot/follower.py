"""Follows a pull request until it is merged, and updates or closes it when its checkpoint changes."""

from contextlib import suppress

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    DiscussionComment,
    DiscussionCommit,
    DiscussionStatusChange,
    DiscussionWithDetails,
)

from chatplate.db.models import Job, JobState, Proposal, now
from chatplate.db.models import ProposalState as State
from chatplate.errors import ChatplateError, NotFoundError
from chatplate.hub.checkpoint import GENERATION_CONFIG, Checkpoint, open_on_hub
from chatplate.hub.client import hub_api
from chatplate.hub.edit import hashes_of
from chatplate.services import bot_controls, leases, proposals
from chatplate.services.pull_request_text import closing_comment, describe, with_number
from chatplate_workers.bot import policy
from chatplate_workers.bot.task import ProposalTask

FIRST_LOOK_SECONDS = 10
RAREST_LOOK_SECONDS = 6 * 3600
CLOSED_BY_BOT = "The bot closed it."


def seconds_to_next_look(task: ProposalTask) -> float:
    """The polling interval: a tenth of the pull request's age, since most are answered soon or never."""
    age = now() - (task.proposal.sent_at or task.proposal.created_at)
    return min(max(age.total_seconds() / 10, FIRST_LOOK_SECONDS), RAREST_LOOK_SECONDS)


def follow(task: ProposalTask) -> None:
    assert task.proposal.number
    # In this order, or our own template, merged between the two reads, would look like someone else's.
    try:
        head = task.open_head()
    except NotFoundError:
        _wait(task, State.CLOSED, "Its repository has been deleted, or has turned private.")
        return
    if (ours := policy.find_ours(head.name, task.proposal.number)) is None:
        _wait(task, State.CLOSED, "It has been deleted on the Hub.")
        return
    task.record_opt_out(ours)
    if ours.url != task.proposal.url:  # after a rename
        task.move(task.state, url=ours.url, after=proposals.LEASE.seconds)
    if ours.status == "merged":
        task.move(State.MERGED, note="")
    elif ours.status == "closed":
        _wait(task, State.CLOSED, task.proposal.note if task.proposal.note.startswith(CLOSED_BY_BOT) else "")
    elif not task.proposal.sent_at or _was_changed_by_others(ours):
        _wait(task, State.OPEN, "The bot leaves it alone: someone else has opened, edited or reopened it.")
    else:
        if task.state == State.CLOSED:
            _resume(task, head, ours)
        _update_or_close(task, head, ours)


def _resume(task: ProposalTask, head: Checkpoint, ours: DiscussionWithDetails) -> None:
    """Handles a reopened pull request. If it was closed before an update reached it, a person decides on that."""
    branch = open_on_hub(head.name, f"refs/pr/{ours.num}", head.cache)
    offered = {file: _content(branch, file) or b"" for file in task.proposal.hashes}
    is_current = hashes_of(offered) == task.proposal.hashes
    state, note = (State.OPEN, "") if is_current else (State.PENDING, "It was reopened, and lacks the latest update.")
    task.move(state, note=note, checked_commit=None, recheck_id=None, after=proposals.LEASE.seconds)


def _update_or_close(task: ProposalTask, head: Checkpoint, ours: DiscussionWithDetails) -> None:
    if reason := _reason_to_close(task, head):
        _close(task, ours, reason)
    elif _is_out_of_date(task, head):
        note = "The repository has changed. It is being verified again."
        if head.name.lower() != task.repo_id.lower():  # a new verdict would go to that name's own proposal
            _close(task, ours, "The checkpoint has changed, and has another name now.")
        elif recheck := task.verify_again():
            _wait(task, task.state, note, checked_commit=head.revision, recheck_id=recheck.id)
        else:
            task.move(task.state, note=note, after=FIRST_LOOK_SECONDS * 6)
    elif task.state == State.APPROVED and not task.proposal.recheck_id:
        _update(task, head, ours)
    else:
        note = task.proposal.note if task.state != State.OPEN or task.proposal.recheck_id else ""
        _wait(task, task.state, note, checked_commit=head.revision)
        with suppress(ChatplateError):  # the next look makes up for it
            number_description(task, ours)


def number_description(task: ProposalTask, ours: DiscussionWithDetails) -> None:
    """Puts the pull request's number in its description, and keeps that text."""
    first = next((event for event in ours.events if isinstance(event, DiscussionComment)), None)
    if first is None or first.author != ours.author or first.hidden:
        return
    if (text := with_number(first.content, ours.num)) != first.content:
        if not _may_write(task):
            return
        with hub_api(ours.repo_id) as api:
            api.edit_discussion_comment(ours.repo_id, ours.num, first.id, text)
    sent = with_number(task.proposal.sent_description or text, ours.num)
    if sent != task.proposal.sent_description:
        with task.store.write() as session:
            session.get_one(Proposal, task.proposal.id).sent_description = sent


def _wait(task: ProposalTask, state: str, note: str, **values: object) -> None:
    task.move(state, note=note, after=seconds_to_next_look(task), attempts=0, **values)


def _was_changed_by_others(ours: DiscussionWithDetails) -> bool:
    """Whether someone has added a commit to it, or has reopened it after the bot closed it."""
    authors = {event.author for event in ours.events if isinstance(event, DiscussionCommit)}
    was_closed_by_bot = any(
        isinstance(one, DiscussionStatusChange) and one.author == ours.author for one in ours.events
    )
    return was_closed_by_bot or bool(authors - {ours.author, "deleted"})  # the client's word for no author


def _reason_to_close(task: ProposalTask, head: Checkpoint) -> str | None:
    proposal = task.proposal
    if task.state in (State.SKIPPED, State.REJECTED):
        return proposal.note or "The checkpoint has changed, and the bot's operator did not approve an update."
    if head.revision != (proposal.checked_commit or task.commit) and policy.has_template(head):
        return proposals.HAS_TEMPLATE
    if _failure_of_recheck(task) not in (None, *leases.TRANSIENT_ERRORS):
        return "The checkpoint has changed, and could not be verified again."
    return task.reason_not_to_send()


def _failure_of_recheck(task: ProposalTask) -> str | None:
    with task.store.read() as session:
        recheck = session.get(Job, task.proposal.recheck_id) if task.proposal.recheck_id else None
    return recheck.error_code if recheck and recheck.state == JobState.FAILED else None


def _is_out_of_date(task: ProposalTask, head: Checkpoint) -> bool:
    proposal = task.proposal
    if head.revision == (proposal.checked_commit or task.commit):
        return _failure_of_recheck(task) in leases.TRANSIENT_ERRORS
    return bool(proposal.recheck_id) or not policy.is_same_model(head, task.commit)


def _may_write(task: ProposalTask) -> bool:
    with task.store.read() as session:
        return task.registry.settings.bot_mode != "dry-run" and not bot_controls.is_paused(session)


def _close(task: ProposalTask, ours: DiscussionWithDetails, reason: str) -> None:
    if not _may_write(task):
        _wait(task, State.REJECTED if task.state == State.REJECTED else State.SKIPPED, reason)
        return
    with hub_api(ours.repo_id) as api:
        api.change_discussion_status(ours.repo_id, ours.num, "closed", comment=closing_comment(reason))
    _wait(task, State.CLOSED, f"{CLOSED_BY_BOT} {reason}")


def _update(task: ProposalTask, head: Checkpoint, ours: DiscussionWithDetails) -> None:
    """Commits an approved update, and comments on it. Steps that are done are skipped, so a retry does no harm."""
    with task.store.read() as session:
        has_opted_out = bot_controls.opt_out_of(session, task.repo_id)
    if has_opted_out or policy.card_opts_out(head):
        _close(task, ours, "The checkpoint has changed, and its owner has asked to hear no more from the bot.")
        return
    if task.awaits_approval() or task.awaits_verifier():
        return
    if not _may_write(task):
        _wait(task, State.APPROVED, bot_controls.PAUSED)
        return
    files = task.verified_files(head)
    assert files, "_update_or_close has seen that the model is the same"
    ref = f"refs/pr/{ours.num}"
    branch = open_on_hub(head.name, ref, head.cache)
    wanted = {GENERATION_CONFIG: _content(head, GENERATION_CONFIG), **files}  # which undoes a stop that we had added
    changes = [
        CommitOperationDelete(path) if content is None else CommitOperationAdd(path, content)
        for path, content in wanted.items()
        if content != _content(branch, path)
    ]
    comment = describe(task.proposal, task.registry.settings)
    said = [event.content.strip() for event in ours.events if isinstance(event, DiscussionComment)]
    with hub_api(head.name) as api:
        if changes:
            message = "Update the chat template"
            api.create_commit(head.name, changes, commit_message=message, revision=ref, parent_commit=branch.revision)
        if comment.strip() not in said:
            api.comment_discussion(head.name, ours.num, comment)
    _wait(task, State.OPEN, "", checked_commit=head.revision, sent_comment=comment)


def _content(checkpoint: Checkpoint, file: str) -> bytes | None:
    return checkpoint.path(file).read_bytes() if file in checkpoint.files else None
