"""Probes and metrics, at the root."""

from flask import Blueprint, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest
from sqlalchemy import func, select

from chatplate.db.models import Job, JobState, Proposal, ProposalState
from chatplate.web.context import session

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
    """From the store, so that every web process gives the same."""
    collected = CollectorRegistry()
    for name, column, states in (("jobs", Job.state, JobState), ("proposals", Proposal.state, ProposalState)):
        gauge = Gauge(f"chatplate_{name}", f"The number of {name} in each state.", ["state"], registry=collected)
        counts = dict(session().execute(select(column, func.count()).group_by(column)).all())
        for state in states:
            gauge.labels(state).set(counts.get(state, 0))
    return Response(generate_latest(collected), content_type=CONTENT_TYPE_LATEST)
