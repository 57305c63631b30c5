"""Runs one verification job under a lease, and records how it ended."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded
from sqlalchemy.exc import OperationalError

from chatplate.db.models import Job
from chatplate.errors import ChatplateError, NotFoundError
from chatplate.hub.checkpoint import Checkpoint, open_on_hub
from chatplate.services import jobs, verifications
from chatplate.services.publishing import published_candidates, yanked_templates
from chatplate.services.registry import Registry
from chatplate.tools.schemas import parse_tools
from chatplate_workers.verify import pipeline
from chatplate_workers.verify.clues import Options

logger = logging.getLogger(__name__)


def run_job(registry: Registry, job_id: str) -> None:
    with registry.store.write() as session:
        lease = jobs.claim(session, job_id)
    if lease is None:
        return
    try:
        with _heartbeat(registry, lease):
            _verify(registry, lease)
        return
    except ChatplateError as error:
        failure = error
    except SoftTimeLimitExceeded:
        failure = ChatplateError("The job ran out of time. Use a faster worker.", code="time_limit")
    except Exception:
        logger.exception("Job %s failed", job_id)
        failure = ChatplateError("The worker failed. The cause is in its log.", code="internal_error")
    with registry.store.write() as session:
        jobs.fail(session, lease, failure)


def _verify(registry: Registry, lease: jobs.Lease) -> None:
    with registry.store.read() as session:
        job = session.get_one(Job, lease.job_id)
        template = job.template_version.template() if job.template_version else None
        tools = parse_tools(json.loads(job.tool_set_version.source)) if job.tool_set_version else None
        published, yanked = published_candidates(session), yanked_templates(session)

    def progress(step: str, fraction: float) -> None:
        _update(registry, lease, step=step, progress=fraction)

    checkpoint, head = _open(registry, lease, job)
    assert checkpoint.revision
    assert head.revision
    shipped = pipeline.readable_template(checkpoint)
    options = Options(base=job.base, tools=tools, published=published, yanked=yanked, progress=progress)
    if template or (shipped and not job.ignore_template):
        report = pipeline.verify(checkpoint, template, options)
    else:
        report = pipeline.infer(checkpoint, options, ignore_template=True)
    inspection = verifications.Inspection(
        checkpoint.name, checkpoint.revision, head.revision, checkpoint.restricted, shipped
    )
    verifications.record(registry, lease, inspection, report)


def _open(registry: Registry, lease: jobs.Lease, job: Job) -> tuple[Checkpoint, Checkpoint]:
    """At the job's revision, and at the default branch."""
    try:
        checkpoint = open_on_hub(job.model, job.revision)
        head = open_on_hub(job.model) if job.revision else checkpoint
    except NotFoundError as error:
        if error.code == "repository_not_found":  # which is also how a private one looks from outside
            with registry.store.write() as session:
                verifications.note_sighting(session, job.model, restricted=True)
        raise
    with registry.store.write() as session:
        verifications.note_sighting(session, checkpoint.name, restricted=checkpoint.restricted, head=head.revision)
        jobs.update_held(session, lease, restricted=checkpoint.restricted)
    return checkpoint, head


def _update(registry: Registry, lease: jobs.Lease, **values: Any) -> None:
    with registry.store.write() as session:
        jobs.update_held(session, lease, **values)


@contextmanager
def _heartbeat(registry: Registry, lease: jobs.Lease) -> Iterator[None]:
    finished = threading.Event()

    def beat() -> None:
        while not finished.wait(jobs.LEASE.total_seconds() / 5):
            try:
                _update(registry, lease)
            except OperationalError:
                logger.warning("The store missed a heartbeat of job %s", lease.job_id)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
