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
from chatplate.errors import ForbiddenError, NotFoundError, UnauthorizedError, UnavailableError
from chatplate.hub.checkpoint import Checkpoint
from chatplate.hub.client import hub_api
from chatplate.services import bot_controls, proposals
from chatplate.services.pull_request_text import TITLE, describe
from chatplate_workers.bot import policy
from chatplate_workers.bot.errand import Errand
from chatplate_workers.bot.follower import FIRST_LOOK_SECONDS

CAPPED_SECONDS = 600
EARLIER_PULL_REQUESTS = 20  # of one owner, read for an opt-out before the next is sent


def find_lost(errand: Errand) -> None:
    if not _adopt(errand, policy.pull_requests(errand.repo_id)):
        raise UnavailableError("The Hub's reply was lost, and no pull request has shown up.")


def send(errand: Errand) -> None:
    if errand.awaits_approval() or errand.awaits_verifier() or _is_held_back(errand):
        return
    head = errand.open_head()
    listed = policy.pull_requests(head.name)
    if _adopt(errand, listed):
        return
    _read_earlier_answers(errand)
    if head.name.lower() != errand.repo_id.lower():
        errand.move(State.SKIPPED, note=f"The repository is now {head.name}. Verify it under that name.")
    elif objection := errand.objection() or policy.objection(head, listed):
        errand.move(State.SKIPPED, note=objection)
    elif (files := errand.verified_files(head)) is None:
        note = "The repository has changed since it was verified. It is being verified again."
        errand.move(State.SKIPPED if errand.verify_again() else State.APPROVED, note=note, after=FIRST_LOOK_SECONDS)
    else:
        _open(errand, head, listed, files)


def _is_held_back(errand: Errand) -> bool:
    """What can be known without asking the Hub."""
    with errand.store.read() as session:
        wait = bot_controls.reason_to_wait(session, errand.registry.settings, errand.repo_id)
    if wait:
        errand.move(State.APPROVED, note=wait, after=0 if wait == bot_controls.PAUSED else CAPPED_SECONDS)
    return bool(wait)


def _read_earlier_answers(errand: Errand) -> None:
    """An owner may opt out under a pull request that is closed, and that we no longer follow."""
    with errand.store.read() as session:
        earlier = proposals.sent_to(session, bot_controls.owner_of(errand.repo_id), EARLIER_PULL_REQUESTS)
    for proposal in earlier:
        assert proposal.number
        with suppress(NotFoundError, ForbiddenError):
            errand.heed_opt_out(policy.details(proposal.model.hub_id, proposal.number))


def _open(errand: Errand, head: Checkpoint, listed: list[Discussion], files: dict[str, bytes]) -> None:
    if not get_token():
        raise UnauthorizedError("The hub worker has no Hub token. Set HF_TOKEN, then approve this again.")
    additions = [CommitOperationAdd(path, content) for path, content in files.items()]
    with hub_api(head.name) as api:
        api.preupload_lfs_files(head.name, additions, create_pr=True, free_memory=False)  # it can still fail safely
        # The reads above may have waited out an outage. If anything has moved since, all of them are done again.
        if errand.open_head().revision != head.revision or policy.pull_requests(head.name) != listed:
            errand.move(State.APPROVED, after=1)
            return
        description = describe(errand.proposal, errand.registry.settings)
        if not _begin_sending(errand):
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
                errand.move(State.APPROVED, sent_at=errand.proposal.sent_at, after=proposals.LEASE.seconds)
            raise
    if commit.pr_url:
        errand.move(State.OPEN, url=commit.pr_url, number=commit.pr_num, note="", attempts=0, after=FIRST_LOOK_SECONDS)
    else:
        errand.move(State.SKIPPED, note=proposals.HAS_TEMPLATE, sent_at=None)


def _begin_sending(errand: Errand) -> bool:
    with errand.store.write() as session:
        bot_controls.lock(session)
        proposal = session.get_one(Proposal, errand.proposal.id)
        if proposals.objection(session, proposal, []) or bot_controls.reason_to_wait(
            session, errand.registry.settings, errand.repo_id
        ):
            errand.move_in(session, State.APPROVED)  # the next visit says why
            return False
        return errand.move_in(session, State.SENDING, note="", attempts=0, sent_at=now(), after=proposals.LEASE.seconds)


def _adopt(errand: Errand, listed: list[Discussion]) -> bool:
    """The follower takes it from here. With no `sent_at` it is another bot's, and is only watched."""
    if found := policy.ours_among(listed):
        state = State.OPEN if found.status == "draft" else State(found.status)
        errand.move(state, url=found.url, number=found.num, note="", attempts=0)
    return found is not None
