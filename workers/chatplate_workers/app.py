"""The Celery app of a worker. torch is imported only inside a task, in a child that runs that one task."""

import logging
import threading
import time

from chatplate.services import jobs, proposals, queue
from chatplate.services.registry import Registry
from chatplate.settings import load_settings

SWEEP_SECONDS = 3
JOB_TIME_LIMIT_SECONDS = 2 * 3600

logger = logging.getLogger(__name__)

app = queue.make_celery(load_settings())
# Messages are acknowledged early: the jobs table, not the broker, brings back lost work.
app.conf.update(
    imports=["chatplate_workers.tasks"],
    worker_prefetch_multiplier=1,
    worker_pool_start_method="spawn",  # CUDA does not survive a fork
    worker_proc_alive_timeout=120,
    task_soft_time_limit=JOB_TIME_LIMIT_SECONDS,
    task_time_limit=JOB_TIME_LIMIT_SECONDS + 60,
    worker_log_format="%(asctime)s %(levelname)s %(message)s",
)


def run_worker(queue_name: str) -> None:
    registry = Registry()
    threading.Thread(target=_keep_sweeping, args=(registry, queue_name), daemon=True).start()
    arguments = [
        f"--queues={queue_name}",
        f"--hostname={queue_name}@%h",
        "--concurrency=1",
        "--loglevel=WARNING",
    ]
    if queue_name == "gpu":
        arguments.append("--max-tasks-per-child=1")  # the one sure way to give a model's memory back
    app.start(["--quiet", "worker", *arguments, "--without-gossip", "--without-mingle", "--without-heartbeat"])


def _keep_sweeping(registry: Registry, queue_name: str) -> None:
    sweep = jobs.sweep if queue_name == "gpu" else proposals.sweep
    while True:
        time.sleep(SWEEP_SECONDS)
        try:
            sweep(registry)
        except Exception:
            logger.exception("The sweep failed, and will run again")
