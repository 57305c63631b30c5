"""Records a finished verification, with all that follows from it, in one transaction."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from chatplate.chat.template import sha256_of
from chatplate.db.models import Job, JobState, Model, Revision, Verification
from chatplate.db.store import lock_or_create, mark_changed
from chatplate.hub.edit import EditRecord
from chatplate.report import Report
from chatplate.services import audit, jobs, leases, lookups, proposals, queue
from chatplate.services.facts import facts_of
from chatplate.services.registry import Registry
from chatplate.services.versions import TEMPLATES


@dataclass(frozen=True)
class Inspection:
    """What the Hub said of the checkpoint that was verified."""

    hub_id: str
    commit: str
    head: str
    restricted: bool
    shipped_template: str | None


def record(
    registry: Registry, lease: leases.Lease, inspection: Inspection, report: Report, edit: EditRecord | None = None
) -> None:
    """`edit` is what a pull request would change, for a verified template that the checkpoint lacks."""
    faults = facts_of(registry.store, report.template.source).errors if report.template else []
    with registry.store.write() as session:
        # The checkpoint before the job, as in `note_sighting`, so that neither waits on the other.
        # Others may have looked at the Hub since this job did, so it does not put back what it saw.
        model = _model(session, inspection.hub_id, restricted=inspection.restricted, head=inspection.head)
        done = {"state": JobState.DONE, "progress": 1.0, "step": "", "error": None, "error_code": None}
        if not leases.update_held(session, lease, **done):
            return
        revision, job = _revision(session, model, inspection), session.get_one(Job, lease.job_id)
        job.restricted, template_version_id = revision.model.restricted, job.template_version_id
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
            job_id=lease.job_id,
            subject=report.subject,
            verdict=report.verdict,
            verifier_version=report.verifier_version,
            evidence=report.model_dump_json(),
        )
        session.add(verification)
        lookups.refresh_verdicts(session, Model.id == revision.checkpoint_id)
        audit.record(
            session, "worker", "verification.record", f"{inspection.hub_id}@{inspection.commit}", report.verdict
        )
        to_send = proposals.follow_verification(session, verification, edit, faults, registry.settings.bot_mode)
    if to_send:
        queue.send(registry.celery, queue.PROPOSE_TASK, to_send.id)


def _revision(session: Session, model: Model, inspection: Inspection) -> Revision:
    key = {"checkpoint_id": model.id, "commit": inspection.commit}
    revision = lock_or_create(session, Revision, key)
    # An earlier look, before access to a gated repository was granted, could not read it.
    revision.shipped_template = inspection.shipped_template or revision.shipped_template
    revision.shipped_sha256 = revision.shipped_template and sha256_of(revision.shipped_template)
    return revision


def _model(session: Session, hub_id: str, **first_seen: object) -> Model:
    key = hub_id.lower()
    return lock_or_create(session, Model, {"key": key}, hub_id=hub_id, name_key=key.rpartition("/")[2], **first_seen)


def hide(session: Session, keys: Collection[str]) -> None:
    """Those of these that we know as public have turned private or gated."""
    for key in session.scalars(select(Model.key).where(Model.key.in_(keys), ~Model.restricted)).all():
        note_sighting(session, key, restricted=True)


def note_sighting(
    session: Session, hub_id: str, *, restricted: bool, head: str | None = None, add_if_new: bool = True
) -> None:
    """What the Hub says of a repository now. If it has turned private, its verdicts and jobs are hidden too."""
    key = hub_id.lower()
    if head and add_if_new:
        _model(session, hub_id, restricted=restricted)
    model = session.scalar(select(Model).filter_by(key=key).with_for_update())
    if model and model.restricted == restricted and head in (None, model.head):
        return
    if not (model or add_if_new):
        return
    unfinished = Job.state.in_((*jobs.ACTIVE, JobState.FAILED)) & (Job.model_key == key)
    if model is None:  # nothing was learned of it, and a job that is public was named so by the operator
        unfinished &= Job.place != jobs.ASKED_FOR
    # One that the Hub has said nothing of stays with whoever holds its id, who must learn why it failed.
    session.execute(update(Job).where(unfinished, Job.restricted.is_not(None)).values(restricted=restricted))
    if model:
        model.restricted, model.head, model.hub_id = restricted, head or model.head, hub_id if head else model.hub_id
        verified = select(Verification.job_id).join(Revision).where(Revision.checkpoint_id == model.id)
        session.execute(update(Job).where(Job.id.in_(verified)).values(restricted=restricted))
        lookups.refresh_verdicts(session, Model.id == model.id)
        mark_changed(session)
