"""`chatplate worker`."""

import os
from typing import TYPE_CHECKING

import click

from chatplate.cli.requirements import require_worker_extra

if TYPE_CHECKING:
    from chatplate.services.registry import Registry
    from chatplate_workers.probes import Pulse

probe_port_option = click.option("--probe-port", type=click.IntRange(1, 65535), help="Serve /healthz and /metrics.")


@click.command()
@click.option("--queue", type=click.Choice(["gpu", "hub"]), required=True)
@click.option("--gpu", "gpus", type=click.IntRange(0), multiple=True, help="Default: the first that no worker has.")
@probe_port_option
def worker(queue: str, gpus: tuple[int, ...], probe_port: int | None) -> None:
    """Run a worker: `gpu` verifies, on a GPU or the CPU; `hub` opens and follows pull requests.

    Give --gpu more than once to spread each model over several.
    """
    if queue == "gpu":
        require_worker_extra()
    elif gpus:
        raise click.UsageError("The hub worker uses no GPU. Drop --gpu.")
    registry, pulse = start_service(probe_port, holds_write_token=queue == "hub")
    from chatplate_workers.app import run_worker
    from chatplate_workers.bot.courier import Courier
    from chatplate_workers.jobs.watcher import JobWatcher
    from chatplate_workers.seat import list_gpus, take_gpus, take_seat

    seat = take_seat(registry.settings, queue, take_gpus(list_gpus(), gpus) if queue == "gpu" else [])
    run_worker(registry, seat, JobWatcher(registry, seat) if queue == "gpu" else Courier(registry), pulse)


def start_service(probe_port: int | None, *, holds_write_token: bool) -> "tuple[Registry, Pulse]":
    from chatplate.hub.tokens import drop_write_token
    from chatplate.logs import start_logging
    from chatplate.settings import load_settings

    start_logging(settings := load_settings())
    if not holds_write_token:
        drop_write_token(os.environ, settings)
    # Only now, because huggingface_hub reads the environment when it is imported.
    from chatplate.hub.client import be_quiet
    from chatplate.services.registry import Registry
    from chatplate_workers.probes import Pulse

    be_quiet()
    registry, pulse = Registry(settings), Pulse()
    if probe_port:
        pulse.serve(settings.probe_host, probe_port)
    return registry, pulse
