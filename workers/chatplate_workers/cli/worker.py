"""`chatplate worker`."""

import click

from chatplate.cli.requirements import require_worker_extra


@click.command()
@click.option("--queue", type=click.Choice(["gpu", "hub"]), required=True)
def worker(queue: str) -> None:
    """Run a worker: `gpu` verifies, on a GPU or the CPU; `hub` opens pull requests."""
    if queue == "gpu":
        require_worker_extra()
    from chatplate_workers.app import run_worker

    run_worker(queue)
