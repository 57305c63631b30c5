"""`chatplate jobs`."""

from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from chatplate.cli.output import json_option, printable
from chatplate.cli.registry import connect, echo_json, echo_rows
from chatplate.hub import addresses

if TYPE_CHECKING:
    from chatplate.schemas import JobStatus, Wait

id_argument = click.argument("job_id", metavar="ID")


@click.group()
def jobs() -> None:
    """Queue, watch, cancel and retry the workers' verifications."""


def describe_wait(wait: "Wait | None") -> str:
    if wait is None:
        return ""
    times = {"Next": wait.next_at, "It asks you to decide": wait.until}
    return wait.text + "".join(
        f" {name} at {at.astimezone():%Y-%m-%d %H:%M:%S %Z}." for name, at in times.items() if at
    )


def _detail(job: "JobStatus") -> str:
    if job.state == "running":
        return f"{job.progress:.0%} {job.step}"
    if job.error:
        return f"{job.error.code}: {job.error.message} {describe_wait(job.waiting)}".rstrip()
    return f"{getattr(job, 'verdict', '')} {job.refusal or ''}".rstrip()


def _echo(job: "JobStatus", *, as_json: bool = False) -> None:
    if as_json:
        echo_json(job)
    else:
        click.echo(printable(f"{job.id}  {job.model}  {job.state}  {_detail(job)}".rstrip()))


@jobs.command()
@click.argument("model")
@click.option("--revision", metavar="R", help="A branch, tag or commit on the Hub.")
@click.option("--template", metavar="NAME[@VERSION]", help="Test this published template.")
@click.option("--tools", metavar="NAME[@VERSION]", help="Try this published tool set.")
@click.option("--base", metavar="MODEL", help="The Hub model that it was tuned from.")
@click.option("--ignore-template", is_flag=True, help="Infer one even if the model ships a template.")
@click.option("--wait", is_flag=True, help="Until it has ended. Exits with 1 unless it is verified.")
@json_option
def submit(model: str, revision: str | None, base: str | None, wait: bool, as_json: bool, **options: Any) -> None:
    """Queue the verification of a Hub model: OWNER/NAME[@REVISION], or its address."""
    client, asked, base = connect(), addresses.split(model), base and addresses.split(base).hub_id
    job = client.verify(asked.hub_id, revision=revision or asked.revision, base=base, **options)
    if wait:
        click.echo(f"Waiting for job {job.id}", err=True)
        job = client.wait(job.id, timeout=float("inf"))
    _echo(job, as_json=as_json)
    if wait and getattr(job, "verdict", None) != "verified":
        raise click.exceptions.Exit(2 if job.state == "failed" else 1)


@jobs.command("list")
@click.option("--state", type=click.Choice(["queued", "running", "done", "failed"]))
@click.option("--limit", type=click.IntRange(1), default=100, show_default=True)
@json_option
def list_all(state: str | None, limit: int, as_json: bool) -> None:
    """List jobs, newest first."""
    from chatplate.schemas import JobStatus

    rows = islice(connect().every(JobStatus, ["verifications"], state=state), limit)
    echo_rows(
        rows, "ID CHECKPOINT STATE DETAIL", lambda job: (job.id, job.model, job.state, _detail(job)), as_json=as_json
    )


def _ask(method: str, *path: str) -> "JobStatus":
    from chatplate.schemas import JobStatus

    return connect().ask(JobStatus, method, ["verifications", *path])


@jobs.command()
@id_argument
@json_option
def show(job_id: str, as_json: bool) -> None:
    """Print a job's progress, verdict or failure. The JSON has all the evidence."""
    _echo(_ask("GET", job_id), as_json=as_json)


@jobs.command()
@id_argument
def cancel(job_id: str) -> None:
    """Stop a job that is waiting or running."""
    _echo(_ask("POST", job_id, "cancel"))


@jobs.command()
@id_argument
def retry(job_id: str) -> None:
    """Queue a failed job again, or end a queued one's wait."""
    _echo(_ask("POST", job_id, "retry"))


@jobs.command()
@json_option
def workers(as_json: bool) -> None:
    """List the workers that are alive."""
    from chatplate.schemas import Worker, WorkerList

    def cells(row: Worker) -> list[object]:
        return [row.name, row.queue, row.device, f"{row.memory_bytes / 2**30:.1f} GiB" if row.memory_bytes else ""]

    echo_rows(connect().ask(WorkerList, "GET", ["workers"]).items, "NAME QUEUE DEVICE MEMORY", cells, as_json=as_json)
