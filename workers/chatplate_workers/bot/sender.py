"""Takes one proposal to the Hub, at most once.

The commit call has no idempotency key, and its reply can be lost. So the proposal is marked `sending` before
the call, and from then on the bot only looks for the pull request.
"""

from contextlib import suppress

import httpx2
from huggingface_hub import CommitOperationAdd, Discussion, get_token
from huggingface_hub.errors import HfHubHTTPError

from chatplate.db.models import Proposal, now
from chatplate.db.models import ProposalState as State
from chatplate.errors import ChatplateError, ForbiddenError, NotFoundError, UnauthorizedError
from chatplate.hub.checkpoint import Checkpoint
from chatplate.hub.client import hub_api
from chatplate.services import bot_controls, proposals
from chatplate.services.pull_request_text import TITLE, describe
from chatplate_workers.bot import follower, policy
from chatplate_workers.bot.follower import FIRST_LOOK_SECONDS
from chatplate_workers.bot.task import ProposalTask

CAPPED_SECONDS = 600
EARLIER_PULL_REQUESTS = 20  # of one owner, read for an opt-out before the next is sent


def find_unconfirmed(task: ProposalTask) -> None:
    if not _adopt(task, policy.pull_requests(task.repo_id)):
        look_later(task)


def look_later(task: ProposalTask, error: str | None = None) -> None:
    """Schedules another look for a pull request that may exist. It keeps the first error: the commit call's."""
    proposal = task.proposal
    assert proposal.sent_at
    left = (proposal.sent_at + proposals.LOOK_FOR - now()).total_seconds()
    state = State.UNCONFIRMED if task.state == State.SENDING and left <= 0 else task.state
    wait = min(2 ** min(proposal.attempts + 1, 6), left) if left > 0 else follower.seconds_to_next_look(task)
    task.move(state, hub_error=proposal.hub_error or error, attempts=proposal.attempts + 1, after=wait)


def send(task: ProposalTask) -> None:
    if task.awaits_approval() or task.awaits_verifier() or _is_held_back(task):
        return
    head = task.open_head()
    listed = policy.pull_requests(head.name)
    if _adopt(task, listed):
        return
    _read_opt_outs(task)
    if head.name.lower() != task.repo_id.lower():
        task.move(State.SKIPPED, note=f"The repository is now {head.name}. Verify it under that name.")
    elif reason := task.reason_not_to_send() or policy.reason_not_to_send(head, listed):
        task.move(State.SKIPPED, note=reason)
    elif (files := task.verified_files(head)) is None:
        note = "The repository has changed since it was verified. It is being verified again."
        if recheck := task.verify_again():
            task.move(State.SKIPPED, note=note, recheck_id=recheck.id)
        else:
            task.move(State.APPROVED, note=note, after=FIRST_LOOK_SECONDS)
    else:
        _open(task, head, listed, files)


def _is_held_back(task: ProposalTask) -> bool:
    """Whether the pause switch or a cap holds the proposal back. If so, it is rescheduled."""
    with task.store.read() as session:
        wait = bot_controls.reason_to_wait(session, task.registry.settings, task.repo_id)
    if wait:
        task.move(State.APPROVED, note=wait, after=0 if wait == bot_controls.PAUSED else CAPPED_SECONDS)
    return bool(wait)


def _read_opt_outs(task: ProposalTask) -> None:
    """Reads the owner's earlier pull requests, merged ones too, for a comment that opts out."""
    with task.store.read() as session:
        earlier = proposals.sent_to(session, bot_controls.owner_of(task.repo_id), EARLIER_PULL_REQUESTS)
    for proposal in earlier:
        assert proposal.number
        with suppress(NotFoundError, ForbiddenError):
            task.record_opt_out(policy.details(proposal.model.hub_id, proposal.number))


def _open(task: ProposalTask, head: Checkpoint, listed: list[Discussion], files: dict[str, bytes]) -> None:
    if not get_token():
        raise UnauthorizedError("The hub worker has no Hub token. Set HF_TOKEN, then approve this again.")
    additions = [CommitOperationAdd(path, content) for path, content in files.items()]
    with hub_api(head.name) as api:
        api.preupload_lfs_files(head.name, additions, create_pr=True, free_memory=False)  # it can still fail safely
        # The reads above may have waited out an outage. If anything has moved since, all of them are done again.
        if task.open_head().revision != head.revision or policy.pull_requests(head.name) != listed:
            task.move(State.APPROVED, after=1)
            return
        description = describe(task.proposal, task.registry.settings)
        before = {column: getattr(task.proposal, column) for column in ("sent_at", "attempts", "sent_description")}
        if not _begin_sending(task, description):
            return
        try:
            commit = api.create_commit(
                head.name,
                additions,
                commit_message=TITLE,
                commit_description=description,
                create_pr=True,
                parent_commit=head.revision,
            )
        except (HfHubHTTPError, httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            # Only a plain refusal, or a call that never left, proves that no pull request was made.
            status = error.response.status_code if isinstance(error, HfHubHTTPError) else 400
            if 400 <= status < 500 and status != 408:
                task.move(State.APPROVED, after=proposals.LEASE.seconds, **before)
            raise
    if commit.pr_url and commit.pr_num:
        opened = {"url": commit.pr_url, "number": commit.pr_num, "note": "", "attempts": 0}
        if task.move(State.OPEN, after=FIRST_LOOK_SECONDS, **opened):
            with suppress(ChatplateError):  # the first look makes up for it
                follower.number_description(task, policy.details(head.name, commit.pr_num))
    else:
        task.move(State.SKIPPED, note=proposals.HAS_TEMPLATE, sent_at=None, sent_description=None)


def _begin_sending(task: ProposalTask, description: str) -> bool:
    with task.store.write() as session:
        bot_controls.lock(session)
        proposal = session.get_one(Proposal, task.proposal.id)
        if proposals.reason_not_to_send(session, proposal, []) or bot_controls.reason_to_wait(
            session, task.registry.settings, task.repo_id
        ):
            task.move_in(session, State.APPROVED)  # the next task says why
            return False
        sent = {"note": "", "attempts": 0, "sent_at": now(), "sent_description": description}
        return task.move_in(session, State.SENDING, after=proposals.LEASE.seconds, **sent)


def _adopt(task: ProposalTask, listed: list[Discussion]) -> bool:
    """Records a pull request of ours that exists already. With no `sent_at` it is another bot's, and only watched."""
    if found := policy.ours_among(listed):
        state, note = State.OPEN if found.status == "draft" else State(found.status), ""
        if state == State.OPEN and task.state in (State.REJECTED, State.SKIPPED):  # so that it is closed
            state, note = State(task.state), task.proposal.note or "The bot's operator has withdrawn it."
        task.move(state, url=found.url, number=found.num, note=note, attempts=0)
    return found is not None
