"""Records a finished verification, with all that follows from it, in one transaction."""

from dataclasses import dataclass

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from chatplate.chat.template import sha256_of
from chatplate.db.models import Job, JobState, Model, Revision, Verification
from chatplate.db.store import lock_or_create, mark_changed
from chatplate.report import Report
from chatplate.services import audit, jobs, proposals, queue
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


def record(registry: Registry, lease: jobs.Lease, inspection: Inspection, report: Report) -> None:
    faults = facts_of(registry.store, report.template.source).errors if report.template else []
    with registry.store.write() as session:
        done = {"state": JobState.DONE, "progress": 1.0, "step": "", "error": None, "error_code": None}
        if not jobs.update_held(session, lease, restricted=inspection.restricted, **done):
            return
        template_version_id = session.get_one(Job, lease.job_id).template_version_id
        # A template read from a private or gated checkpoint stays in its report, which is hidden.
        is_public = report.template_origin in ("catalogue", "registry") or not inspection.restricted
        if report.subject == "inferred" and report.template and report.template_origin and is_public:
            stored, _ = TEMPLATES.add(
                session, report.template.name, report.template.source, "worker", origin=report.template_origin
            )
            template_version_id, report = stored.id, report.model_copy(update={"template": stored.template()})
        verification = Verification(
            revision=_revision(session, inspection),
            template_version_id=template_version_id,
            job_id=lease.job_id,
            subject=report.subject,
            verdict=report.verdict,
            verifier_version=report.verifier_version,
            evidence=report.model_dump_json(),
        )
        session.add(verification)
        session.flush()
        audit.record(
            session, "worker", "verification.record", f"{inspection.hub_id}@{inspection.commit}", report.verdict
        )
        to_send = proposals.follow_verification(session, verification, faults, registry.settings.bot_mode)
    if to_send:
        queue.send(registry.celery, queue.PROPOSE_TASK, to_send.id)


def _revision(session: Session, inspection: Inspection) -> Revision:
    facts = {"hub_id": inspection.hub_id, "restricted": inspection.restricted, "head": inspection.head}
    model = lock_or_create(session, Model, {"key": inspection.hub_id.lower()}, **facts)
    for column, value in facts.items():
        setattr(model, column, value)
    key = {"checkpoint_id": model.id, "commit": inspection.commit}
    revision = lock_or_create(session, Revision, key)
    # An earlier look, before access to a gated repository was granted, could not read it.
    revision.shipped_template = inspection.shipped_template or revision.shipped_template
    revision.shipped_sha256 = revision.shipped_template and sha256_of(revision.shipped_template)
    return revision


def note_sighting(session: Session, hub_id: str, *, restricted: bool, head: str | None = None) -> None:
    """What the Hub says of a repository now. If it has turned private, all that we hold on it is hidden too."""
    key = hub_id.lower()
    session.execute(update(Model).filter_by(key=key).values(restricted=restricted, head=head or Model.head))
    mark_changed(session)
    verified = select(Verification.job_id).join(Revision).join(Model).where(Model.key == key)
    session.execute(update(Job).where(Job.id.in_(verified)).values(restricted=restricted))
