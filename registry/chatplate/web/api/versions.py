"""Publishing and reading templates and tool sets."""

import json as json_text
from datetime import datetime
from typing import Any

from flask import Blueprint, Response
from pydantic import BaseModel
from spectree import Response as Answers

from chatplate.db.models import ToolSetVersion
from chatplate.services.versions import SHELVES, TEMPLATES, TOOL_SETS, publish_template, publish_tools
from chatplate.web.api.spec import TOKEN, PageQuery, Problem, api, text_file
from chatplate.web.context import registry, session

routes = Blueprint("versions", __name__)


class NewTemplate(BaseModel, extra="forbid"):
    source: str


class NewToolSet(BaseModel, extra="forbid"):
    tools: Any


class VersionSummary(BaseModel, from_attributes=True):
    name: str
    version: int
    sha256: str
    origin: str
    created_at: datetime


class VersionList(BaseModel, from_attributes=True):
    items: list[VersionSummary]
    next_page: int | None


class TemplateDetail(VersionSummary):
    source: str


class ToolSetDetail(VersionSummary):
    tools: list[dict[str, Any]]


def _tool_set(row: ToolSetVersion) -> ToolSetDetail:
    return ToolSetDetail(**dict(VersionSummary.model_validate(row)), tools=json_text.loads(row.source))


@routes.post("/templates/<name>/versions")
@api.validate(resp=Answers(HTTP_200=TemplateDetail, HTTP_201=TemplateDetail), security=TOKEN)
def add_template(name: str, json: NewTemplate) -> tuple[TemplateDetail, int]:
    """Publish a template. Answers 200 when these bytes are there already."""
    row, is_new = publish_template(registry().store, name, json.source)
    return TemplateDetail.model_validate(row), 201 if is_new else 200


@routes.post("/tools/<name>/versions")
@api.validate(resp=Answers(HTTP_200=ToolSetDetail, HTTP_201=ToolSetDetail), security=TOKEN)
def add_tool_set(name: str, json: NewToolSet) -> tuple[ToolSetDetail, int]:
    """Publish a tool set. Answers 200 when these tools are there already."""
    row, is_new = publish_tools(registry().store, name, json.tools)
    return _tool_set(row), 201 if is_new else 200


@routes.get("/templates/<name>/versions/<int:number>")
@api.validate(resp=Answers(HTTP_200=TemplateDetail, HTTP_404=Problem))
def read_template(name: str, number: int) -> TemplateDetail:
    """One version of a template."""
    return TemplateDetail.model_validate(TEMPLATES.get(session(), f"{name}@{number}"))


@routes.get("/tools/<name>/versions/<int:number>")
@api.validate(resp=Answers(HTTP_200=ToolSetDetail, HTTP_404=Problem))
def read_tool_set(name: str, number: int) -> ToolSetDetail:
    """One version of a tool set."""
    return _tool_set(TOOL_SETS.get(session(), f"{name}@{number}"))


@routes.get("/<any(templates, tools):kind>/<name>/versions/<int:number>/raw")
@api.validate(resp=Answers("HTTP_200", HTTP_404=Problem))
def read_raw(kind: str, name: str, number: int) -> Response:
    """A version's exact bytes."""
    return text_file(SHELVES[kind].get(session(), f"{name}@{number}").source)


@routes.get("/<any(templates, tools):kind>/<name>/versions")
@api.validate(resp=Answers(HTTP_200=VersionList, HTTP_404=Problem))
def list_versions(kind: str, name: str) -> VersionList:
    """All versions under one name, newest first."""
    return VersionList.model_validate({"items": SHELVES[kind].history(session(), name), "next_page": None})


@routes.get("/<any(templates, tools):kind>")
@api.validate(resp=Answers(HTTP_200=VersionList))
def list_latest(kind: str, query: PageQuery) -> VersionList:
    """The latest version under each name."""
    return VersionList.model_validate(SHELVES[kind].latest(session(), query.page))
