"""Puts a finished verification in the store through the real services, without running a model."""

from contextlib import suppress

from huggingface_hub import constants

from chatplate.chat.catalogue import find_template
from chatplate.errors import NotFoundError
from chatplate.hub.checkpoint import Checkpoint, open_on_hub
from chatplate.hub.edit import edited_files, record_of
from chatplate.report import VERIFIER_VERSION, Report, Sample
from chatplate.services import jobs, leases, proposals, verifications
from chatplate.services.paging import Cursor
from chatplate.services.registry import Registry
from chatplate_workers.jobs.runner import run_job
from chatplate_workers.seat import Seat

COMMIT = "a" * 40


def in_mode(registry, mode, **settings):
    return Registry(registry.settings.model_copy(update={"bot_mode": mode, **settings}))


def record(
    registry, model="Owner/Model", *, commit=COMMIT, head=None, ref=None, restricted=False, ships=None, **fields
):
    job = jobs.submit(registry, model, revision=ref, **fields.pop("asked", {}))
    with registry.store.write() as session:
        lease = leases.claim(session, job.id, "test")
        verifications.note_sighting(session, model, restricted=restricted, head=head or commit)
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
    """The real job, in this process."""
    with registry.store.write() as session:
        lease = leases.claim(session, job.id, "test")
    run_job(registry, Seat("test", "gpu", registry.settings.in_home("seat"), memory_bytes=memory_bytes), lease)
    with registry.store.read() as session:
        finished = jobs.get(session, job.id, signed_in=True)
        return finished, finished.verification and finished.verification.report


def write(registry, action, *arguments, **options):
    with registry.store.write() as session:
        return action(session, *arguments, **options)


def all_proposals(registry):
    with registry.store.read() as session:
        return proposals.newest(session, Cursor(), signed_in=True).items
