"""`chatplate worker`."""

import os
import shutil

import click

from chatplate.cli.requirements import require_worker_extra

probe_port_option = click.option("--probe-port", type=click.IntRange(1, 65535), help="Serve /healthz and /metrics.")


@click.command()
@click.option("--queue", type=click.Choice(["gpu", "hub"]), required=True)
@click.option("--gpu", "gpus", type=click.IntRange(0), multiple=True, help="Default: the first that no worker has.")
@probe_port_option
def worker(queue: str, gpus: tuple[int, ...], probe_port: int | None) -> None:
    """Run a Celery worker: `gpu` verifies, on a GPU or the CPU; `hub` opens and follows pull requests.

    Give --gpu more than once to spread each model over several.
    """
    if queue == "gpu":
        require_worker_extra()
    elif gpus:
        raise click.UsageError("The hub worker uses no GPU. Drop --gpu.")
    run_service(queue, probe_port, gpus)


def run_service(queue: str, probe_port: int | None, gpus: tuple[int, ...] = ()) -> None:
    from chatplate.hub.tokens import drop_write_token
    from chatplate.logs import start_logging
    from chatplate.settings import load_settings
    from chatplate_workers.slot import list_gpus, take_gpus, take_slot

    start_logging(settings := load_settings())
    if queue != "hub":
        drop_write_token(os.environ, settings)
    slot = take_slot(settings, queue, take_gpus(list_gpus(), gpus) if queue == "gpu" else [])
    if probe_port:  # tasks count in the pool's process, and this one serves the counts
        shutil.rmtree(metrics := slot.folder / "metrics", ignore_errors=True)
        metrics.mkdir()
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(metrics)
    # Only now, because huggingface_hub and prometheus_client read the environment when they are imported.
    from chatplate.hub.client import be_quiet
    from chatplate.services.registry import Registry
    from chatplate_workers.app import run_worker
    from chatplate_workers.probes import Liveness

    be_quiet()
    registry, liveness = Registry(settings), Liveness()
    if probe_port:
        liveness.serve(settings.probe_host, probe_port)
    run_worker(registry, slot, liveness)
