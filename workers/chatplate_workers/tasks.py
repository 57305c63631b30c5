"""The Celery tasks. Each first claims its row, so a message that is doubled or early does nothing."""

import logging
import time
from ctypes import c_bool
from typing import Any, ClassVar

from celery import Task, shared_task
from prometheus_client import Counter, Histogram

from chatplate.db.models import Job, JobState, now
from chatplate.errors import ChatplateError
from chatplate.services import jobs, leases, proposals, queue, sweep, workers
from chatplate.services.registry import Registry
from chatplate_workers import hub_sync
from chatplate_workers.bot import dispatcher, scan
from chatplate_workers.bot.listing import ScanQuery
from chatplate_workers.jobs import watcher
from chatplate_workers.slot import Slot

NOTHING_TO_DO = "nothing to do"
_ENDED = Counter("chatplate_worker_jobs", "Attempts that this worker has ended.", ["state", "code"])
_SECONDS = Histogram("chatplate_worker_job_seconds", "How long they took.", buckets=[2**power for power in range(14)])

logger = logging.getLogger(__name__)


class WorkerTask(Task[Any, Any]):
    """The base of all tasks. The worker sets its attributes before it forks its pool."""

    registry: ClassVar[Registry]
    slot: ClassVar[Slot]
    stopping: ClassVar[c_bool]  # in memory that the pool shares

    max_retries = None  # the rows hold the retry budgets, which must outlast a lost message
    throws = (ChatplateError,)


@shared_task(name=queue.VERIFY_TASK, base=WorkerTask, bind=True)
def verify(task: WorkerTask, job_id: str) -> str:
    """Runs one attempt of a job, and returns the state that it has reached."""
    registry, slot = task.registry, task.slot
    with registry.store.write() as session:
        lease = leases.claim(session, job_id, slot.name, slot.memory_bytes)
    if lease is None:
        return NOTHING_TO_DO
    started = time.monotonic()
    logger.info("Job started", extra={"job": job_id, "attempt": lease.attempt})
    watcher.run_attempt(registry, slot, lease, task.stopping)
    with registry.store.read() as session:
        job = session.get_one(Job, job_id)
        route = jobs.route(job.place, job.memory_bytes, workers.most_memory(session))
    _ENDED.labels(job.state, job.error_code or "").inc()
    _SECONDS.observe(seconds := time.monotonic() - started)
    facts = {"job": job.id, "model": job.model, "state": job.state, "code": job.error_code}
    logger.info("Job ended", extra=facts | {"seconds": round(seconds, 1)})
    error = ChatplateError(job.error, code=job.error_code) if job.error else None
    if job.state == JobState.QUEUED:
        raise task.retry(exc=error, countdown=max((job.due_at - now()).total_seconds(), 0), **route._asdict())
    if job.state == JobState.FAILED and error:
        raise error
    return job.state


@shared_task(name=queue.PROPOSE_TASK, base=WorkerTask, bind=True)
def propose(task: WorkerTask, proposal_id: int) -> str:
    """Takes a proposal's next step: sends it, looks for its pull request, or follows that."""
    with task.registry.store.write() as session:
        if not proposals.claim(session, proposal_id):
            return NOTHING_TO_DO
    state, error, retry_after = dispatcher.handle(task.registry, proposal_id)
    if retry_after is not None:
        raise task.retry(exc=error, countdown=retry_after)
    if error:
        raise error
    return state


@shared_task(name=queue.HINT_TASK, base=WorkerTask, bind=True)
def follow_hint(task: WorkerTask, key: str) -> str:
    """Looks at a repository of which a webhook has reported a change."""
    return scan.follow_hint(task.registry, key) or NOTHING_TO_DO


@shared_task(name=queue.VISIBILITY_TASK, base=WorkerTask, bind=True)
def check_visibility(task: WorkerTask) -> int:
    return hub_sync.check_visibility(task.registry)


@shared_task(name=queue.SCAN_TASK, base=WorkerTask, bind=True)
def scan_if_due(task: WorkerTask, author: str | None, search: str | None) -> str:
    return scan.run_if_due(task.registry, ScanQuery(author, search)) or NOTHING_TO_DO


@shared_task(name=queue.SWEEP_TASK, base=WorkerTask, bind=True)
def send_overdue(task: WorkerTask) -> int:
    return sweep.sweep(task.registry)
