"""`chatplate templates` and `chatplate tools`, which differ only in what they store."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from chatplate.cli.output import echo_diff, echo_paragraph, json_option, printable
from chatplate.cli.registry import connect, echo_json, echo_rows
from chatplate.files import BOM, read_document, read_exactly

if TYPE_CHECKING:
    from chatplate.client import Shelf
    from chatplate.schemas import TemplateDiff, ToolSetDiff, Version

SHOWN_PROMPTS = 3
_reference = click.argument("reference", metavar="NAME[@VERSION]")


def _shelf() -> "Shelf[Any, Any]":
    parent = click.get_current_context().parent
    assert parent
    return connect().templates if parent.command is templates else connect().tools


def _cells(row: "Version") -> list[object]:
    from chatplate.report_text import origin_label

    marks, message = ", ".join(row.tags + ["yanked"] * row.yanked), (row.message or "").partition("\n")[0][:50]
    return [row.name, row.version, origin_label(row.origin), row.sha256[:12], marks, message]


@click.command()
@click.argument("name")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--message", "-m", help="What has changed.")
@click.option("--author", help="Default: the token's name, or the local user's.")
@click.option("--licence", "--license", help="Such as apache-2.0.")
@click.option("--tag", help="Point this tag at it.")
@json_option
def push(name: str, file: Path, tag: str | None, as_json: bool, **credit: str | None) -> None:
    """Publish FILE as the next version of NAME."""
    shelf, parent = _shelf(), click.get_current_context().parent
    is_template = parent and parent.command is templates
    row, is_new = shelf.push(
        name, read_exactly(file).removeprefix(BOM) if is_template else read_document(file), **credit
    )
    reference = f"{row.name}@{row.version}"
    if tag:
        row.tags = shelf.tag(reference, tag).tags
    if as_json:
        echo_json(row)
        return
    click.echo(f"{reference} {'published' if is_new else 'is there already'}" + ", and is yanked" * row.yanked)
    if is_template and (errors := row.checks.errors):
        click.echo(
            f"It has errors: {', '.join(one.code for one in errors)}. See `chatplate check {reference}`.", err=True
        )


@click.command("list")
@click.argument("name", required=False)
@click.option("--search", default="", help="In names, authors, messages and provenance.")
@json_option
def list_versions(name: str | None, search: str, as_json: bool) -> None:
    """List the latest version under each name, or all versions of NAME."""
    rows = _shelf().versions(name) if name else _shelf().latest(search)
    echo_rows(rows, "NAME VERSION ORIGIN SHA256 TAGS MESSAGE", _cells, as_json=as_json)


@click.command()
@_reference
@json_option
def show(reference: str, as_json: bool) -> None:
    """Print a version. Redirected to a file, these are its exact bytes. --json adds all that is known of it."""
    if as_json:
        echo_json(_shelf().get(reference))
    else:
        source = _shelf().source(reference)
        click.echo(printable(source) if sys.stdout.isatty() else source.encode(), nl=False)


@click.command()
@click.argument("old")
@click.argument("new", required=False)
@json_option
def diff(old: str, new: str | None, as_json: bool) -> None:
    """Compare two versions, and what follows from the change. NEW is the latest of OLD's name unless given.

    For tool sets, exits with 1 unless every call that was valid still is.
    """
    name = old.partition("@")[0] if "@" in old else _shelf().get(old).name
    found = _shelf().diff(old, f"{name}@{new}" if new and new.isdecimal() else new or name)
    if as_json:
        echo_json(found)
    else:
        echo_diff(found.source or "The sources are the same.")
        (_show_calls if hasattr(found, "compatible") else _show_prompts)(found)
    if getattr(found, "compatible", "yes") != "yes":
        raise click.exceptions.Exit(1)


def _show_prompts(found: "TemplateDiff") -> None:
    changed = found.changed_prompts
    click.echo(f"\n{len(changed)} of {len(changed) + found.unchanged_prompts} test conversations render differently.")
    for change in changed[:SHOWN_PROMPTS]:
        roles = ", ".join(message["role"] for message in change.chat.messages)
        click.echo(f"\n  {roles}{' with tools' if change.chat.tools else ''}")
        for label, prompt in (("    old: ", change.old), ("    new: ", change.new)):
            echo_paragraph("it fails" if prompt is None else repr(prompt[-400:]), label)


def _show_calls(found: "ToolSetDiff") -> None:
    verdicts = {"yes": "Every call that was valid still is.", "no": "Some calls that were valid no longer are."}
    click.echo("\n" + verdicts.get(found.compatible, "Some calls that were valid may no longer be."))
    for change in found.changes:
        click.echo(printable(f"  {change.tool}{change.path.removeprefix('$')}: {change.change}"))


@click.command()
@click.argument("reference", metavar="NAME@VERSION")
@click.option("--reason", help="Shown to those who fetch it.")
@click.option("--undo", is_flag=True, help="Make it usable again. Needs the admin scope.")
def yank(reference: str, reason: str | None, undo: bool) -> None:
    """Never choose this version again. It can still be fetched by number or hash."""
    if not reference.partition("@")[2]:
        raise click.UsageError("Say which version, such as NAME@2.")
    row = _shelf().restore(reference) if undo else _shelf().yank(reference, reason)
    click.echo(f"{row.name}@{row.version} is {'yanked' if row.yanked else 'usable again'}")


@click.command()
@_reference
@click.argument("tag")
@click.option("--remove", is_flag=True, help="Remove the tag from NAME.")
def tag(reference: str, tag: str, remove: bool) -> None:
    """Point a tag, such as stable, at a version."""
    if remove:
        _shelf().untag(reference.partition("@")[0], tag)
    else:
        row = _shelf().tag(reference, tag)
        click.echo(f"{row.name}@{tag.lower()} is version {row.version}")


@click.command("import")
@click.argument("model")
@click.option("--revision", metavar="R", help="A branch, tag or commit on the Hub.")
@click.option("--name", help="Default: the repository's name.")
@json_option
def import_templates(model: str, revision: str | None, name: str | None, as_json: bool) -> None:
    """Publish the templates that a public model on the Hub ships, with their provenance."""
    rows = connect().import_templates(model, revision, name)
    echo_rows(
        rows,
        "NAME VERSION LICENCE FROM",
        lambda row: [row.name, row.version, row.licence or "-", row.provenance],
        as_json=as_json,
    )


_SHARED = [push, list_versions, show, diff, yank, tag]
templates = click.Group("templates", [*_SHARED, import_templates], help="Publish and read chat templates.")
tools = click.Group("tools", _SHARED, help="Publish and read tool sets.")
