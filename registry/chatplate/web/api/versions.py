"""Publishing and reading templates and tool sets. In a path, a version is a number, a tag or a sha256."""

from typing import Any

from flask import Blueprint, Response
from pydantic import BaseModel, Field

from chatplate import schemas
from chatplate.chat.checks.comparison import compare_prompts
from chatplate.chat.source_diff import source_diff
from chatplate.db.models import Version
from chatplate.services import publishing, version_reads
from chatplate.services.versions import COLLECTIONS, TEMPLATES, TOOL_SETS, VersionCollection
from chatplate.tools.compatibility import compare_tools
from chatplate.tools.schemas import load_tools
from chatplate.web.api.spec import PageQuery, SearchQuery, endpoint, text_file
from chatplate.web.context import authorize, registry, session
from chatplate.web.limits import rate_limited

routes = Blueprint("versions", __name__)
TAG = "Templates and tool sets"
KIND = "/<any(templates, tools):kind>"


class DiffQuery(BaseModel):
    old: schemas.Line = Field(description="A version of this name, or NAME@VERSION of another.")
    new: schemas.Line = "latest"


def _described(kind: str, reference: str) -> BaseModel:
    return version_reads.describe(registry().store, kind, reference)


def _credit(given: schemas.Credit) -> dict[str, Any]:
    caller = authorize("write")
    return {
        "actor": caller.actor,
        "author": given.author or caller.name,
        "message": given.message,
        "licence": given.licence,
    }


@routes.post("/templates/<name>/versions")
@endpoint(TAG, "write", HTTP_200=schemas.TemplateVersion, HTTP_201=schemas.TemplateVersion)
@rate_limited()
def add_template(name: str, json: schemas.NewTemplate) -> tuple[BaseModel, int]:
    """Publish and check a template. Answers 200 when these bytes are there already."""
    row, is_new = publishing.publish_template(registry().store, name, json.source, **_credit(json))
    return _described("templates", row.reference), 201 if is_new else 200


@routes.post("/tools/<name>/versions")
@endpoint(TAG, "write", HTTP_200=schemas.ToolSetVersion, HTTP_201=schemas.ToolSetVersion)
@rate_limited()
def add_tool_set(name: str, json: schemas.NewToolSet) -> tuple[BaseModel, int]:
    """Publish a tool set. Answers 200 when these tools are there already."""
    row, is_new = publishing.publish_tools(registry().store, name, json.tools, **_credit(json))
    return _described("tools", row.reference), 201 if is_new else 200


@routes.post("/imports")
@endpoint(TAG, "write", HTTP_200=schemas.VersionList)
@rate_limited()
def import_templates(json: schemas.TemplateImport) -> schemas.VersionList:
    """Publish the templates that a public model on the Hub ships, with their provenance."""
    rows = publishing.import_templates(registry().store, json.model, json.revision, json.name, authorize("write").actor)
    return schemas.VersionList.model_validate(
        {"items": [TEMPLATES.get(session(), row.reference) for row in rows], "next_page": None}
    )


@routes.get(KIND)
@endpoint(TAG, None, HTTP_200=schemas.VersionList)
def list_latest(kind: str, query: SearchQuery) -> schemas.VersionList:
    """The latest version under each name. `q` searches names, authors, messages and provenance."""
    return schemas.VersionList.model_validate(COLLECTIONS[kind].latest(session(), query.cursor, query.q))


@routes.get(f"{KIND}/<name>/versions")
@endpoint(TAG, None, HTTP_200=schemas.VersionList)
def list_versions(kind: str, name: str, query: PageQuery) -> schemas.VersionList:
    """The versions under one name, newest first."""
    return schemas.VersionList.model_validate(COLLECTIONS[kind].history(session(), name, query.cursor))


@routes.get("/templates/<name>/versions/<version>")
@endpoint(TAG, None, HTTP_200=schemas.TemplateVersion)
def read_template(name: str, version: str) -> BaseModel:
    """One version, by number, tag, `latest` or sha256, with its findings and capabilities."""
    return _described("templates", f"{name}@{version}")


@routes.get("/tools/<name>/versions/<version>")
@endpoint(TAG, None, HTTP_200=schemas.ToolSetVersion)
def read_tool_set(name: str, version: str) -> BaseModel:
    """One version, by number, tag, `latest` or sha256."""
    return _described("tools", f"{name}@{version}")


@routes.get(f"{KIND}/<name>/versions/<version>/raw")
@endpoint(TAG, None, HTTP_200=None)
def read_raw(kind: str, name: str, version: str) -> Response:
    """A version's exact bytes. By number or sha256, they may be cached for ever."""
    row = version_reads.find(registry().store, kind, f"{name}@{version}")
    return text_file(row.source, pinned=version.lower().removeprefix("sha256:") in (str(row.version), row.sha256))


@routes.get(f"{KIND}/sha256/<sha256>")
@endpoint(TAG, None, HTTP_200=schemas.Version)
def read_by_hash(kind: str, sha256: str) -> schemas.Version:
    """The first version with these bytes, under whatever name."""
    return schemas.Version.model_validate(COLLECTIONS[kind].get(session(), f"sha256:{sha256}"))


@routes.post(f"{KIND}/<name>/versions/<version>/yank")
@endpoint(TAG, "write", HTTP_200=schemas.Version)
def yank(kind: str, name: str, version: str, json: schemas.Yank) -> schemas.Version:
    """Never choose this version again. It can still be fetched by number or sha256."""
    return _set_yanked(kind, f"{name}@{version}", yanked=True, reason=json.reason)


@routes.delete(f"{KIND}/<name>/versions/<version>/yank")
@endpoint(TAG, "admin", HTTP_200=schemas.Version)
def restore(kind: str, name: str, version: str) -> schemas.Version:
    """Undo a yank. Needs the admin scope."""
    return _set_yanked(kind, f"{name}@{version}", yanked=False)


def _set_yanked(kind: str, reference: str, *, yanked: bool, reason: str | None = None) -> schemas.Version:
    with registry().store.write() as writing:
        row = COLLECTIONS[kind].set_yanked(writing, reference, authorize("write").actor, yanked=yanked, reason=reason)
        return schemas.Version.model_validate(row)


@routes.put(f"{KIND}/<name>/tags/<tag>")
@endpoint(TAG, "write", HTTP_200=schemas.Version)
def set_tag(kind: str, name: str, tag: str, json: schemas.TagTarget) -> schemas.Version:
    """Point a tag, such as `stable`, at a version."""
    with registry().store.write() as writing:
        row = COLLECTIONS[kind].set_tag(writing, f"{name}@{json.version}", tag, authorize("write").actor)
        return schemas.Version.model_validate(row)


@routes.delete(f"{KIND}/<name>/tags/<tag>")
@endpoint(TAG, "write", HTTP_204=None)
def remove_tag(kind: str, name: str, tag: str) -> Response:
    """Remove a tag."""
    with registry().store.write() as writing:
        COLLECTIONS[kind].remove_tag(writing, name, tag, authorize("write").actor)
    return Response(status=204)


def _compared(
    collection: VersionCollection[Any], name: str, query: DiffQuery
) -> tuple[Version, Version, dict[str, Any]]:
    old, new = (collection.get(session(), one if "@" in one else f"{name}@{one}") for one in (query.old, query.new))
    diff = source_diff(old.source, new.source, old.reference, new.reference)
    return old, new, {"old": old.reference, "new": new.reference, "source": diff}


@routes.get("/templates/<name>/diff")
@endpoint(TAG, None, HTTP_200=schemas.TemplateDiff)
@rate_limited()
def diff_templates(name: str, query: DiffQuery) -> schemas.TemplateDiff:
    """How the source differs, and which rendered prompts change."""
    old, new, fields = _compared(TEMPLATES, name, query)
    compared = compare_prompts(old.source, new.source)
    return schemas.TemplateDiff(
        **fields,
        changed_prompts=compared.changed,
        unchanged_prompts=compared.unchanged,
        failing_prompts=compared.failing,
    )


@routes.get("/tools/<name>/diff")
@endpoint(TAG, None, HTTP_200=schemas.ToolSetDiff)
@rate_limited()
def diff_tool_sets(name: str, query: DiffQuery) -> schemas.ToolSetDiff:
    """How the tools differ, and whether calls that were valid still are."""
    old, new, fields = _compared(TOOL_SETS, name, query)
    compatible, changes = compare_tools(*(load_tools(row.source) for row in (old, new)))
    return schemas.ToolSetDiff(**fields, compatible=compatible, changes=changes)
