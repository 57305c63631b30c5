"""Chooses a proposal's next step, and decides what follows when that fails."""

import logging
from typing import NamedTuple

from chatplate.db.models import ProposalState as State
from chatplate.errors import ChatplateError, RateLimitError, UnavailableError
from chatplate.hub.cache import scratch_files
from chatplate.hub.client import TRY_LATER
from chatplate.services import proposals
from chatplate.services.leases import LONGEST_BACK_OFF_SECONDS
from chatplate.services.registry import Registry
from chatplate_workers.bot import follower, sender
from chatplate_workers.bot.task import ProposalTask

MAX_TRIES = 150  # through an outage: about a day

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    state: str
    error: ChatplateError | None = None
    retry_after: int | None = None  # seconds; None when the error calls for no retry


def handle(registry: Registry, proposal_id: int) -> Outcome:
    """Takes a proposal's next step, and records a failure in its row."""
    with scratch_files() as cache:
        task = ProposalTask(registry, proposal_id, cache)
        try:
            _step(task)
            return Outcome(task.state)
        except ChatplateError as error:
            failure = error
        except Exception:
            logger.exception("Proposal failed", extra={"proposal": proposal_id})
            failure = UnavailableError("The hub worker failed. The cause is in its log.")
        wait = _record_failure(task, failure)
        # A plain error, since Celery pickles it.
        return Outcome(task.state, ChatplateError(str(failure), code=failure.code), wait)


def _step(task: ProposalTask) -> None:
    if proposals.is_outcome_unknown(task.proposal):
        sender.find_unconfirmed(task)
    if task.proposal.number:
        if task.state != State.MERGED:
            follower.follow(task)
    elif task.state == State.APPROVED:
        sender.send(task)


def _record_failure(task: ProposalTask, error: ChatplateError) -> int | None:
    """Stores a failure, and returns the seconds until a retry, or None when there is to be none."""
    proposal, cause = task.proposal, str(error).removesuffix(TRY_LATER)
    is_outage = isinstance(error, UnavailableError | RateLimitError)
    attempts = proposal.attempts + 1
    wait = max(min(2 ** min(attempts, 20), LONGEST_BACK_OFF_SECONDS), getattr(error, "retry_after", 0))
    if proposals.is_outcome_unknown(proposal):
        sender.look_later(task, cause)
        return None
    if proposal.number:  # a pull request is never given up
        wait = wait if is_outage else max(int(follower.seconds_to_next_look(task)), LONGEST_BACK_OFF_SECONDS)
    elif not is_outage or (attempts >= MAX_TRIES and error.code != "download_limit"):
        task.move(State.FAILED, note=cause, attempts=attempts)
        return None
    task.move(task.state, hub_error=cause, attempts=attempts, after=wait)
    return wait if is_outage else None
