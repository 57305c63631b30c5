"""`chatplate lookup` and `chatplate lock`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from chatplate.cli.output import echo_exactly, echo_table, json_option, printable
from chatplate.cli.registry import connect, echo_json

if TYPE_CHECKING:
    from chatplate.schemas import HashLookup, Lookup


@click.command()
@click.argument("asked", metavar="MODEL[@REVISION]|SHA256")
@click.option("--raw", is_flag=True, help="Print only the model's verified template, byte for byte.")
@json_option
def lookup(asked: str, raw: bool, as_json: bool) -> None:
    """Show a model's verified template and how to serve with it, or who uses a template."""
    from chatplate.hub.ids import without_address
    from chatplate.pinning import unusable_reason
    from chatplate.schemas import is_sha256

    if raw and (as_json or is_sha256(asked)):
        raise click.UsageError("--raw takes a MODEL, and no --json. For a hash, use `chatplate templates show`.")
    if is_sha256(asked):
        (echo_json if as_json else _show_hash)(connect().lookup_hash(asked))
        return
    [found] = connect().lookup_many([asked := without_address(asked)])
    problem = unusable_reason(asked, found)
    if not raw:
        (echo_json if as_json else _show_model)(found)
    elif found.template and not problem:
        echo_exactly(found.template.source)
    else:
        problem = problem or f"{asked} is a base model, so it has no template."
    if problem:
        click.echo(printable(problem), err=True)
        raise click.exceptions.Exit(1)


def _show_model(found: "Lookup") -> None:
    from chatplate.report_text import percent

    click.echo(printable(f"{found.status}  {found.model}" + (f" @ {found.revision[:12]}" if found.revision else "")))
    if not (found.template and found.usage):
        return
    stops = zip(found.stop_tokens, found.stop_token_ids or [None] * len(found.stop_tokens), strict=True)
    facts = {
        "Template": f"{found.template.name}  {found.template.sha256}",
        "Confidence": found.confidence and percent(found.confidence),
        "Stop tokens": ", ".join(text if token is None else f"{text} ({token})" for text, token in stops),
        "BOS": found.bos
        and ("the template writes it" if found.bos.written_by_template else "the template writes none"),
        "Supports": ", ".join(name.replace("_", " ") for name, value in found.capabilities or () if value == "yes"),
    }
    click.echo(printable("\n" + "\n".join(f"{name:13}{value}" for name, value in facts.items() if value)))
    click.echo(printable(f"\nchatplate lookup {found.model}@{found.revision} --raw > chat_template.jinja"))
    for name, lines in found.usage:
        click.echo(printable(f"\n# {name.replace('_', '.')}\n{lines}"))


def _show_hash(found: "HashLookup") -> None:
    if found.refusal:
        click.echo(found.refusal, err=True)
    click.echo(f"Format    {printable(found.format or 'none that the catalogue has')}")
    click.echo(f"Versions  {printable(', '.join(f'{one.name}@{one.version}' for one in found.versions) or '-')}\n")
    echo_table(
        ["CHECKPOINT", "REVISION", "RELATION"], ((one.model, one.revision[:12], one.relation) for one in found.items)
    )
    if found.next_page:
        click.echo("More follow: GET /api/v1/hashes/SHA256 pages through them.")


@click.command()
@click.argument("models", metavar="MODELS.txt", type=click.Path(path_type=Path))
@click.option(
    "--output", "-o", type=click.Path(path_type=Path, dir_okay=False), help="Default: MODELS.lock, beside the list."
)
@click.option("--check", is_flag=True, help="Check the lock against the list and its own hashes, offline.")
@json_option
def lock(models: Path, output: Path | None, check: bool, as_json: bool) -> None:
    """Pin each listed model to a commit and its verified template. A line is owner/name[@revision]."""
    from chatplate import pinning
    from chatplate.files import replace_files

    asked, path = pinning.read_model_list(models), output or models.with_suffix(".lock")
    if path.resolve() == models.resolve():
        raise click.UsageError("The lock would replace the list. Name another file with --output.")
    if check:
        made = pinning.read_lock(path)
        problems = list(made.faults(asked))
        for note in [] if problems else made.notes():
            click.echo(printable(f"Note: {note}"), err=True)
    else:
        found = list(zip(asked, connect().lookup_many(asked), strict=True))
        problems = list(filter(None, (pinning.unusable_reason(*pair) for pair in found)))
        made = pinning.Lock(version=2, models=[] if problems else [pinning.pin(*pair) for pair in found])
    if problems:
        click.echo(printable("\n".join(problems + ["Nothing was written."] * (not check))), err=True)
        if as_json:
            echo_json({"problems": problems})
        raise click.exceptions.Exit(1)
    if not check:
        if not output and path.is_symlink() and path.exists() and path.stat().st_size:
            pinning.read_lock(path)  # the list's author may have planted the link, so it must lead to a lock
        replace_files({path: made.model_dump_json(indent=2).encode() + b"\n"})
    if as_json:
        echo_json(made)
    else:
        click.echo(f"{path} pins {len(made.models):,} model{'s' * (len(made.models) != 1)}" + ", as listed" * check)
