"""Proposals, and the pull requests that they become."""

from datetime import datetime

from flask import Blueprint, url_for
from pydantic import BaseModel
from spectree import Response as Answers

from chatplate.chat.template import Template
from chatplate.db.models import Proposal, ProposalState
from chatplate.services import proposals
from chatplate.web.api.spec import TOKEN, PageQuery, Problem, api
from chatplate.web.context import authorize, registry, session, signed_in

routes = Blueprint("proposals", __name__)


class PullRequest(BaseModel):
    id: int
    model: str
    revision: str
    state: ProposalState
    note: str
    url: str | None
    template: Template | None
    evidence: str
    created_at: datetime


class PullRequestList(BaseModel):
    items: list[PullRequest]
    next_page: int | None


def _pull_request(proposal: Proposal) -> PullRequest:
    return PullRequest(
        id=proposal.id,
        model=proposal.model.hub_id,
        revision=proposal.verification.revision.commit,
        state=ProposalState(proposal.state),
        note=proposal.note,
        url=proposal.url,
        template=proposal.verification.report.template,
        evidence=url_for("verifications.read", job_id=proposal.verification.job_id),
        created_at=proposal.created_at,
    )


@routes.get("/pull-requests")
@api.validate(resp=Answers(HTTP_200=PullRequestList))
def list_all(query: PageQuery) -> PullRequestList:
    """Proposals, newest first."""
    page = proposals.newest(session(), query.page, signed_in=signed_in())
    return PullRequestList(items=list(map(_pull_request, page.items)), next_page=page.next_page)


@routes.get("/pull-requests/<int:proposal_id>")
@api.validate(resp=Answers(HTTP_200=PullRequest, HTTP_404=Problem))
def read(proposal_id: int) -> PullRequest:
    """One proposal."""
    return _pull_request(proposals.get(session(), proposal_id, signed_in=signed_in()))


@routes.post("/pull-requests/<int:proposal_id>/<any(approve, reject):decision>")
@api.validate(resp=Answers(HTTP_200=PullRequest, HTTP_404=Problem, HTTP_409=Problem), security=TOKEN)
def decide(proposal_id: int, decision: str) -> PullRequest:
    """Send a proposal to the Hub, or reject it for good. Needs an admin token."""
    authorize("admin")
    act = proposals.approve if decision == "approve" else proposals.reject
    return _pull_request(act(registry(), proposal_id))
