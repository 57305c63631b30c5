"""Templates and tool sets: their lists, each version, and the difference between two."""

from contextlib import suppress
from typing import Any, cast

from flask import Blueprint, render_template
from flask.typing import ResponseReturnValue

from chatplate.chat.checks.comparison import compare_prompts
from chatplate.db.models import Version
from chatplate.errors import NotFoundError, TemplateLimitError
from chatplate.services import browsing, lookups
from chatplate.services.facts import facts_of
from chatplate.services.paging import Cursor
from chatplate.services.versions import COLLECTIONS, VersionCollection
from chatplate.tools.compatibility import compare_tools
from chatplate.tools.schemas import load_tools
from chatplate.web.api.versions import KIND
from chatplate.web.context import authorize, registry, session, signed_in
from chatplate.web.dashboard import diffs, inputs, links, visitors
from chatplate.web.dashboard.wording import ORIGINS
from chatplate.web.limits import rate_limited

SHOWN_PROMPT_CHARS = 20_000
SHOWN_CHARS = 200_000  # of all the prompts on one page
LISTED_VERSIONS = 100

routes = Blueprint("collections", __name__)


@routes.get(KIND)
def index(kind: str) -> str:
    collection = COLLECTIONS[kind]
    origin, tag = inputs.choice("origin", ORIGINS), inputs.line("tag").lower()
    page = browsing.listed(session(), collection, inputs.cursor(), inputs.line("q"), origin=origin, tag=tag)
    tags = browsing.tags_on(session(), collection)
    return render_template("collection.html", collection=collection, page=page, origins=ORIGINS, tags=tags)


def _chosen(collection: VersionCollection[Any], name: str, version: str) -> Version:
    """The version that was asked for, or else the latest, even when every version is yanked."""
    try:
        row: Version = collection.get(session(), f"{name}@{version or 'latest'}")
    except NotFoundError as error:
        if error.code != "yanked":
            raise
        row = collection.history(session(), name, Cursor(limit=1)).items[0]
    return row


@routes.get(f"{KIND}/<name>")
def show(kind: str, name: str) -> str:
    collection = COLLECTIONS[kind]
    row = _chosen(collection, name, inputs.line("version"))
    versions = collection.history(session(), name, inputs.cursor("older"))
    shared = {"collection": collection, "row": row, "latest": _chosen(collection, name, ""), "versions": versions}
    if kind == "tools":
        trials = browsing.trials_with(session(), row, inputs.ROWS, signed_in=signed_in())
        return render_template("tool_set.html", **shared, tools=load_tools(row.source), trials=trials)
    users = lookups.users_of(session(), row.sha256, inputs.cursor(), signed_in=signed_in())
    return render_template("template.html", **shared, facts=facts_of(registry().store, row.source), users=users)


@routes.post(f"{KIND}/<name>/<any(tag, untag, yank, restore):action>")
@visitors.form("write", lambda kind, name, action: show(kind, name))
def change(kind: str, name: str, action: str) -> ResponseReturnValue:
    collection, actor = COLLECTIONS[kind], authorize("admin" if action == "restore" else "write").actor
    with registry().store.write() as writing:
        row = collection.get(writing, f"{name}@{inputs.line('version')}")
        if action == "tag":
            collection.set_tag(writing, row.reference, inputs.line("tag"), actor)
        elif action != "untag":
            reason = inputs.line("reason") or None
            collection.set_yanked(writing, row.reference, actor, yanked=action == "yank", reason=reason)
        elif inputs.line("tag") in row.tags:  # it may be gone already, or have moved to another version
            collection.remove_tag(writing, name, inputs.line("tag"), actor)
    return links.see(links.version(row))


@routes.get(f"{KIND}/<name>/compare")
@rate_limited()
def compare(kind: str, name: str) -> str:
    collection = COLLECTIONS[kind]
    new = _compared(collection, name, inputs.line("new"))
    old = _compared(collection, name, inputs.line("old") or f"{new.name}@{max(new.version - 1, 1)}")
    return render_template(
        "compare.html",
        collection=collection,
        old=old,
        new=new,
        versions=collection.history(session(), name, Cursor(limit=LISTED_VERSIONS)).items,
        source_rows=diffs.rows(old.source, new.source, diffs.match_deadline(), as_prompts=False),
        **(_tool_changes if kind == "tools" else _prompt_changes)(old.source, new.source),
    )


def _compared(collection: VersionCollection[Any], name: str, asked: str) -> Version:
    """Finds a version by a number, a tag or a hash of this name, or else as NAME[@VERSION]."""
    if "@" in asked:
        return _chosen(collection, *asked.split("@", 1))
    try:
        return _chosen(collection, name, asked)
    except NotFoundError:
        with suppress(NotFoundError):  # the first error names the tag or version that is missing
            return cast(Version, collection.get(session(), asked))
        raise


def _tool_changes(old: str, new: str) -> dict[str, Any]:
    compatible, changes = compare_tools(load_tools(old), load_tools(new))
    return {"compatible": compatible, "tool_changes": changes}


def _prompt_changes(old: str, new: str) -> dict[str, Any]:
    try:
        compared = compare_prompts(old, new)
    except TemplateLimitError as error:
        return {"prompt_error": str(error)}
    deadline, room, shown = diffs.match_deadline(), SHOWN_CHARS, []
    for change in compared.changed:
        before, after = _cut(change.old), _cut(change.new)
        if (room := room - len(before) - len(after)) >= 0:
            shown.append((change, diffs.rows(before, after, deadline, as_prompts=True)))
    return {"prompt_changes": shown, "compared": compared}


def _cut(prompt: str | None) -> str:
    text = prompt or ""
    return text if len(text) <= SHOWN_PROMPT_CHARS else text[:SHOWN_PROMPT_CHARS] + "… (cut short)"
