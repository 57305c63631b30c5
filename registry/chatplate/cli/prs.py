"""`chatplate prs`."""

import click

from chatplate.cli.output import json_option, printable
from chatplate.cli.registry import connect, echo_json, echo_rows

id_argument = click.argument("proposal_id", metavar="ID", type=click.IntRange(1))


@click.group()
def prs() -> None:
    """Review the bot's proposals and pull requests."""


@prs.command("list")
@click.option("--state", help="Such as pending or open.")
@json_option
def list_all(state: str | None, as_json: bool) -> None:
    """List proposals, newest first."""
    from chatplate.schemas import PullRequest

    rows = connect().every(PullRequest, ["pull-requests"], state=state)
    echo_rows(
        rows,
        "ID CHECKPOINT STATE DETAIL",
        lambda row: (row.id, row.model, row.state, row.url or row.note),
        as_json=as_json,
    )


@prs.command()
@id_argument
@json_option
def show(proposal_id: int, as_json: bool) -> None:
    """Print a proposal's description and template, as they would be sent."""
    from chatplate.schemas import PullRequestDetail

    found = connect().ask(PullRequestDetail, "GET", ["pull-requests", proposal_id])
    if as_json:
        echo_json(found)
    else:
        source = found.template.source if found.template else ""
        click.echo(printable(f"# {found.title}\n\n{found.description}\n--- chat_template.jinja\n{source}"))


def _decide(proposal_id: int, decision: str) -> str:
    from chatplate.schemas import PullRequest

    return printable(connect().ask(PullRequest, "POST", ["pull-requests", proposal_id, decision]).model)


@prs.command()
@id_argument
def approve(proposal_id: int) -> None:
    """Have the hub worker open a proposal's pull request."""
    click.echo(f"Approved: {_decide(proposal_id, 'approve')}")


@prs.command()
@id_argument
def reject(proposal_id: int) -> None:
    """Never send a pull request to this proposal's checkpoint."""
    click.echo(f"Rejected: {_decide(proposal_id, 'reject')}")
