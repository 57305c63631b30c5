"""Routes that look up a checkpoint's template, and the checkpoints that use a template."""

from flask import Blueprint, Response
from pydantic import BaseModel
from sqlalchemy import select

from chatplate import schemas
from chatplate.chat.checks.findings import refusal_for
from chatplate.db.models import TemplateVersion
from chatplate.errors import NotFoundError
from chatplate.report import Verdict
from chatplate.services import answers, lookups
from chatplate.services.facts import facts_of
from chatplate.services.history import histories
from chatplate.services.paging import PAGE_SIZE
from chatplate.web.api.spec import PageQuery, SearchQuery, endpoint, text_file
from chatplate.web.context import registry, session, signed_in
from chatplate.web.limits import rate_limited

routes = Blueprint("models", __name__)
TAG = "Lookup"


class ModelQuery(SearchQuery):
    verdict: Verdict | None = None


class RevisionQuery(BaseModel):
    revision: str | None = None


def _look_up(hub_id: str, revision: str | None) -> schemas.Lookup:
    return answers.look_up(registry().store, hub_id, revision, signed_in=signed_in())


@routes.get("/models/<owner>/<name>/template")
@endpoint(TAG, None, HTTP_200=schemas.Lookup)
def template(owner: str, name: str, query: RevisionQuery) -> schemas.Lookup:
    """A checkpoint's verdict, with its template when that is `verified`."""
    return _look_up(f"{owner}/{name}", query.revision)


@routes.get("/models/<owner>/<name>/template/raw")
@endpoint(TAG, None, HTTP_200=None)
def raw_template(owner: str, name: str, query: RevisionQuery) -> Response:
    """The verified template as a file."""
    lookup = _look_up(f"{owner}/{name}", query.revision)
    if lookup.refusal:
        raise NotFoundError(f"{lookup.model} has no verified template. {lookup.refusal}", code="not_verified")
    if lookup.template is None:
        raise NotFoundError(
            f"{lookup.model} has no verified template: its verdict is {lookup.verdict}. See {lookup.evidence}.",
            code="not_verified",
        )
    if lookup.moved_on and query.revision in (None, "", "main"):  # a bare file could not say so
        raise NotFoundError(
            f"{lookup.model} has changed since it was verified. "
            f"Verify it again, or ask for ?revision={lookup.revision}.",
            code="unknown_revision",
        )
    return text_file(lookup.template.source)


@routes.post("/lookup")
@endpoint(TAG, None, HTTP_200=schemas.Lookups)
@rate_limited("lookups")
def look_up_many(json: schemas.LookupRequest) -> schemas.Lookups:
    """Up to 1,000 lookups, answered in order. An unknown model has the status `unknown`."""
    return schemas.Lookups(items=answers.look_up_many(registry().store, json, signed_in=signed_in()))


@routes.get("/models")
@endpoint(TAG, None, HTTP_200=schemas.ModelList)
def list_models(query: ModelQuery) -> schemas.ModelList:
    """The known checkpoints, by id. `q` is the start of an id or of a name."""
    page = lookups.models(session(), query.cursor, query.q, signed_in=signed_in(), verdict=query.verdict)
    verified = [model.key for model in page.items if model.verdict == Verdict.VERIFIED]
    current = list(filter(None, (one.at(None) for one in histories(session(), verified, signed_in=True).values())))
    refusals = answers.refusals(registry().store, session(), current)
    refused = {
        row.key: {"verdict": Verdict.INCONCLUSIVE, "refusal": refusals[row.id]} for row in current if row.id in refusals
    }
    items = [
        {"model": model.hub_id, "revision": model.head, "verdict": model.verdict, **refused.get(model.key, {})}
        for model in page.items
    ]
    return schemas.ModelList.model_validate({"items": items, "next_page": page.next_page})


@routes.get("/hashes/<sha256>")
@endpoint(TAG, None, HTTP_200=schemas.HashLookup)
def by_hash(sha256: str, query: PageQuery) -> schemas.HashLookup:
    """Which format a template is, its versions in the registry, and the checkpoints that use it."""
    sha256 = sha256.lower().removeprefix("sha256:")
    versions = session().scalars(select(TemplateVersion).filter_by(sha256=sha256).limit(PAGE_SIZE)).all()
    page = lookups.users_of(session(), sha256, query.cursor, signed_in=signed_in())
    source = versions[0].source if versions else next((one.shipped_template for one in page.items), None)
    if source is None:
        raise NotFoundError("No known template has this hash. Give the SHA-256 of its UTF-8 bytes, in hexadecimal.")
    facts = facts_of(registry().store, source)
    return schemas.HashLookup(
        sha256=sha256,
        format=facts.format,
        refusal=refusal_for(facts.security_findings),
        versions=list(map(schemas.Version.model_validate, versions)),
        items=[
            schemas.TemplateUser(
                model=one.model.hub_id,
                revision=one.commit,
                relation="ships" if one.shipped_sha256 == sha256 else "verified",
            )
            for one in page.items
        ],
        next_page=page.next_page,
    )
