"""Sends a task for each row that is due and has no message: lost ones, follow-ups, and a scan's next jobs."""

from collections import defaultdict

from sqlalchemy import select
from sqlalchemy.orm import Session

from chatplate.db.models import Job, JobState, now
from chatplate.services import jobs, leases, proposals, queue, scans, workers
from chatplate.services.registry import Registry

BATCH = 200
BACKGROUND_BATCH = 10  # at least. The rest of a scan's jobs stay in the table, where a later scan's can pass them

Message = tuple[str, str | int, queue.Route]  # the task, and the row's id


def sweep(registry: Registry) -> int:
    """Sends the tasks, and returns how many. No broker lists its messages, so only empty queues are filled."""
    with registry.store.write() as session:
        leases.reclaim(session)
        workers.forget_old(session)
    due: dict[str, list[Message]] = defaultdict(list)
    with registry.store.read() as session:
        for message in [*_jobs(session), *_hub_work(session)]:
            due[message[2].queue].append(message)
    missing = [message for name in due if not queue.length(registry.celery, name) for message in due[name]]
    for task, row_id, route in missing:
        queue.send(registry.celery, task, row_id, **route._asdict())
    return len(missing)


def _jobs(session: Session) -> list[Message]:
    waiting = select(Job.id, Job.place, Job.memory_bytes).where(Job.state == JobState.QUEUED, Job.due_at <= now())
    waiting = waiting.order_by(Job.place, Job.created_at)
    unsized, background = waiting.where(Job.memory_bytes == 0), max(BACKGROUND_BATCH, 2 * len(workers.alive(session)))
    batches = (
        unsized.where(Job.place == jobs.REQUESTED_PLACE).limit(BATCH),
        unsized.where(Job.place > jobs.REQUESTED_PLACE).limit(background),
        waiting.where(Job.memory_bytes > 0).limit(BATCH),
    )
    most_memory = workers.most_memory(session)
    return [
        (queue.VERIFY_TASK, job_id, jobs.route(place, memory_bytes, most_memory))
        for batch in batches
        for job_id, place, memory_bytes in session.execute(batch)
    ]


def _hub_work(session: Session) -> list[Message]:
    route = queue.Route("hub", queue.BACKGROUND)  # behind an approval, and behind "look now"
    return [
        *((queue.PROPOSE_TASK, proposal_id, route) for proposal_id in proposals.due(session, BATCH)),
        *((queue.HINT_TASK, key, route) for key in scans.due_hints(session, BATCH)),
    ]
