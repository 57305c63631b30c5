"""Finds and describes versions of templates and tool sets, for the REST API and for local commands alike."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence

from chatplate import schemas
from chatplate.db.plain import Reader, Source, SqlRow, query
from chatplate.errors import NotFoundError
from chatplate.services.facts import facts_of

CATALOGUE_PREFIX = "catalogue:"
USER_ORIGINS = ("published", "imported")
NAME = r"[a-z0-9][a-z0-9._-]{0,99}"
TAG = r"[a-z][a-z0-9._-]{0,39}"
NOUNS = {"templates": "template", "tools": "tool set"}

_TABLES = {"templates": "template_versions", "tools": "tool_set_versions"}
_STORED_NAME = f"(?:{CATALOGUE_PREFIX})?{NAME}"
_VERSION = f"(?P<version>[0-9]{{1,9}})|(?:sha256:)?(?P<sha256>[0-9a-f]{{64}})|(?P<tag>{TAG})"
_REFERENCE = re.compile(f"(?P<name>{_STORED_NAME})(?:@(?:{_VERSION}))?")
_COLUMNS = "id, name, version, sha256, origin, author, message, licence, provenance, created_at, yanked_at, yank_reason"
# What a worker or an earlier release has added under a user's name never displaces that user's version.
_LATEST_FIRST = f"origin NOT IN {USER_ORIGINS}, version DESC"


def find(source: Source, kind: str, reference: str) -> SqlRow:
    """Finds a version with its `source`. A number or a hash pins one, yanked or not. A name or tag skips the yanked."""

    def first(condition: str, *values: object, order: str = _LATEST_FIRST) -> list[SqlRow]:
        sql = f"SELECT {_COLUMNS}, source FROM {_TABLES[kind]} WHERE {condition} ORDER BY {order} LIMIT 1"
        return query(source, sql, *values)

    found = []
    if schemas.is_sha256(reference):
        found = first("sha256 = ?", reference[-64:].lower(), order="yanked_at IS NOT NULL, id")
    elif parts := _REFERENCE.fullmatch(reference.lower().removesuffix("@")):
        name = _stored_name(source, kind, parts["name"])
        if parts["version"]:
            found = first("name = ? AND version = ?", name, int(parts["version"]))
        elif parts["sha256"]:
            found = first("name = ? AND sha256 = ?", name, parts["sha256"])
        elif parts["tag"] not in (None, "latest"):
            tagged = "SELECT version FROM tags WHERE kind = ? AND name = ? AND tag = ?"
            found = first(f"name = ? AND yanked_at IS NULL AND version IN ({tagged})", name, kind, name, parts["tag"])
        elif not (found := first("name = ? AND yanked_at IS NULL", name)) and first("name = ?", name):
            raise NotFoundError(f"Every version of {reference} is yanked. Pin one, as NAME@VERSION.", code="yanked")
    if not found:
        raise NotFoundError(
            f"The registry has no {NOUNS[kind]} {reference[:180]!r}, or it is yanked. "
            "Give NAME, or NAME@ and a version, a tag or a sha256."
        )
    return found[0]


def _stored_name(source: Source, kind: str, name: str) -> str:
    """The name in the table: `catalogue:NAME` keeps its prefix only where users have NAME."""
    bare = name.removeprefix(CATALOGUE_PREFIX)
    return name if bare == name or is_users_name(source, kind, bare) else bare


def is_users_name(source: Source, kind: str, name: str) -> bool:
    return bool(query(source, f"SELECT id FROM {_TABLES[kind]} WHERE name = ? AND origin <> 'catalogue' LIMIT 1", name))


def latest(source: Source, kind: str, names: list[str] | None = None) -> list[SqlRow]:
    """The latest version that is not yanked, under each of these names or under every name."""
    among = "" if names is None else "AND name IN (?)"
    place = f"row_number() OVER (PARTITION BY name ORDER BY {_LATEST_FIRST}) AS place"
    ranked = f"SELECT {_COLUMNS}, {place} FROM {_TABLES[kind]} WHERE yanked_at IS NULL {among}"
    values = [] if names is None else [names]
    return query(source, f"SELECT {_COLUMNS} FROM ({ranked}) AS ranked WHERE place = 1 ORDER BY name", *values)


def summaries(source: Source, kind: str, rows: Sequence[SqlRow]) -> list[schemas.Version]:
    names, tags = [row.name for row in rows], defaultdict(list)
    for start in range(0, len(names), 1000):  # a query takes only so many values
        sql = "SELECT name, version, tag FROM tags WHERE kind = ? AND name IN (?)"
        for name, version, tag in query(source, sql, kind, names[start : start + 1000]):
            tags[name, version].append(tag)
    return [
        schemas.Version(**row._asdict(), yanked=bool(row.yanked_at), tags=sorted(tags[row.name, row.version]))
        for row in rows
    ]


def describe(store: Reader, kind: str, reference: str) -> schemas.TemplateVersion | schemas.ToolSetVersion:
    """A template with its findings, or a tool set with its tools."""
    row = find(store, kind, reference)
    [summary] = summaries(store, kind, [row])
    if kind == "templates":
        return schemas.TemplateVersion(**dict(summary), source=row.source, checks=facts_of(store, row.source))
    return schemas.ToolSetVersion(**dict(summary), tools=json.loads(row.source))


def publish_catalogue(store: Reader) -> None:
    """Adds the formats that the store lacks, as after an upgrade."""
    from chatplate.chat import catalogue

    names = [prefix + name for name in catalogue.formats() for prefix in ("", CATALOGUE_PREFIX)]
    stored = query(
        store, "SELECT name, sha256 FROM template_versions WHERE origin = 'catalogue' AND name IN (?)", names
    )
    present = {(name.removeprefix(CATALOGUE_PREFIX), sha256) for name, sha256 in stored}
    if missing := [one for one in catalogue.formats().values() if (one.name, one.template().sha256) not in present]:
        from chatplate.services.versions import TEMPLATES

        with store.write() as session:
            for one in missing:
                credit = {"origin": "catalogue", "author": "Chatplate", "message": one.used_by}
                TEMPLATES.add(
                    session, one.name, one.template().source, "", one.version, provenance=one.source, **credit
                )
