"""Opens repositories on the Hub, and records their head, name and visibility in the store."""

import logging
from datetime import timedelta

from chatplate.db.store import Store
from chatplate.errors import ChatplateError, NotFoundError, UnavailableError
from chatplate.hub.cache import Downloads
from chatplate.hub.checkpoint import Checkpoint, open_on_hub
from chatplate.hub.client import seconds_until_allowed
from chatplate.services import hub_state
from chatplate.services.registry import Registry

CHECKS_AT_A_TIME = 50

logger = logging.getLogger(__name__)


def open_head(store: Store, hub_id: str, cache: Downloads, *, add_if_new: bool = True) -> Checkpoint:
    """Opens a repository at its default branch, and records its head and visibility in the store."""
    head = _open(store, hub_id, cache)
    with store.write() as session:
        hub_state.note_repository(
            session, head.name, restricted=head.restricted, head=head.revision, add_if_new=add_if_new
        )
    return head


def _open(store: Store, hub_id: str, cache: Downloads | None = None) -> Checkpoint:
    try:
        head = open_on_hub(hub_id, cache=cache)
    except ChatplateError as error:
        if error.code in ("repository_not_found", "gated"):  # the first is also how a private one looks from outside
            with store.write() as session:
                hub_state.note_repository(session, hub_id, restricted=True)
        raise
    if head.name.lower() != hub_id.lower():
        with store.write() as session:
            hub_state.note_rename(session, hub_id, head.name, restricted=head.restricted)
    return head


def check_visibility(registry: Registry) -> int:
    """Hides the checkpoints that have turned private or gated, or are gone, and shows those that are public again.

    Returns how many it asked about. It leaves their heads alone, since it queues nothing for a new one.
    """
    period = timedelta(hours=registry.settings.visibility_hours)
    for count in range(CHECKS_AT_A_TIME):
        with registry.store.write() as session:
            hub_id = None if seconds_until_allowed() else hub_state.claim_check(session, period)
        if hub_id is None:
            return count
        try:
            head = _open(registry.store, hub_id)
        except NotFoundError:
            continue
        except Exception as error:  # a card's metadata can make huggingface_hub raise anything
            logger.warning("A visibility check failed", extra={"model": hub_id, "cause": str(error)})
            if isinstance(error, UnavailableError):
                return count
            continue
        with registry.store.write() as session:
            hub_state.note_repository(session, head.name, restricted=head.restricted, add_if_new=False)
    return CHECKS_AT_A_TIME
