"""The workers that are alive, by their heartbeats."""

from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from chatplate.db.models import Worker, now
from chatplate.db.store import lock_or_create
from chatplate.services.queue import memory_class

ALIVE_FOR = timedelta(seconds=20)
AWAITED_FOR = timedelta(minutes=10)  # a job waits this long for a large worker that is restarting
KEPT_FOR = timedelta(days=1)


def heartbeat(session: Session, name: str, queue: str, device: str, memory_bytes: int) -> None:
    facts = {"queue": queue, "device": device, "memory_bytes": memory_bytes, "seen_at": now()}
    row = lock_or_create(session, Worker, {"name": name}, **facts)
    for column, value in facts.items():
        setattr(row, column, value)


def forget_old(session: Session) -> None:
    session.execute(delete(Worker).where(Worker.seen_at < now() - KEPT_FOR))


def alive(session: Session) -> Sequence[Worker]:
    return session.scalars(select(Worker).where(Worker.seen_at > now() - ALIVE_FOR).order_by(Worker.name)).all()


def any_alive(session: Session, queue: str) -> bool:
    return any(worker.queue == queue for worker in alive(session))


def most_memory(session: Session) -> int:
    return session.scalar(select(func.max(Worker.memory_bytes)).where(Worker.seen_at > now() - AWAITED_FOR)) or 0


def has_larger(session: Session, memory_bytes: int) -> bool:
    """Whether a worker of a larger memory class has been seen lately."""
    return memory_class(most_memory(session)) > memory_class(memory_bytes)
