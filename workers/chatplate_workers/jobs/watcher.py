"""Runs a job in a process of its own, and ends that when the job is cancelled or passes a limit.

A crash, a leak or a broken CUDA context then ends with the job, and Celery's time limit cannot be caught by a loader.
"""

import importlib
import signal
import time
from contextlib import suppress
from ctypes import c_bool

import psutil
from billiard.context import ForkProcess
from celery.exceptions import SoftTimeLimitExceeded
from sqlalchemy.exc import OperationalError

from chatplate.errors import ChatplateError
from chatplate.services import leases
from chatplate.services.registry import Registry
from chatplate_workers.jobs import runner
from chatplate_workers.slot import Slot

WATCH_SECONDS = 0.25
RENEW_SECONDS = 2


def preload() -> None:
    """Imports torch once for all jobs on the CPU. With a GPU each job does it, since CUDA does not survive a fork."""
    importlib.import_module("chatplate_workers.jobs.preload")


def run_attempt(registry: Registry, slot: Slot, lease: leases.Lease, stopping: c_bool) -> None:
    """Runs one attempt in a child process. Afterwards the job has ended, or is queued again."""
    registry.store.engine.dispose()  # a connection must not cross a fork
    process = ForkProcess(target=runner.main, args=(registry, slot, lease), daemon=True)
    failure = None
    try:
        process.start()
        failure = _watch(registry, lease, process, stopping)
    except SoftTimeLimitExceeded:
        seconds = registry.settings.job_time_limit
        message = f"The job ran for over {seconds:g} s. Raise CHATPLATE_JOB_TIME_LIMIT, or use a GPU."
        failure = ChatplateError(message, code="time_limit")
    finally:
        _kill(process)
        with registry.store.write() as session:
            # Each does nothing to a job that has ended.
            if failure is None:
                leases.hand_back(session, lease)
            else:
                leases.fail(session, lease, failure)


def _watch(registry: Registry, lease: leases.Lease, process: ForkProcess, stopping: c_bool) -> ChatplateError | None:
    limit, renewed = registry.settings.memory_limit, time.monotonic()
    while True:
        process.join(WATCH_SECONDS)  # type: ignore[arg-type]
        if stopping.value:
            return None
        if process.exitcode is not None:
            return _explain_exit(process.exitcode)
        memory = psutil.Process(process.pid).memory_info()
        if limit and memory.rss - memory.shared > limit:  # less mapped files
            message = "The job passed CHATPLATE_MEMORY_LIMIT. Use a worker with more memory."
            return ChatplateError(message, code="out_of_memory")
        if time.monotonic() - renewed > RENEW_SECONDS:
            renewed = time.monotonic()
            with suppress(OperationalError), registry.store.write() as session:
                if not leases.update_held(session, lease):
                    return None


def _explain_exit(code: int) -> ChatplateError | None:
    if code in (0, -signal.SIGTERM):
        return None
    if code == -signal.SIGKILL:
        message = "The job was killed, most likely for lack of memory. Use a worker with more."
        return ChatplateError(message, code="out_of_memory")
    how = f"of {signal.strsignal(-code)}" if code < 0 else f"with status {code}"
    return ChatplateError(f"The job's process died {how}. See the worker's log.", code="crashed")


def _kill(process: ForkProcess) -> None:
    if process.is_alive():
        top = psutil.Process(process.pid)
        for one in [*top.children(recursive=True), top]:
            with suppress(psutil.NoSuchProcess):
                one.kill()
    if process.pid:
        process.join()
