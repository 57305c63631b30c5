"""The hub worker's work: the proposal that is due, or else a webhook's hint."""

import logging
import threading

from chatplate.db.models import ProposalState as State
from chatplate.errors import ChatplateError, RateLimitError, UnavailableError
from chatplate.hub.cache import scratch_cache
from chatplate.services import proposals, scans
from chatplate.services.registry import Registry
from chatplate_workers.bot import follower, scan, sender
from chatplate_workers.bot.errand import Errand

MAX_ATTEMPTS = 10
LONGEST_BACK_OFF_SECONDS = 600

logger = logging.getLogger(__name__)


class Courier:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def do_next(self, stopping: threading.Event) -> bool:
        with self._registry.store.write() as session:
            proposal_id = proposals.claim_next(session)
            hint = None if proposal_id else scans.claim_hint(session)
        if proposal_id:
            tend(self._registry, proposal_id)
        elif hint:
            try:
                scan.look_at(self._registry, hint[0])
            except (UnavailableError, RateLimitError):
                return True  # the hint comes due again
            with self._registry.store.write() as session:
                scans.finish_hint(session, *hint)
        return bool(proposal_id or hint)


def tend(registry: Registry, proposal_id: int) -> None:
    with scratch_cache() as cache:
        errand = Errand(registry, proposal_id, cache)
        try:
            if errand.state in (State.SENDING, State.UNCONFIRMED):
                sender.find_lost(errand)
            elif errand.proposal.number and errand.state not in (State.MERGED, State.CLOSED):
                follower.follow(errand)
            elif errand.state == State.APPROVED:
                sender.send(errand)
        except ChatplateError as error:
            _try_later(errand, error)
        except Exception:
            logger.exception("Proposal failed", extra={"proposal": proposal_id})
            _try_later(errand, UnavailableError("The hub worker failed. The cause is in its log."))


def _try_later(errand: Errand, error: ChatplateError) -> None:
    attempts, state = errand.proposal.attempts + 1, errand.state
    is_outage = isinstance(error, UnavailableError | RateLimitError)
    wait = max(min(2 ** min(attempts, 20), LONGEST_BACK_OFF_SECONDS), getattr(error, "retry_after", 0))
    note = str(error)
    if errand.proposal.number:  # a pull request is never given up
        wait = wait if is_outage else max(follower.seconds_to_next_look(errand), LONGEST_BACK_OFF_SECONDS)
        note = errand.proposal.note if state in (State.SKIPPED, State.REJECTED) else note  # its reason for closing
    elif attempts >= MAX_ATTEMPTS or not is_outage:
        state = State.FAILED if state == State.APPROVED else State.UNCONFIRMED
        wait = follower.RAREST_LOOK_SECONDS
    errand.move(state, note=note, attempts=attempts, after=wait)
