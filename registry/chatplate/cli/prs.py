"""`chatplate prs`."""

import click

from chatplate.cli.output import echo_table, printable

id_argument = click.argument("proposal_id", metavar="ID", type=int)


@click.group()
def prs() -> None:
    """Review the bot's proposals and pull requests."""


@prs.command("list")
def list_all() -> None:
    """List proposals, newest first."""
    from chatplate.services import proposals
    from chatplate.services.paging import every
    from chatplate.services.registry import Registry

    with Registry().store.read() as session:
        rows = every(lambda page: proposals.newest(session, page, signed_in=True))
        cells = ((row.id, row.model.hub_id, row.state, row.url or row.note) for row in rows)
        echo_table(["ID", "CHECKPOINT", "STATE", "DETAIL"], cells)


@prs.command()
@id_argument
def show(proposal_id: int) -> None:
    """Print a proposal's description and template, as they would be sent."""
    from chatplate.services import proposals
    from chatplate.services.pull_request_text import TITLE, describe
    from chatplate.services.registry import Registry

    with Registry().store.read() as session:
        report = proposals.get(session, proposal_id).verification.report
    assert report.template
    click.echo(printable(f"# {TITLE}\n\n{describe(report)}\n--- chat_template.jinja\n{report.template.source}"))


@prs.command()
@id_argument
def approve(proposal_id: int) -> None:
    """Have the hub worker open a proposal's pull request."""
    from chatplate.services import proposals
    from chatplate.services.registry import Registry

    click.echo(f"Approved: {proposals.approve(Registry(), proposal_id).model.hub_id}")


@prs.command()
@id_argument
def reject(proposal_id: int) -> None:
    """Never send a pull request to this proposal's checkpoint."""
    from chatplate.services import proposals
    from chatplate.services.registry import Registry

    click.echo(f"Rejected: {proposals.reject(Registry(), proposal_id).model.hub_id}")
