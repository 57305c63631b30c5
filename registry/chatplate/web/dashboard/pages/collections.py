"""Templates and tool sets: their lists, each version, and the difference between two."""

from typing import Any

from flask import Blueprint, render_template

from chatplate.chat.checks.comparison import changed_prompts
from chatplate.db.models import Version
from chatplate.errors import NotFoundError, TemplateLimitError
from chatplate.services import browsing, lookups
from chatplate.services.facts import facts_of
from chatplate.services.paging import Cursor
from chatplate.services.publishing import published_tools
from chatplate.services.versions import SHELVES, Shelf
from chatplate.tools.compatibility import compare_tools
from chatplate.web.api.versions import KIND
from chatplate.web.context import registry, session, signed_in
from chatplate.web.dashboard import diffs, inputs
from chatplate.web.dashboard.wording import ORIGINS
from chatplate.web.limits import rate_limited

SHOWN_PROMPT_CHARS = 20_000
SHOWN_CHARS = 200_000  # of all the prompts on one page
LISTED_VERSIONS = 100

routes = Blueprint("collections", __name__)


@routes.get(KIND)
def index(kind: str) -> str:
    collection = SHELVES[kind]
    narrowed = browsing.NarrowedShelf(
        **vars(collection), origin=inputs.choice("origin", ORIGINS) or "", tag=inputs.line("tag")
    )
    page = narrowed.latest(session(), inputs.cursor(), inputs.line("q"))
    return render_template(
        "collection.html",
        collection=collection,
        page=page,
        origins=ORIGINS,
        tags=browsing.tags_on(session(), collection),
    )


def _chosen(collection: Shelf[Any], name: str, version: str) -> Version:
    """By default the latest, even when every version is yanked."""
    try:
        row: Version = collection.get(session(), f"{name}@{version or 'latest'}")
    except NotFoundError as error:
        if error.code != "yanked":
            raise
        row = collection.history(session(), name, Cursor(limit=1)).items[0]
    return row


@routes.get(f"{KIND}/<name>")
def show(kind: str, name: str) -> str:
    collection = SHELVES[kind]
    row = _chosen(collection, name, inputs.line("version"))
    versions = collection.history(session(), name, inputs.cursor("older"))
    shared = {"collection": collection, "row": row, "latest": _chosen(collection, name, ""), "versions": versions}
    if kind == "tools":
        trials = browsing.trials_with(session(), row, inputs.ROWS, signed_in=signed_in())
        return render_template("tool_set.html", **shared, tools=published_tools(row.source), trials=trials)
    users = lookups.users_of(session(), row.sha256, inputs.cursor(), signed_in=signed_in())
    return render_template("template.html", **shared, facts=facts_of(registry().store, row.source), users=users)


@routes.get(f"{KIND}/<name>/compare")
@rate_limited()
def compare(kind: str, name: str) -> str:
    collection = SHELVES[kind]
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


def _compared(collection: Shelf[Any], name: str, asked: str) -> Version:
    """A number is a version of this name, and anything else is NAME[@VERSION]."""
    return _chosen(collection, name, asked) if not asked or asked.isdecimal() else collection.get(session(), asked)


def _tool_changes(old: str, new: str) -> dict[str, Any]:
    compatible, changes = compare_tools(published_tools(old), published_tools(new))
    return {"compatible": compatible, "tool_changes": changes}


def _prompt_changes(old: str, new: str) -> dict[str, Any]:
    try:
        changes, unchanged = changed_prompts(old, new)
    except TemplateLimitError as error:
        return {"prompt_error": str(error)}
    deadline, room, shown = diffs.match_deadline(), SHOWN_CHARS, []
    for change in changes:
        before, after = _cut(change.old), _cut(change.new)
        if (room := room - len(before) - len(after)) >= 0:
            shown.append((change, diffs.rows(before, after, deadline, as_prompts=True)))
    return {"prompt_changes": shown, "changed": len(changes), "unchanged": unchanged}


def _cut(prompt: str | None) -> str:
    text = prompt or ""
    return text if len(text) <= SHOWN_PROMPT_CHARS else text[:SHOWN_PROMPT_CHARS] + "… (cut short)"
