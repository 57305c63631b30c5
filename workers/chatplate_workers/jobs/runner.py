"""One verification job, in a process of its own: from the Hub to the recorded verdict."""

import logging
import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

from sqlalchemy.exc import OperationalError

from chatplate.db.models import Job
from chatplate.errors import ChatplateError, UnavailableError, UnsupportedModelError
from chatplate.hub.cache import BoundedCache
from chatplate.hub.checkpoint import Checkpoint, open_on_hub
from chatplate.hub.client import be_quiet
from chatplate.logs import start_logging
from chatplate.report import Verdict
from chatplate.services import leases, verifications, workers
from chatplate.services.publishing import published_candidates, published_tools, yanked_templates
from chatplate.services.registry import Registry
from chatplate.settings import Settings
from chatplate_workers.bot.rehearsal import rehearsed_record
from chatplate_workers.seat import Seat
from chatplate_workers.sighting import open_head
from chatplate_workers.verify import pipeline
from chatplate_workers.verify.metadata import Options

USABLE_MEMORY = 0.8  # of a worker's: a model that needs more is safer on a larger one

logger = logging.getLogger(__name__)


def main(settings: Settings, seat: Seat, lease: leases.Lease) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the worker's to act on
    threading.Thread(target=_die_with_worker, daemon=True).start()
    with suppress(OSError):  # when memory runs out, Linux takes the job and not its worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    start_logging(settings)
    be_quiet()
    run_job(Registry(settings), seat, lease)


def _die_with_worker() -> None:
    worker = multiprocessing.parent_process()
    assert worker
    worker.join()
    os._exit(1)


def run_job(registry: Registry, seat: Seat, lease: leases.Lease) -> None:
    try:
        _verify(registry, seat, lease)
        return
    except ChatplateError as error:
        failure = error
    except OperationalError:
        failure = UnavailableError("The store did not answer. Check the database.")
    except MemoryError:
        failure = ChatplateError("The job ran out of memory. Use a worker with more.", code="out_of_memory")
    except Exception:
        logger.exception("Job failed", extra={"job": lease.job_id})
        failure = ChatplateError("The worker failed. The cause is in its log.", code="internal_error")
    with registry.store.write() as session:
        leases.fail(session, lease, failure)


def _verify(registry: Registry, seat: Seat, lease: leases.Lease) -> None:
    with registry.store.read() as session:
        job = session.get_one(Job, lease.job_id)
        template = job.template_version.template() if job.template_version else None
        tools = published_tools(job.tool_set_version.source) if job.tool_set_version else None
        published, yanked = published_candidates(session), yanked_templates(session)

    def progress(step: str, fraction: float) -> None:
        with suppress(OperationalError), registry.store.write() as session:
            leases.update_held(session, lease, step=step, progress=fraction)

    downloads = BoundedCache(seat.folder / "downloads", registry.settings.disk_budget)
    checkpoint, head = _open(registry, lease, job, downloads)
    assert checkpoint.revision
    if _left_to_larger_worker(registry, seat, lease, checkpoint):
        return
    shipped = pipeline.readable_template(checkpoint)
    options = Options(base=job.base, tools=tools, published=published, yanked=yanked, progress=progress)
    if template or (shipped and not job.ignore_template):
        report = pipeline.verify(checkpoint, template, options)
    else:
        report = pipeline.infer(checkpoint, options, ignore_template=True)
    edit = None
    if report.verdict == Verdict.VERIFIED and not shipped and checkpoint.revision == head:
        progress("Loading the edited files with transformers", 0.95)
        edit = rehearsed_record(checkpoint, report)
    inspection = verifications.Inspection(checkpoint.name, checkpoint.revision, head, checkpoint.restricted, shipped)
    verifications.record(registry, lease, inspection, report, edit)


def _open(registry: Registry, lease: leases.Lease, job: Job, downloads: BoundedCache) -> tuple[Checkpoint, str]:
    """At the job's revision, and the default branch's commit."""
    head = open_head(registry.store, job.model, downloads)
    with registry.store.write() as session:
        leases.update_held(session, lease, restricted=head.restricted)
    assert head.revision
    return open_on_hub(job.model, job.revision, downloads) if job.revision else head, head.revision


def _left_to_larger_worker(registry: Registry, seat: Seat, lease: leases.Lease, checkpoint: Checkpoint) -> bool:
    """Known from the config, before any weights are downloaded."""
    from chatplate_workers.runtime.loading import memory_needed

    with registry.store.read() as session:
        if workers.most_memory(session) <= seat.memory_bytes:
            return False
    with suppress(UnsupportedModelError):  # which any worker can report
        if (needed := memory_needed(checkpoint)) > USABLE_MEMORY * seat.memory_bytes:
            with registry.store.write() as session:
                leases.hand_back(session, lease, memory_bytes=max(needed, seat.memory_bytes + 1))
            return True
    return False
