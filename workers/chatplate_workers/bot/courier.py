"""The hub worker's work: the proposal that is due, or else a webhook's hint."""

import logging
import threading
from contextlib import suppress

from chatplate.db.models import ProposalState as State
from chatplate.errors import ChatplateError, RateLimitError, UnavailableError
from chatplate.hub.cache import scratch_files
from chatplate.services import proposals, scans
from chatplate.services.registry import Registry
from chatplate_workers.bot import follower, scan, sender
from chatplate_workers.bot.errand import Errand

MAX_LOOKS = 10  # for a pull request whose reply was lost: about half an hour
MAX_TRIES = 150  # through an outage: about a day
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
            with suppress(UnavailableError, RateLimitError):  # the next scan makes up for it
                if scan.look_at(self._registry, hint[0]) == "running":
                    return True  # the hint comes due again
            with self._registry.store.write() as session:
                scans.finish_hint(session, *hint)
        return bool(proposal_id or hint)


def tend(registry: Registry, proposal_id: int) -> None:
    with scratch_files() as cache:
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
    state = errand.state
    attempts = errand.proposal.attempts + 1 if state == errand.proposal.state else 1
    is_outage = isinstance(error, UnavailableError | RateLimitError)
    wait = max(min(2 ** min(attempts, 20), LONGEST_BACK_OFF_SECONDS), getattr(error, "retry_after", 0))
    note = str(error)
    if errand.proposal.number:  # a pull request is never given up
        wait = wait if is_outage else max(follower.seconds_to_next_look(errand), LONGEST_BACK_OFF_SECONDS)
        note = errand.proposal.note if state in (State.SKIPPED, State.REJECTED) else note  # its reason for closing
    elif attempts >= (MAX_TRIES if state == State.APPROVED else MAX_LOOKS) or not is_outage:
        state = State.FAILED if state == State.APPROVED else State.UNCONFIRMED
        wait = follower.RAREST_LOOK_SECONDS
    errand.move(state, note=note, attempts=attempts, after=wait)
