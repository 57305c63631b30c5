"""The two tasks: run a verification job, and take a proposal to the Hub."""

import logging
from functools import cache

from huggingface_hub.utils.tqdm import disable_progress_bars

from chatplate.services import queue
from chatplate.services.registry import Registry
from chatplate_workers.app import app
from chatplate_workers.bot.sender import Delivery
from chatplate_workers.job_runner import run_job


@cache
def _registry() -> Registry:
    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    return Registry()


@app.task(name=queue.VERIFY_TASK)
def verify(job_id: str) -> None:
    run_job(_registry(), job_id)


@app.task(name=queue.PROPOSE_TASK)
def propose(proposal_id: int) -> None:
    Delivery(_registry(), proposal_id).run()
