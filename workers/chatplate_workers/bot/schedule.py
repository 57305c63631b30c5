"""Runs the scans of CHATPLATE_SCAN, each again some hours after it last came to its end."""

import logging
import time
from collections.abc import Sequence
from datetime import timedelta

from chatplate.db.models import now
from chatplate.errors import ChatplateError
from chatplate.services import scans
from chatplate.services.registry import Registry
from chatplate_workers.bot.listing import Query
from chatplate_workers.bot.scan import Scan
from chatplate_workers.probes import Pulse

LOOK_SECONDS = 5
REST_SECONDS = 600  # after an outage, or when the queue is full

logger = logging.getLogger(__name__)


def keep_scanning(registry: Registry, queries: Sequence[Query], pulse: Pulse) -> None:
    resting_until = dict.fromkeys(queries, 0.0)
    while True:
        for query in queries:
            if time.monotonic() >= resting_until[query] and not scan_if_due(registry, query, pulse):
                resting_until[query] = time.monotonic() + REST_SECONDS
        pulse.beat()
        time.sleep(LOOK_SECONDS)


def scan_if_due(registry: Registry, query: Query, pulse: Pulse) -> bool:
    """False when it had to stop short. The time comes from the store, so a restart does not scan anew."""
    scan = Scan(registry, query, on_step=pulse.beat)
    try:
        with registry.store.read() as session:
            saved = scans.progress(session, query.name)
        due = now() - timedelta(hours=registry.settings.scan_hours)
        if saved and not saved.next_url and saved.finished_at and saved.finished_at > due:
            return True
        ending = scan.run()
    except ChatplateError as error:
        logger.warning("Scan stopped", extra={"scan": query.name, "cause": str(error)})
        return False
    except Exception:
        logger.exception("Scan failed", extra={"scan": query.name})
        return False
    logger.info("Scan ended", extra={"scan": query.name, "ending": ending, **scan.outcomes})
    return ending == "finished"
