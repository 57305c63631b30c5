"""Takes a job, starts its process, and ends that when the job is cancelled or passes a limit."""

import logging
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.process import BaseProcess

import psutil
from prometheus_client import Counter, Histogram
from sqlalchemy.exc import OperationalError

from chatplate.db.models import Job
from chatplate.errors import ChatplateError
from chatplate.services import leases
from chatplate.services.registry import Registry
from chatplate_workers.jobs import runner
from chatplate_workers.seat import Seat

WATCH_SECONDS = 0.25
RENEW_SECONDS = 2
MAX_SOCKET_FOLDER_BYTES = 70  # forking needs a socket in the temporary folder, and a socket's path is short
_ENDED = Counter("chatplate_worker_jobs", "Attempts that this worker has ended.", ["state", "code"])
_SECONDS = Histogram("chatplate_worker_job_seconds", "How long they took.", buckets=[2**power for power in range(14)])

logger = logging.getLogger(__name__)


class JobWatcher:
    def __init__(self, registry: Registry, seat: Seat) -> None:
        self._registry, self._seat = registry, seat
        # Importing torch takes longer than a small job, so on the CPU jobs are forked from a process that has done it.
        # CUDA does not survive a fork, and an import can touch it.
        can_fork = not seat.gpus and len(os.fsencode(tempfile.gettempdir())) <= MAX_SOCKET_FOLDER_BYTES
        self._start = _FORKS.Process if can_fork else multiprocessing.get_context("spawn").Process

    def do_next(self, stopping: threading.Event) -> bool:
        with self._registry.store.write() as session:
            lease = leases.claim_next(session, self._seat.name, self._seat.memory_bytes)
        if lease is None:
            return False
        started = time.monotonic()
        logger.info("Job started", extra={"job": lease.job_id, "attempt": lease.attempt})
        failure = self._run(lease, stopping)
        with self._registry.store.write() as session:
            # Each does nothing to a job that has ended.
            if failure is None:
                leases.hand_back(session, lease)
            else:
                leases.fail(session, lease, failure)
            job = session.get_one(Job, lease.job_id)
        _ENDED.labels(job.state, job.error_code or "").inc()
        _SECONDS.observe(seconds := time.monotonic() - started)
        facts = {"job": job.id, "model": job.model, "state": job.state, "code": job.error_code}
        logger.info("Job ended", extra=facts | {"seconds": round(seconds, 1)})
        return True

    def _run(self, lease: leases.Lease, stopping: threading.Event) -> ChatplateError | None:
        process = self._start(target=runner.main, args=(self._registry.settings, self._seat, lease), daemon=True)
        is_lost, is_over = threading.Event(), threading.Event()
        threading.Thread(target=self._renew, args=(lease, is_lost, is_over), daemon=True).start()
        try:
            process.start()
            deadline = time.monotonic() + self._registry.settings.job_time_limit
            while not (stopping.is_set() or is_lost.is_set()):
                process.join(WATCH_SECONDS)
                if process.exitcode is not None:
                    return None if stopping.is_set() else _explain_exit(process.exitcode)
                if failure := self._passed_limit(process, deadline):
                    return failure
            return None
        finally:
            is_over.set()
            if process.pid:
                _kill(process)

    def _renew(self, lease: leases.Lease, is_lost: threading.Event, is_over: threading.Event) -> None:
        while not is_over.wait(RENEW_SECONDS):
            with suppress(OperationalError), self._registry.store.write() as session:
                if not leases.update_held(session, lease):
                    is_lost.set()

    def _passed_limit(self, process: BaseProcess, deadline: float) -> ChatplateError | None:
        settings = self._registry.settings
        if time.monotonic() > deadline:
            return ChatplateError(
                f"The job ran for over {settings.job_time_limit:g} s. Raise CHATPLATE_JOB_TIME_LIMIT, or use a GPU.",
                code="time_limit",
            )
        with suppress(psutil.NoSuchProcess):
            memory = psutil.Process(process.pid).memory_info()
            if settings.memory_limit and memory.rss - memory.shared > settings.memory_limit:  # less mapped files
                return ChatplateError(
                    "The job passed CHATPLATE_MEMORY_LIMIT. Use a worker with more memory.", code="out_of_memory"
                )
        return None


_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["chatplate_workers.jobs.preload"])


def _explain_exit(code: int) -> ChatplateError | None:
    if code in (0, -signal.SIGTERM):
        return None
    if code == -signal.SIGKILL:
        message = "The job was killed, most likely for lack of memory. Use a worker with more."
        return ChatplateError(message, code="out_of_memory")
    how = f"of {signal.strsignal(-code)}" if code < 0 else f"with status {code}"
    return ChatplateError(f"The job's process died {how}. See the worker's log.", code="crashed")


def _kill(process: BaseProcess) -> None:
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True) if process.is_alive() else []:
            child.kill()
    process.kill()
    process.join()
    process.close()
