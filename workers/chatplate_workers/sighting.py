"""Looks at a repository's default branch, and tells the store what was seen."""

from chatplate.db.store import Store
from chatplate.errors import NotFoundError
from chatplate.hub.cache import Downloads
from chatplate.hub.checkpoint import Checkpoint, open_on_hub
from chatplate.services.verifications import note_sighting


def open_head(store: Store, hub_id: str, cache: Downloads, *, add_if_new: bool = True) -> Checkpoint:
    try:
        head = open_on_hub(hub_id, cache=cache)
    except NotFoundError:  # which is also how a private one looks from outside
        with store.write() as session:
            note_sighting(session, hub_id, restricted=True)
        raise
    with store.write() as session:
        note_sighting(session, head.name, restricted=head.restricted, head=head.revision, add_if_new=add_if_new)
    return head
