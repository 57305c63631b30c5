"""The lookup: which template does this checkpoint use?"""

from flask import Blueprint, Response, url_for
from pydantic import BaseModel
from spectree import Response as Answers

from chatplate.chat.template import Template
from chatplate.errors import NotFoundError
from chatplate.report import Verdict
from chatplate.services import lookups
from chatplate.web.api.spec import Problem, api, text_file
from chatplate.web.context import session, signed_in

routes = Blueprint("models", __name__)


class RevisionQuery(BaseModel):
    revision: str | None = None


class Lookup(BaseModel):
    model: str
    revision: str
    verdict: Verdict
    template: Template | None
    stop_tokens: list[str]
    ships_template: bool
    evidence: str


def _look_up(hub_id: str, revision: str | None) -> Lookup:
    verification = lookups.look_up(session(), hub_id, revision, signed_in=signed_in())
    report = verification.report
    return Lookup(
        model=verification.revision.model.hub_id,
        revision=verification.revision.commit,
        verdict=report.verdict,
        template=report.template if report.verdict == Verdict.VERIFIED else None,
        stop_tokens=report.stop_tokens,
        ships_template=verification.revision.shipped_template is not None,
        evidence=url_for("verifications.read", job_id=verification.job_id),
    )


@routes.get("/models/<owner>/<name>/template")
@api.validate(resp=Answers(HTTP_200=Lookup, HTTP_404=Problem))
def template(owner: str, name: str, query: RevisionQuery) -> Lookup:
    """A checkpoint's verdict, with its template when that is `verified`."""
    return _look_up(f"{owner}/{name}", query.revision)


@routes.get("/models/<owner>/<name>/template/raw")
@api.validate(resp=Answers("HTTP_200", HTTP_404=Problem))
def raw_template(owner: str, name: str, query: RevisionQuery) -> Response:
    """The verified template as a file."""
    lookup = _look_up(f"{owner}/{name}", query.revision)
    if lookup.template is None:
        raise NotFoundError(
            f"{lookup.model} has no verified template: its verdict is {lookup.verdict}. See {lookup.evidence}.",
            code="not_verified",
        )
    return text_file(lookup.template.source)
