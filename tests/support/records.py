"""Puts a finished verification in the store through the real services, without running a model."""

from chatplate.chat.catalogue import find_template
from chatplate.report import Report, Sample
from chatplate.services import jobs, proposals, verifications
from chatplate.services.paging import Cursor
from chatplate.services.registry import Registry

COMMIT = "a" * 40


def in_mode(registry, mode):
    return Registry(registry.settings.model_copy(update={"bot_mode": mode}))


def record(
    registry, model="Owner/Model", *, commit=COMMIT, head=None, ref=None, restricted=False, ships=None, **fields
):
    job = jobs.submit(registry, model, revision=ref)
    with registry.store.write() as session:
        lease = jobs.claim(session, job.id)
        verifications.note_sighting(session, model, restricted=restricted, head=head or commit)
    defaults = {"verdict": "verified", "reasons": ["Because."], "verifier_version": 1}
    if fields.get("verdict", "verified") == "verified":
        defaults |= {"template": find_template("chatml"), "template_origin": "catalogue", "stop_tokens": ["<|im_end|>"]}
        defaults["samples"] = [Sample(prompt="Hi", reply="Hello", stopped=True)]
    report = Report(model=model, revision=commit, **defaults | fields)
    verifications.record(
        registry, lease, verifications.Inspection(model, commit, head or commit, restricted, ships), report
    )
    return job


def all_proposals(registry):
    with registry.store.read() as session:
        return proposals.newest(session, Cursor(), signed_in=True).items
