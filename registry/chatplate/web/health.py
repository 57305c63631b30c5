"""Probes and metrics, at the root."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from flask import Blueprint, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest
from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import InstrumentedAttribute

from chatplate.db.models import Job, JobState, now
from chatplate.services import bot_controls, jobs, lookups, proposals, workers
from chatplate.services.queue import QUEUES
from chatplate.web.context import registry, session, signed_in

routes = Blueprint("health", __name__)


@routes.get("/healthz")
def alive() -> dict[str, str]:
    return {"status": "ok"}


@routes.get("/readyz")
def ready() -> dict[str, str]:
    session().execute(select(1))
    return {"status": "ok"}


@routes.get("/metrics")
def metrics() -> Response:
    """Prometheus metrics, from the store so that all web processes agree. Private checkpoints need a token."""
    collected, store = CollectorRegistry(), session()
    # A job that waits is no more than a request until the Hub has said what its checkpoint is.
    counted = jobs.visible(signed_in=signed_in()) | (Job.restricted.is_(None) & Job.state.in_(jobs.ACTIVE))

    def gauge(name: str, meaning: str, value: float) -> None:
        Gauge(f"chatplate_{name}", meaning, registry=collected).set(value)

    def labelled(name: str, meaning: str, label: str, values: Mapping[Any, int]) -> None:
        metric = Gauge(f"chatplate_{name}", meaning, [label], registry=collected)
        for key, value in values.items():
            metric.labels(key).set(value)

    def jobs_by(column: InstrumentedAttribute[Any], *filters: ColumnElement[bool]) -> dict[Any, int]:
        return dict(store.execute(select(column, func.count()).where(counted, *filters).group_by(column)).all())

    alive_by_queue = Counter(dict.fromkeys(QUEUES.values(), 0))
    alive_by_queue.update(worker.queue for worker in workers.alive(store))
    failures = jobs_by(Job.error_code, Job.state == JobState.FAILED)
    labelled("jobs", "Jobs in each state.", "state", dict.fromkeys(JobState, 0) | jobs_by(Job.state))
    labelled("failed_jobs", "Failed jobs, by their error's code.", "code", failures)
    labelled("proposals", "Proposals in each state.", "state", proposals.counts(store, signed_in=signed_in()))
    labelled("checkpoints", "Public checkpoints with each verdict.", "verdict", lookups.coverage(store))
    labelled("workers", "Workers that are alive.", "queue", alive_by_queue)

    bot = bot_controls.status(store, registry().settings, signed_in=signed_in())
    oldest = store.scalar(select(func.min(Job.created_at)).where(counted, Job.state == JobState.QUEUED))
    waited = max((now() - oldest).total_seconds(), 0) if oldest else 0
    gauge("oldest_queued_job_seconds", "How long the oldest job has waited.", waited)
    gauge("bot_paused", "1 while the bot is paused.", bot.paused)
    gauge("pull_requests_sent_today", "Pull requests sent in the last 24 hours.", bot.sent_today)
    return Response(generate_latest(collected), content_type=CONTENT_TYPE_LATEST)
