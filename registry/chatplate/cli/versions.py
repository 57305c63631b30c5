"""`chatplate templates` and `chatplate tools`, which differ only in what they store."""

import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from chatplate.cli.output import echo_diff, echo_exactly, echo_paragraph, json_option, printable
from chatplate.cli.registry import connect, echo_json, echo_rows
from chatplate.errors import NotFoundError
from chatplate.files import BOM, read_document, read_exactly

if TYPE_CHECKING:
    from chatplate.schemas import TemplateDiff, ToolSetDiff, Version

SHOWN_PROMPTS = 3
_reference = click.argument("reference", metavar="NAME[@VERSION]")


def _is_for_templates() -> bool:
    parent = click.get_current_context().parent
    return parent is not None and parent.command is templates


def _collection() -> Any:
    return connect().templates if _is_for_templates() else connect().tools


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
    collection, is_template = _collection(), _is_for_templates()
    row, is_new = collection.push(
        name, read_exactly(file).removeprefix(BOM) if is_template else read_document(file), **credit
    )
    reference = f"{row.name}@{row.version}"
    if tag:
        row.tags = collection.tag(reference, tag).tags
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
    rows = _collection().versions(name) if name else _collection().latest(search)
    echo_rows(rows, "NAME VERSION ORIGIN SHA256 TAGS MESSAGE", _cells, as_json=as_json)


@click.command()
@_reference
@json_option
def show(reference: str, as_json: bool) -> None:
    """Print a version. Redirected to a file, these are its exact bytes. --json adds all that is known of it."""
    if as_json:
        echo_json(_collection().get(reference))
    else:
        echo_exactly(_collection().source(reference))


@click.command()
@click.argument("old")
@click.argument("new", required=False)
@json_option
def diff(old: str, new: str | None, as_json: bool) -> None:
    """Compare two versions or files, and what follows from the change. NEW is the latest of OLD's name unless given.

    For tool sets, exits with 1 unless every call that was valid still is.
    """
    from chatplate.cli.references import is_local

    # A folder that has a version's name is written ./NAME.
    is_unpublished = [
        one for one in filter(None, (old, new)) if "/" in one or (is_local(one) and not os.path.isdir(one))
    ]
    if not is_unpublished:
        name = old.partition("@")[0] if "@" in old else _collection().get(old).name
        found = _collection().diff(old, f"{name}@{new}" if new and new.isdecimal() else new or name)
    elif new:
        found = (_compare_templates if _is_for_templates() else _compare_tools)(old, new)
    else:
        raise click.UsageError(f"Say what to compare {old} with: a second file, or NAME[@VERSION].")
    if as_json:
        echo_json(found)
    else:
        echo_diff(found.source or "The sources are the same.")
        (_show_prompts if _is_for_templates() else _show_calls)(found)
    if getattr(found, "compatible", "yes") != "yes":
        raise click.exceptions.Exit(1)


def _compare_templates(old: str, new: str) -> "TemplateDiff":
    from chatplate.chat import sandbox
    from chatplate.chat.checks.comparison import compare_prompts
    from chatplate.chat.source_diff import source_diff
    from chatplate.chat.template import with_plain_line_ends
    from chatplate.cli.references import resolve_template
    from chatplate.schemas import TemplateDiff

    before, after = (resolve_template(reference).source for reference in (old, new))
    for source in (before, after):
        sandbox.check_compiles(source)
    prompts = compare_prompts(before, after)
    return TemplateDiff(
        old=old,
        new=new,
        source=source_diff(with_plain_line_ends(before), with_plain_line_ends(after), old, new),
        changed_prompts=prompts.changed,
        unchanged_prompts=prompts.unchanged,
        failing_prompts=prompts.failing,
    )


def _compare_tools(old: str, new: str) -> "ToolSetDiff":
    from chatplate.chat.source_diff import source_diff
    from chatplate.cli.references import resolve_tools
    from chatplate.schemas import ToolSetDiff
    from chatplate.tools.compatibility import compare_tools
    from chatplate.tools.schemas import dump_tools

    before, after = resolve_tools(old), resolve_tools(new)
    compatible, changes = compare_tools(before, after)
    source = source_diff(dump_tools(before), dump_tools(after), old, new)
    return ToolSetDiff(old=old, new=new, source=source, compatible=compatible, changes=changes)


def _show_prompts(found: "TemplateDiff") -> None:
    from chatplate.chat.checks.comparison import PromptComparison

    click.echo(f"\n{PromptComparison(found.changed_prompts, found.unchanged_prompts, found.failing_prompts).summary}")
    for change in found.changed_prompts[:SHOWN_PROMPTS]:
        roles = ", ".join(message["role"] for message in change.chat.messages)
        given = ["tools"] * bool(change.chat.tools)
        given += [f"{name}={json.dumps(value)}" for name, value in (change.chat.chat_template_kwargs or {}).items()]
        click.echo(printable(f"\n  {roles}" + f" with {' and '.join(given)}" * bool(given)))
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
    row = _collection().restore(reference) if undo else _collection().yank(reference, reason)
    click.echo(f"{row.name}@{row.version} is {'yanked' if row.yanked else 'usable again'}")


@click.command()
@_reference
@click.argument("tag")
@click.option("--remove", is_flag=True, help="Remove the tag from NAME.")
def tag(reference: str, tag: str, remove: bool) -> None:
    """Point a tag, such as stable, at a version."""
    if remove:
        _collection().untag(reference.partition("@")[0], tag)
    else:
        row = _collection().tag(reference, tag)
        click.echo(f"{row.name}@{tag.lower()} is version {row.version}")


@click.command("import")
@click.argument("model")
@click.option("--revision", metavar="R", help="A branch, tag or commit on the Hub.")
@click.option("--name", help="Default: that of the repository, folder or file.")
@json_option
def import_templates(model: str, revision: str | None, name: str | None, as_json: bool) -> None:
    """Publish the templates that a folder, a GGUF file or a public model on the Hub ships, with their provenance."""
    from chatplate.cli.references import is_local
    from chatplate.hub.ids import without_address

    if is_local(model):
        rows = _import_local(model, revision, name)
    else:
        rows = connect().import_templates(without_address(model), revision, name)
    echo_rows(
        rows,
        "NAME VERSION LICENCE FROM",
        lambda row: [row.name, row.version, row.licence or "-", row.provenance or row.message],
        as_json=as_json,
    )


def _import_local(model: str, revision: str | None, name: str | None) -> "list[Version]":
    """Reads local files and pushes their templates, so that neither the Hub nor the registry learns the path."""
    from chatplate.hub.checkpoint import open_checkpoint
    from chatplate.hub.lineage import read_card
    from chatplate.hub.template_files import in_checkpoint, in_file

    if not os.path.exists(path := Path(os.path.abspath(os.path.expanduser(model)))):  # noqa: PTH100
        raise NotFoundError(f"There is no folder or file {model}. Check the path, or give a Hub model's whole address.")
    if revision:
        raise click.UsageError("Only a model on the Hub has revisions. Drop --revision.")
    licence = None
    if path.is_dir() or path.suffix.lower() == ".gguf":
        checkpoint = open_checkpoint(str(path))
        card = read_card(checkpoint).metadata
        licence = card.get("license_name") or card.get("license") or checkpoint.gguf_metadata.get("general.license")
    if not (copies := (in_checkpoint(checkpoint) if path.is_dir() else in_file(path)).in_use):
        raise NotFoundError(f"{model} ships no template. Find one with `infer`.", code="no_template")
    client, rows = connect(), []
    for copy in copies:
        words = [name or (path.name if path.is_dir() else path.stem), *{copy.name} - {"default"}]
        published = re.sub(r"[^\w.-]+", "-", "-".join(words), flags=re.ASCII).strip("_.-")[:100]
        place = f"{path.name}/{copy.file}" if path.is_dir() else path.name
        credit = {"licence": licence if isinstance(licence, str) else None, "message": f"Imported from {place}"}
        rows.append(client.templates.push(published, copy.source.removeprefix(BOM), **credit)[0])
    return list(rows)


_SHARED = [push, list_versions, show, diff, yank, tag]
templates = click.Group("templates", [*_SHARED, import_templates], help="Publish and read chat templates.")
tools = click.Group("tools", _SHARED, help="Publish and read tool sets.")
