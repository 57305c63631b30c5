"""Puts a finished verification in the store through the real services, without running a model."""

from contextlib import suppress

from huggingface_hub import constants
from sqlalchemy import select

from chatplate.chat.catalogue import find_template
from chatplate.db.models import Job, now
from chatplate.errors import NotFoundError
from chatplate.hub.checkpoint import Checkpoint, open_on_hub
from chatplate.hub.edit import edited_files, record_of
from chatplate.report import VERIFIER_VERSION, Report, Sample
from chatplate.services import hub_state, jobs, leases, proposals, verifications
from chatplate.services.paging import Cursor
from chatplate.services.registry import Registry
from chatplate_workers.bot.dispatcher import handle
from chatplate_workers.jobs.runner import run_job
from chatplate_workers.slot import Slot

COMMIT = "a" * 40


def in_mode(registry, mode, **settings):
    return Registry(registry.settings.model_copy(update={"bot_mode": mode, **settings}))


def record(
    registry, model="Owner/Model", *, commit=COMMIT, head=None, ref=None, restricted=False, ships=None, **fields
):
    job = jobs.submit(registry, model, revision=ref, **fields.pop("asked", {}))
    with registry.store.write() as session:
        lease = leases.claim(session, job.id, "test")
        hub_state.note_repository(session, model, restricted=restricted, head=head or commit)
    defaults = {"verdict": "verified", "reasons": ["Because."], "verifier_version": VERIFIER_VERSION}
    if fields.get("verdict", "verified") == "verified":
        defaults |= {"template": find_template("chatml"), "template_origin": "catalogue", "stop_tokens": ["<|im_end|>"]}
        defaults["samples"] = [Sample(prompt="Hi", reply="Hello", stopped=True)]
    report = Report(model=model, revision=commit, **defaults | fields)
    verifications.record(
        registry,
        lease,
        verifications.Inspection(model, commit, head or commit, restricted, ships),
        report,
        _edit(report),
    )
    return job


def _edit(report):
    """Of the files on the stand-in Hub, or else of a bare tokenizer."""
    if report.template is None:
        return None
    checkpoint = Checkpoint(report.model, frozenset({"tokenizer.json"}))
    if constants.ENDPOINT.startswith("http://127.0.0.1"):
        with suppress(NotFoundError):
            checkpoint = open_on_hub(report.model, report.revision)
    return record_of(checkpoint, edited_files(checkpoint, report))


def run(registry, job, memory_bytes=2**40):
    """The real job, in this process, without its wait."""
    with registry.store.write() as session:
        session.get_one(Job, job.id).due_at = now()
    with registry.store.write() as session:
        lease = leases.claim(session, job.id, "test")
    run_job(registry, Slot("test", "gpu", registry.settings.in_home("slot"), memory_bytes=memory_bytes), lease)
    with registry.store.read() as session:
        finished = jobs.get(session, job.id, signed_in=True)
        return finished, finished.verification and finished.verification.report


def claim_next(registry, worker="test", memory_bytes=None):
    """The first job in the queue's order that this worker may take."""
    with registry.store.write() as session:
        for job_id in session.scalars(
            select(Job.id).filter_by(state="queued").order_by(Job.place, Job.created_at)
        ).all():
            if lease := leases.claim(session, job_id, worker, memory_bytes):
                return lease
    return None


def work_off_proposals(registry):
    """As the hub worker's tasks would, until nothing is due."""
    while due := write(registry, proposals.due, 100):
        for proposal_id in due:
            if write(registry, proposals.claim, proposal_id):
                handle(registry, proposal_id)


def write(registry, action, *arguments, **options):
    with registry.store.write() as session:
        return action(session, *arguments, **options)


def all_proposals(registry):
    with registry.store.read() as session:
        return proposals.newest(session, Cursor(), signed_in=True).items
