"""`chatplate scan` and `chatplate scheduler`."""

from typing import TYPE_CHECKING

import click

from chatplate.cli.output import json_option, printable
from chatplate.cli.registry import echo_json
from chatplate_workers.cli.worker import probe_port_option, run_service

if TYPE_CHECKING:
    from chatplate_workers.bot.listing import Listed

_OUTCOMES = {
    "queued": "queued",
    "running": "being verified already",
    "has_template": "with a template",
    "unsupported": "that cannot be run",
    "restricted": "private or gated",
    "unchanged": "unchanged since they were read",
    "opted_out": "opted out",
    "unreadable": "unreadable",
}
_ENDINGS = {"limit": "It stopped at --limit.", "queue_full": "The queue is full."}


@click.command()
@click.option("--author", metavar="NAME", help="Only this user's or organisation's models.")
@click.option("--search", metavar="WORDS", help="Only models whose id holds this.")
@click.option("--min-downloads", type=click.IntRange(0), default=0, help="Stop below this many in 30 days.")
@click.option("--limit", type=click.IntRange(1), help="Stop when this many are queued.")
@click.option("--restart", is_flag=True, help="Start from the top, and not where an earlier scan stopped.")
@click.option("--dry-run", is_flag=True, help="List what would be queued, and remember nothing.")
@json_option
def scan(
    author: str | None,
    search: str | None,
    min_downloads: int,
    limit: int | None,
    restart: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Queue the Hub's checkpoints that have no template, the most downloaded first.

    Those with an older verifier's verdict are queued again. The workers of `chatplate serve` verify them.
    Example: chatplate scan --author my-org
    """
    from chatplate.cli.admin import own_registry
    from chatplate.hub.client import be_quiet
    from chatplate_workers.bot.listing import ScanQuery
    from chatplate_workers.bot.scan import Scanner

    queued: list[str] = []

    def note(model: "Listed") -> None:
        queued.append(model.id)
        if not as_json:
            click.echo(printable(model.id + ("" if model.downloads is None else f"  ({model.downloads:,} downloads)")))

    be_quiet()
    query = ScanQuery(author, search)
    running = Scanner(
        own_registry(), query, limit, min_downloads, dry_run, note, lambda line: click.echo(line, err=True)
    )
    ending, counts = running.run(restart=restart), running.outcomes
    if as_json:
        outcomes = {name: counts[name] for name in _OUTCOMES}
        echo_json({"ending": ending, "listed": counts.total(), **outcomes, "models": queued})
        return
    words = _OUTCOMES | ({"queued": "would be queued"} if dry_run else {})
    parts = [f"{counts[name]:,} {text}" for name, text in words.items() if counts[name] or name == "queued"]
    click.echo(f"Of {counts.total():,} listed: {', '.join(parts)}.")
    if not counts:
        click.echo("The Hub listed nothing. Check the spelling and the letter case of --author.", err=True)
    if ending in _ENDINGS:
        click.echo(f"{_ENDINGS[ending]} The same command goes on from there.", err=True)


@click.command()
@probe_port_option
def scheduler(probe_port: int | None) -> None:
    """Run the scans in CHATPLATE_SCAN, every CHATPLATE_SCAN_HOURS."""
    run_service("scan", probe_port)
