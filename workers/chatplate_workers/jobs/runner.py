"""One verification job, in a process of its own: from the Hub to the recorded verdict."""

import logging
import signal
from contextlib import suppress
from pathlib import Path

from celery.platforms import set_pdeathsig  # type: ignore[attr-defined]
from sqlalchemy.exc import OperationalError

from chatplate.db.models import Job
from chatplate.errors import ChatplateError, InvalidInputError, UnavailableError, UnsupportedModelError, summarize
from chatplate.hub.cache import BoundedCache
from chatplate.hub.checkpoint import Checkpoint, open_on_hub
from chatplate.hub.lineage import find_parents, read_card
from chatplate.report import Verdict
from chatplate.services import leases, verifications, workers
from chatplate.services.publishing import published_candidates, yanked_templates
from chatplate.services.registry import Registry
from chatplate.tools.schemas import load_tools
from chatplate_workers.hub_sync import open_head
from chatplate_workers.round_trip import checked_record
from chatplate_workers.slot import Slot
from chatplate_workers.verify import pipeline
from chatplate_workers.verify.metadata import Options

USABLE_MEMORY = 0.8  # of a worker's: a model that needs more is safer on a larger one

logger = logging.getLogger(__name__)


def main(registry: Registry, slot: Slot, lease: leases.Lease) -> None:
    """The job process's entry point. It is a fork of Celery's pool process, whose signal handlers it drops."""
    set_pdeathsig("SIGKILL")
    for number in signal.valid_signals() - {signal.SIGINT}:
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    with suppress(OSError):  # when memory runs out, Linux takes the job and not its worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    run_job(registry, slot, lease)


def run_job(registry: Registry, slot: Slot, lease: leases.Lease) -> None:
    try:
        _verify(registry, slot, lease)
        return
    except ChatplateError as error:
        failure = error
    except OperationalError:
        failure = UnavailableError("The store did not answer. Check the database.")
    except MemoryError:
        failure = ChatplateError("The job ran out of memory. Use a worker with more.", code="out_of_memory")
    except OSError as error:
        message = f"The worker's machine failed: {summarize(error)}. Check its disk."
        failure = ChatplateError(message, code="machine_fault")
    except Exception:
        logger.exception("Job failed", extra={"job": lease.job_id})
        failure = ChatplateError("The worker failed. The cause is in its log.", code="internal_error")
    with registry.store.write() as session:
        leases.fail(session, lease, failure)


def _verify(registry: Registry, slot: Slot, lease: leases.Lease) -> None:
    with registry.store.read() as session:
        job = session.get_one(Job, lease.job_id)
        template = job.template_version.template() if job.template_version else None
        tools = load_tools(job.tool_set_version.source) if job.tool_set_version else None
        published, yanked = published_candidates(session), yanked_templates(session)

    def progress(step: str, fraction: float) -> None:
        with suppress(OperationalError), registry.store.write() as session:
            leases.update_held(session, lease, step=step, progress=fraction)

    downloads = BoundedCache(slot.folder / "downloads", registry.settings.disk_budget)
    checkpoint, head = _open(registry, lease, job, downloads)
    assert checkpoint.revision
    if _left_to_larger_worker(registry, slot, lease, checkpoint):
        return
    shipped = pipeline.readable_template(checkpoint)
    options = Options(base=job.base, tools=tools, published=published, yanked=yanked, progress=progress)
    if template or (shipped and not job.ignore_template):
        report = pipeline.verify(checkpoint, template, options)
    else:
        report = pipeline.infer(checkpoint, options, ignore_template=True)
    edit = None
    if report.verdict == Verdict.VERIFIED and not shipped and checkpoint.revision == head and not checkpoint.gguf_file:
        progress("Loading the edited files with transformers", 0.95)
        edit = checked_record(checkpoint, report)
    original = _quantized_from(checkpoint) if report.verdict == Verdict.UNSUPPORTED else None
    inspection = verifications.Inspection(
        checkpoint.name, checkpoint.revision, head, checkpoint.restricted, shipped, original
    )
    verifications.record(registry, lease, inspection, report, edit)


def _quantized_from(checkpoint: Checkpoint) -> str | None:
    with suppress(UnsupportedModelError, InvalidInputError):  # its files are gated, or do not parse
        parents = find_parents(checkpoint, read_card(checkpoint))
        return next((parent.name for parent in parents if parent.relation == "quantized"), None)
    return None


def _open(registry: Registry, lease: leases.Lease, job: Job, downloads: BoundedCache) -> tuple[Checkpoint, str]:
    """Opens the checkpoint at the job's revision. Returns it, and the default branch's commit."""
    head = open_head(registry.store, job.model, downloads)
    with registry.store.write() as session:
        leases.update_held(session, lease, restricted=head.restricted)
    assert head.revision
    return open_on_hub(job.model, job.revision, downloads) if job.revision else head, head.revision


def _left_to_larger_worker(registry: Registry, slot: Slot, lease: leases.Lease, checkpoint: Checkpoint) -> bool:
    """Hands the job back if its config shows that it needs a larger worker, before any weights are fetched."""
    from chatplate_workers.runtime.loading import memory_needed

    with registry.store.read() as session:
        if not workers.has_larger(session, slot.memory_bytes):
            return False
    with suppress(UnsupportedModelError):  # which any worker can report
        if (needed := memory_needed(checkpoint)) > USABLE_MEMORY * slot.memory_bytes:
            with registry.store.write() as session:
                leases.hand_back(session, lease, memory_bytes=max(needed, slot.memory_bytes + 1))
            return True
    return False
