"""`chatplate prs`."""

from typing import TYPE_CHECKING

import click

from chatplate.cli.jobs import describe_wait
from chatplate.cli.output import echo_diff, json_option, printable
from chatplate.cli.registry import connect, echo_json, echo_rows

if TYPE_CHECKING:
    from chatplate.schemas import PullRequest

id_argument = click.argument("proposal_id", metavar="ID", type=click.IntRange(1))


@click.group()
def prs() -> None:
    """Review the bot's proposals and pull requests, and hold the bot back."""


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
        lambda row: (row.id, row.model, row.state, row.url or _detail(row)),
        as_json=as_json,
    )


def _detail(found: "PullRequest") -> str:
    parts = [found.url, found.note, found.hub_error, describe_wait(found.waiting)]
    return " ".join(dict.fromkeys(filter(None, parts)))


@prs.command()
@id_argument
@json_option
def show(proposal_id: int, as_json: bool) -> None:
    """Print a proposal's description and diff, as they were or would be sent."""
    from chatplate.schemas import PullRequestDetail

    found = connect().ask(PullRequestDetail, "GET", ["pull-requests", proposal_id])
    if as_json:
        echo_json(found)
    else:
        status = f"{found.model} is {found.state}. {_detail(found)}".rstrip()
        click.echo(printable(f"{status}\n\n# {found.title}\n\n{found.description}"))
        echo_diff(found.diff or "There is no diff yet: the checkpoint has to be verified again first.")
        if found.state == "pending":
            click.echo(f"To send exactly this: chatplate prs approve {found.id} --seen {found.seen}")


def _decide(proposal_id: int, decision: str, seen: int | None = None) -> "PullRequest":
    from chatplate.schemas import PullRequest

    return connect().ask(PullRequest, "POST", ["pull-requests", proposal_id, decision], seen=seen)


@prs.command()
@id_argument
@click.option("--seen", type=click.IntRange(1), help="From `prs show`. Refused if the proposal has changed since.")
def approve(proposal_id: int, seen: int | None) -> None:
    """Have the hub worker open a proposal's pull request."""
    approved = _decide(proposal_id, "approve", seen)
    click.echo(printable(f"Approved: {approved.model}\n{approved.note}".strip()))


@prs.command()
@id_argument
def reject(proposal_id: int) -> None:
    """Send nothing more to this proposal's checkpoint. To reject an update closes its pull request."""
    rejected = _decide(proposal_id, "reject")
    after = "The bot will close its pull request." if rejected.url else rejected.waiting and rejected.waiting.text
    click.echo(printable(f"Rejected: {rejected.model}\n{after or ''}".strip()))


@prs.command()
@id_argument
def look(proposal_id: int) -> None:
    """Have the bot look at the Hub now, for a pull request or for news of it."""
    model = _decide(proposal_id, "look").model
    click.echo(printable(f"The hub worker looks at {model} next. See: chatplate prs show {proposal_id}"))


def _echo_status(method: str, body: object = None, *, as_json: bool = False) -> None:
    from chatplate.schemas import BotStatus

    bot = connect().ask(BotStatus, method, ["bot"], body)
    if as_json:
        echo_json(bot)
    else:
        click.echo(f"The bot is {'paused' if bot.paused else 'on'}, in {bot.mode} mode.")
        click.echo(f"Sent in the last 24 hours: {bot.sent_today} of {bot.daily_cap}, at most {bot.owner_cap} an owner.")


@prs.command()
@json_option
def status(as_json: bool) -> None:
    """Print the bot's mode, whether it is paused, and its caps."""
    _echo_status("GET", as_json=as_json)


@prs.command()
def pause() -> None:
    """Stop all writes to the Hub. Verifications go on."""
    _echo_status("PUT", {"paused": True})


@prs.command()
def resume() -> None:
    """Let the bot write to the Hub again."""
    _echo_status("PUT", {"paused": False})


@prs.command("opt-out")
@click.argument("target", metavar="OWNER[/NAME]")
@click.option("--reason")
def opt_out(target: str, reason: str | None) -> None:
    """Send no pull request to an owner, or to one repository. Its page's address will do."""
    from chatplate.schemas import OptOut

    row = connect().ask(OptOut, "POST", ["opt-outs"], {"target": target, "reason": reason})
    click.echo(f"Opted out: {row.target}")


@prs.command("opt-in")
@click.argument("target", metavar="OWNER[/NAME]")
def opt_in(target: str) -> None:
    """Take an opt-out back. The proposals that it stopped go on."""
    connect().send("DELETE", ["opt-outs"], target=target)
    click.echo(printable(f"Opted in: {target}"))


@prs.command("opt-outs")
@json_option
def opt_outs(as_json: bool) -> None:
    """List the owners and repositories that get no pull requests."""
    from chatplate.schemas import OptOut

    rows = connect().every(OptOut, ["opt-outs"])
    echo_rows(
        rows, "TARGET BY REASON", lambda row: (row.target, row.actor, " ".join(row.reason.split())), as_json=as_json
    )
