"""`chatplate serve`."""

import os
import resource
import sys
from typing import TYPE_CHECKING

import click

from chatplate.cli.requirements import require_worker_extra

if TYPE_CHECKING:
    from chatplate.services.registry import Registry

MAX_OPEN_REQUESTS = 10_000  # in each web process


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(1, 65535), default=8000, show_default=True)
@click.option("--processes", type=click.IntRange(1, 64), default=1, show_default=True, help="Of the web app.")
@click.option("--no-workers", is_flag=True, help="Start the web app alone.")
@click.option("--no-token", is_flag=True, help="Make no first admin token, even on a terminal.")
@click.option("--example", metavar="MODEL", help="On a new store, infer this Hub model's template.")
def serve(host: str, port: int, processes: int, no_workers: bool, no_token: bool, example: str | None) -> None:
    """Start the web app, both workers and, with CHATPLATE_SCAN, the scheduler. Ctrl-C stops all of them."""
    from chatplate.cli.supervisor import Supervisor, free_address
    from chatplate.hub.tokens import drop_write_token
    from chatplate.services import jobs, queue
    from chatplate.services.registry import Registry

    address = free_address(host, port)
    commands = {
        "web app": [
            *("granian", "--interface=rsgi", "--no-ws", "--factory", f"--host={address}", f"--port={port}"),
            *(f"--workers={processes}", f"--backpressure={MAX_OPEN_REQUESTS}", "--log-level=warning"),
            "chatplate.web.server:create_server",
        ]
    }
    if not no_workers:
        require_worker_extra(", or pass --no-workers")
        commands |= {f"{name} worker": ["chatplate", "worker", "--queue", name] for name in queue.QUEUES.values()}

    registry = Registry()
    if registry.settings.scan and not no_workers:
        commands["scheduler"] = ["chatplate", "scheduler"]
    drop_write_token(readers := dict(os.environ), registry.settings)
    environments = {name: os.environ if name == "hub worker" else readers for name in commands}
    with registry.store.read() as session:
        is_new = not jobs.any_exist(session)
    if example and is_new:
        jobs.submit(registry, example, ignore_template=True, known_public=True)

    # Each connection takes a descriptor, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * MAX_OPEN_REQUESTS)), hard))

    with Supervisor(commands, environments) as supervisor:
        supervisor.wait_until_ready(address, port)
        shown_host = f"[{host}]" if ":" in host else host
        click.echo(f"Chatplate is at http://{shown_host}:{port} (bot mode: {registry.settings.bot_mode})")
        if not no_token:
            _offer_first_token(registry)
        if example and is_new:
            click.echo(f"Verifying {example} with its template hidden, as an example.")
        click.echo("Ctrl-C stops everything.")
        supervisor.watch()


def _offer_first_token(registry: "Registry") -> None:
    """Makes and shows the first admin token, but only on a terminal: other output may go to a log."""
    from chatplate.services import tokens

    with registry.store.write() as session:
        if tokens.has_had_admin(session):
            return
        token = tokens.create(session, "first admin", "admin", "serve")[1] if sys.stdout.isatty() else None
    if token:
        click.echo(f"Admin token, shown only this once: {token}")
    else:
        click.echo("There is no admin token yet. Make one with `chatplate tokens create NAME --scope admin`.")
