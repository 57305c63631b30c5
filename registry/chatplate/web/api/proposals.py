"""Proposals, and the pull requests that they become."""

from functools import partial

from flask import Blueprint, url_for
from pydantic import BaseModel, Field

from chatplate.db.models import Proposal, ProposalState
from chatplate.schemas import PullRequest, PullRequestDetail, PullRequestList
from chatplate.services import proposals
from chatplate.services.pull_request_text import TITLE, text_of
from chatplate.web.api.spec import PageQuery, endpoint
from chatplate.web.context import authorize, registry, session, signed_in

routes = Blueprint("proposals", __name__)
TAG = "Pull requests"


class StateQuery(PageQuery):
    state: ProposalState | None = None


class SeenQuery(BaseModel):
    seen: int | None = Field(default=None, description="From the proposal as you read it.")


def _pull_request(proposal: Proposal) -> PullRequest:
    return PullRequest(
        id=proposal.id,
        model=proposal.model.hub_id,
        revision=proposal.verification.revision.commit,
        state=proposal.state,
        note=proposals.note_of(proposal) or proposal.hub_error or "",
        waiting=proposals.waiting_for(proposal),
        hub_error=proposal.hub_error,
        tools_verdict=proposal.verification.report.tools_verdict,
        outdated=proposal.verification.is_outdated,
        url=proposal.url,
        template=proposal.verification.report.template,
        evidence=url_for("verifications.read", job_id=proposal.verification.job_id),
        created_at=proposal.created_at,
    )


@routes.get("/pull-requests")
@endpoint(TAG, None, HTTP_200=PullRequestList)
def list_all(query: StateQuery) -> PullRequestList:
    """Proposals, newest first."""
    page = proposals.newest(session(), query.cursor, signed_in=signed_in(), state=query.state)
    return PullRequestList(items=list(map(_pull_request, page.items)), next_page=page.next_page)


@routes.get("/pull-requests/<int:proposal_id>")
@endpoint(TAG, None, HTTP_200=PullRequestDetail)
def read(proposal_id: int) -> PullRequestDetail:
    """One proposal, with the words and the diff that are sent."""
    proposal = proposals.get(session(), proposal_id, signed_in=signed_in())
    words = {"title": TITLE, "description": text_of(proposal, registry().settings)}
    return PullRequestDetail(
        **dict(_pull_request(proposal)), **words, diff=proposal.diff, seen=proposal.verification_id
    )


@routes.post("/pull-requests/<int:proposal_id>/<any(approve, reject):decision>")
@endpoint(TAG, "admin", HTTP_200=PullRequest)
def decide(proposal_id: int, decision: str, query: SeenQuery) -> PullRequest:
    """Send a proposal to the Hub, or reject it for good. Needs the admin scope."""
    act = partial(proposals.approve, seen=query.seen) if decision == "approve" else proposals.reject
    return _pull_request(act(registry(), proposal_id, authorize("admin").actor))


@routes.post("/pull-requests/<int:proposal_id>/look")
@endpoint(TAG, "admin", HTTP_202=PullRequest)
def look(proposal_id: int) -> tuple[PullRequest, int]:
    """Have the bot look at the Hub now, and not at `waiting.next_at`. Needs the admin scope."""
    return _pull_request(proposals.look_now(registry(), proposal_id, authorize("admin").actor)), 202
