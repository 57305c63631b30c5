"""Records a finished verification, with all that follows from it, in one transaction."""

from dataclasses import dataclass

from sqlalchemy.orm import Session

from chatplate.chat.template import sha256_of
from chatplate.db.models import Job, JobState, Model, Revision, Verification, now
from chatplate.db.store import lock_or_create
from chatplate.hub.edit import EditRecord
from chatplate.report import Report
from chatplate.services import audit, jobs, leases, lookups, proposals, queue
from chatplate.services.facts import facts_of
from chatplate.services.hub_state import find_or_add, note_repository
from chatplate.services.registry import Registry
from chatplate.services.versions import TEMPLATES


@dataclass(frozen=True)
class Inspection:
    """The verified checkpoint's identity and visibility, as the job read them from the Hub."""

    hub_id: str
    commit: str
    head: str
    restricted: bool
    shipped_template: str | None
    quantized_from: str | None = None


def record(
    registry: Registry, lease: leases.Lease, inspection: Inspection, report: Report, edit: EditRecord | None = None
) -> None:
    """Stores a job's verdict. `edit` is what a pull request would change, for a template that the checkpoint lacks."""
    faults = facts_of(registry.store, report.template.source).errors if report.template else []
    with registry.store.write() as session:
        # The checkpoint before the job, as in `note_repository`, so that neither waits on the other.
        # Others may have looked at the Hub since this job did, so it does not put back what it saw.
        model = find_or_add(session, inspection.hub_id, restricted=inspection.restricted, head=inspection.head)
        done = {"state": JobState.DONE, "progress": 1.0, "step": "", "error": None, "error_code": None}
        if not leases.update_held(session, lease, **done):
            return
        verification = _add(session, model, session.get_one(Job, lease.job_id), inspection, report)
        to_send = proposals.follow_verification(session, verification, edit, faults, registry.settings.bot_mode)
    if to_send:
        queue.send(registry.celery, queue.PROPOSE_TASK, to_send.id)


def record_local(
    registry: Registry,
    inspection: Inspection,
    report: Report,
    *,
    revision: str | None = None,
    base: str | None = None,
    ignore_template: bool = False,
) -> None:
    """Records what `infer` or `verify` found for a Hub model. It makes no proposal, and sends no task."""
    asked = {"model": inspection.hub_id, "revision": revision, "base": base, "ignore_template": ignore_template}
    with registry.store.write() as session:
        note_repository(session, inspection.hub_id, restricted=inspection.restricted, head=inspection.head)
        session.add(job := Job(**asked, state=JobState.DONE, worker=jobs.LOCAL, attempts=1, progress=1.0, due_at=now()))
        _add(session, find_or_add(session, inspection.hub_id), job, inspection, report)


def _add(session: Session, model: Model, job: Job, inspection: Inspection, report: Report) -> Verification:
    revision = _revision(session, model, inspection)
    job.restricted, template_version_id = model.restricted, job.template_version_id
    # A template read from a private or gated checkpoint stays in its report, which is hidden.
    is_public = report.template_origin in ("catalogue", "registry", "reference") or not job.restricted
    if report.subject == "inferred" and report.template and report.template_origin and is_public:
        credit = report.template_credit.model_dump() if report.template_credit else {}
        stored, _ = TEMPLATES.add(
            session, report.template.name, report.template.source, "worker", origin=report.template_origin, **credit
        )
        template_version_id, report = stored.id, report.model_copy(update={"template": stored.template()})
    verification = Verification(
        revision=revision,
        template_version_id=template_version_id,
        job_id=job.id,
        subject=report.subject,
        verdict=report.verdict,
        verifier_version=report.verifier_version,
        evidence=report.model_dump_json(),
    )
    session.add(verification)
    lookups.refresh_verdicts(session, Model.id == model.id)
    audit.record(session, "worker", "verification.record", f"{inspection.hub_id}@{inspection.commit}", report.verdict)
    return verification


def _revision(session: Session, model: Model, inspection: Inspection) -> Revision:
    key = {"checkpoint_id": model.id, "commit": inspection.commit}
    revision = lock_or_create(session, Revision, key)
    # An earlier look, before access to a gated repository was granted, could not read it.
    revision.shipped_template = inspection.shipped_template or revision.shipped_template
    revision.shipped_sha256 = revision.shipped_template and sha256_of(revision.shipped_template)
    revision.quantized_from = inspection.quantized_from or revision.quantized_from
    return revision
