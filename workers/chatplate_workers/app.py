"""Runs a Celery worker with one pool process, and Celery's beat beside it."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from ctypes import c_bool
from datetime import UTC, datetime, timedelta
from typing import Any

from celery import beat, signals
from celery.worker import WorkController, state
from celery.worker.consumer import Consumer

from chatplate.db.forks import no_fork
from chatplate.errors import UnavailableError
from chatplate.services import leases, queue, workers
from chatplate.services.registry import Registry
from chatplate.settings import Settings
from chatplate_workers.bot.listing import ScanQuery
from chatplate_workers.jobs.watcher import preload
from chatplate_workers.probes import Liveness
from chatplate_workers.slot import Slot
from chatplate_workers.tasks import WorkerTask

HEARTBEAT_SECONDS = 5
SWEEP_SECONDS = 3
VISIBILITY_SECONDS = 30
SCAN_SECONDS = 300  # between looks at whether a scan is due
HUB_TASK_SECONDS = 1800
HARD_LIMIT_SECONDS = 60  # after the soft limit
STOP_SECONDS = 3

logger = logging.getLogger(__name__)


class ReconnectingConsumer(Consumer):
    """Connects again after any error, where Celery does so only after a lost connection.

    A broker that restarts or fails over raises others too. Dropping messages loses nothing: a sweep sends them again.
    """

    def start(self) -> None:
        self.connection_errors = (Exception,)
        super().start()


def run_worker(registry: Registry, slot: Slot, liveness: Liveness) -> None:
    """Runs the worker until SIGTERM or Ctrl-C."""
    app, settings = registry.celery, registry.settings
    WorkerTask.registry, WorkerTask.slot, WorkerTask.stopping = registry, slot, multiprocessing.RawValue(c_bool)
    limits = dict.fromkeys((queue.PROPOSE_TASK, queue.HINT_TASK, queue.VISIBILITY_TASK), float(HUB_TASK_SECONDS))
    app.conf.update(
        beat_schedule=schedule(settings, slot.queue),
        task_annotations={
            task: {"soft_time_limit": seconds, "time_limit": seconds + HARD_LIMIT_SECONDS}
            for task, seconds in (limits | {queue.VERIFY_TASK: settings.job_time_limit}).items()
        },
        worker_proc_alive_timeout=600,  # it imports torch first
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    signals.setup_logging.connect(lambda **_: None, weak=False)  # or Celery would replace our log's format
    if slot.queue == "gpu" and not slot.gpus:
        signals.worker_process_init.connect(lambda **_: preload(), weak=False)

    def on_ready(_consumer: object) -> None:
        # Every worker has a beat, so none depends on another. A periodic task that runs twice does no harm.
        threading.Thread(target=beat.Service(app, scheduler_cls=beat.Scheduler).start, daemon=True).start()
        logger.info("Worker ready", extra={"worker": slot.name, "device": slot.device, "queues": queues})

    queues = queue.queues_of(slot.queue, slot.memory_bytes)
    with registry.store.write() as session:
        leases.reclaim(session, restarted=slot.name)
    _send_heartbeat(registry, slot)
    threading.Thread(target=_keep_sending_heartbeats, args=(registry, slot, liveness), daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    controller = WorkController(
        app,
        hostname=slot.name,
        queues=queues,
        pool_cls="prefork",
        consumer_cls=ReconnectingConsumer,
        concurrency=1,
        ready_callback=on_ready,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=not settings.broker_url,
    )
    controller.start()
    if controller.exitcode:
        raise UnavailableError("The worker has stopped on an error. The cause is in its log.")


def schedule(settings: Settings, role: str) -> dict[str, dict[str, Any]]:
    """Beat's entries for a worker in this role."""

    def every(seconds: float, task: str, *arguments: object) -> dict[str, Any]:
        # It first runs at once. A run that a busy worker does not reach before the next is dropped.
        started = datetime.now(UTC) - timedelta(seconds=seconds)
        options = {"expires": max(seconds, 10)}
        return {"task": task, "args": arguments, "schedule": seconds, "last_run_at": started, "options": options}

    entries = {"sweep": every(SWEEP_SECONDS, queue.SWEEP_TASK)}
    if role == "hub":
        seconds = max(min(VISIBILITY_SECONDS, settings.visibility_hours * 3600), 1)
        entries["visibility"] = every(seconds, queue.VISIBILITY_TASK)
    for query in ScanQuery.parse_all(settings.scan or "") if role == queue.SCAN_QUEUE else []:
        seconds = max(min(SCAN_SECONDS, settings.scan_hours * 3600), 1)
        entries[f"scan {query.name}"] = every(seconds, queue.SCAN_TASK, query.author, query.search)
    return entries


def _stop(*_: object) -> None:
    """The signal handler. A verification hands its job back; any other task is cut short, and runs again later."""
    WorkerTask.stopping.value = True
    state.should_stop = 0  # type: ignore[assignment]
    timer = threading.Timer(STOP_SECONDS, os._exit, [0])
    timer.daemon = True
    timer.start()


def _send_heartbeat(registry: Registry, slot: Slot) -> None:
    with no_fork:
        try:
            with registry.store.write() as session:
                workers.heartbeat(session, slot.name, slot.queue, slot.device, slot.memory_bytes)
        finally:
            registry.store.engine.dispose()


def _keep_sending_heartbeats(registry: Registry, slot: Slot, liveness: Liveness) -> None:
    while True:
        liveness.renew()
        time.sleep(HEARTBEAT_SECONDS)
        try:
            _send_heartbeat(registry, slot)
        except Exception:  # the store may be restarting, and a worker outlasts that
            logger.exception("A heartbeat failed")
