"""A Celery worker for one queue.

A message only wakes it. What it does next comes from the store, so work keeps its order and finds a worker with
enough memory on every broker, and a message that is lost or doubled changes nothing.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Protocol

from celery import signals

from chatplate.services import leases, queue, workers
from chatplate.services.registry import Registry
from chatplate_workers.probes import Pulse
from chatplate_workers.seat import Seat

POLL_SECONDS = 2
BEAT_SECONDS = 3
TIDY_SECONDS = 3600
STOP_SECONDS = 2
RESTART_SECONDS = 10

logger = logging.getLogger(__name__)


class Work(Protocol):
    def do_next(self, stopping: threading.Event) -> bool:
        """False when nothing is due."""


def run_worker(registry: Registry, seat: Seat, work: Work, pulse: Pulse) -> None:
    woken, stopping = threading.Event(), threading.Event()
    app = registry.celery
    app.conf.update(worker_redirect_stdouts=False, worker_cancel_long_running_tasks_on_connection_loss=True)
    queue.prepare_embedded(app, registry.settings)

    def wake(_row_id: str | int) -> None:
        woken.set()

    def keep_working() -> None:
        while not stopping.is_set():
            woken.clear()
            if not _surviving(lambda: work.do_next(stopping)):
                woken.wait(POLL_SECONDS)

    for task in queue.QUEUES:
        app.task(name=task, shared=False)(wake)
    signals.setup_logging.connect(lambda **_: None, weak=False)  # or Celery would replace our log's format
    signals.worker_shutting_down.connect(lambda **_: stopping.set(), weak=False)

    with registry.store.write() as session:
        workers.beat(session, seat.name, seat.queue, seat.device, seat.memory_bytes)
        leases.sweep(session, restarted=seat.name)
    working = threading.Thread(target=keep_working, daemon=True)
    working.start()
    threading.Thread(target=_keep_house, args=(registry, seat, pulse), daemon=True).start()
    logger.info("Worker ready", extra={"worker": seat.name, "device": seat.device, "memory_bytes": seat.memory_bytes})
    quiet = dict.fromkeys(("quiet", "without_gossip", "without_mingle", "without_heartbeat"), True)
    try:
        # Celery gives up on some of a broker's errors. The work does not depend on it, so it just starts again.
        while not stopping.is_set():
            app.Worker(hostname=seat.name, queues=[seat.queue], pool_cls="solo", concurrency=1, **quiet).start()
            stopping.wait(RESTART_SECONDS)
    finally:
        stopping.set()
        woken.set()
        working.join(STOP_SECONDS)
        if working.is_alive():  # in a call to the Hub, whose threads would hold up the exit. Its lease brings it back
            os._exit(0)


def _keep_house(registry: Registry, seat: Seat, pulse: Pulse) -> None:
    def beat() -> bool:
        with registry.store.write() as session:
            workers.beat(session, seat.name, seat.queue, seat.device, seat.memory_bytes)
            if lost := leases.sweep(session):
                logger.warning("Took back jobs whose worker died", extra={"count": lost})
        return True

    def tidy() -> bool:
        with registry.store.write() as session:
            workers.forget_old(session)
        queue.prune_embedded(registry.settings)
        return True

    tidied = -float("inf")
    while True:
        pulse.beat()
        time.sleep(BEAT_SECONDS)
        _surviving(beat)
        if time.monotonic() - tidied > TIDY_SECONDS:
            tidied = time.monotonic()
            _surviving(tidy)


def _surviving(step: Callable[[], bool]) -> bool:
    """The store may be restarting, and a worker outlasts that."""
    try:
        return step()
    except Exception:
        logger.exception("A step failed, and will run again")
        return False
