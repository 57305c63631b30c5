"""The pages of proposals and opt-outs, and the bot's controls."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from flask import Blueprint, render_template, request, url_for
from flask.typing import ResponseReturnValue

from chatplate.db.models import ProposalState as State
from chatplate.errors import ConflictError, InvalidInputError, NotFoundError
from chatplate.hub import addresses
from chatplate.services import bot_controls, proposals, workers
from chatplate.services.facts import facts_of
from chatplate.services.pull_request_text import TITLE, text_of
from chatplate.web.context import authorize, registry, session, signed_in
from chatplate.web.dashboard import inputs, links, visitors
from chatplate.web.dashboard.pages.home import proposal_counts
from chatplate.web.dashboard.wording import PROPOSAL_STATES

routes = Blueprint("pull_requests", __name__)


@routes.get("/pull-requests")
def index() -> str:
    state, search = inputs.choice("state", PROPOSAL_STATES), addresses.split(inputs.line("q")).hub_id
    return render_template(
        "pull_requests.html",
        page=proposals.newest(session(), inputs.cursor(), signed_in=signed_in(), state=state, search=search),
        counts=proposal_counts(),
        note_of=proposals.note_of,
        waiting_for=proposals.waiting_for,
        bot=bot_controls.status(session(), registry().settings, signed_in=signed_in()),
    )


@routes.get("/pull-requests/<int:proposal_id>")
def show(proposal_id: int) -> str:
    proposal, settings = proposals.get(session(), proposal_id, signed_in=signed_in()), registry().settings
    template = proposal.verification.report.template
    faults = facts_of(registry().store, template.source).security_findings if template else []
    reason_against = proposals.reason_not_to_send(session(), proposal, faults)
    return render_template(
        "pull_request.html",
        proposal=proposal,
        note=proposals.note_of(proposal),
        wait=proposals.waiting_for(proposal),
        can_look=proposals.can_look(proposal),
        title=TITLE,
        description=text_of(proposal, settings),
        bot=bot_controls.status(session(), settings, signed_in=signed_in()),
        reason_against=None if reason_against == bot_controls.OPTED_OUT else reason_against,
        opt_out=bot_controls.opt_out_of(session(), proposal.model.hub_id) if signed_in() else None,
        has_worker=workers.any_alive(session(), "hub"),
        is_approvable=proposal.state in proposals.APPROVABLE,
        is_rejectable=proposal.state in proposals.REJECTABLE,
    )


@contextmanager
def _repeatable(proposal_id: int, *results: State) -> Iterator[None]:
    """Ignores a conflict when the proposal is in one of these states already, as after a double click."""
    try:
        yield
    except ConflictError:
        if proposals.get(session(), proposal_id).state not in results:
            raise


@routes.post("/pull-requests/<int:proposal_id>/approve")
@visitors.form("admin", show)
def approve(proposal_id: int) -> ResponseReturnValue:
    if (seen := request.form.get("seen", type=int)) is None:
        raise InvalidInputError("This approval does not say what was shown. Approve it from the proposal's page.")
    with registry().store.read() as reading:
        state = proposals.get(reading, proposal_id).state
    # Sent again after the first had failed, the same form must not start another attempt.
    if request.form.get("state", state) == state:
        with _repeatable(proposal_id, State.APPROVED, State.SENDING, State.OPEN, State.MERGED):
            proposals.approve(registry(), proposal_id, authorize("admin").actor, seen=seen)
    return links.see(url_for(".show", proposal_id=proposal_id))


@routes.post("/pull-requests/<int:proposal_id>/reject")
@visitors.form("admin", show)
def reject(proposal_id: int) -> ResponseReturnValue:
    with _repeatable(proposal_id, State.REJECTED, State.CLOSED):
        proposals.reject(registry(), proposal_id, authorize("admin").actor)
    return links.see(url_for(".show", proposal_id=proposal_id))


@routes.post("/pull-requests/<int:proposal_id>/look")
@visitors.form("admin", show)
def look(proposal_id: int) -> ResponseReturnValue:
    with suppress(ConflictError):  # the bot has found out meanwhile, and the page says what
        proposals.look_now(registry(), proposal_id, authorize("admin").actor)
    return links.see(url_for(".show", proposal_id=proposal_id))


@routes.post("/pull-requests/<any(pause, resume):action>")
@visitors.form("admin")
def set_paused(action: str) -> ResponseReturnValue:
    with registry().store.write() as writing:
        bot_controls.set_paused(writing, action == "pause", authorize("admin").actor)
    return links.back_to(request.form.get("next") or url_for(".index"))


@routes.get("/pull-requests/opt-outs")
def opt_outs() -> str:
    # A target may name a private repository.
    page = bot_controls.opt_outs(session(), inputs.cursor()) if visitors.may("admin") else None
    return render_template("opt_outs.html", page=page)


@routes.post("/pull-requests/<any('opt-out', 'opt-in'):action>")
@visitors.form("admin", lambda action: opt_outs())
def set_opted_out(action: str) -> ResponseReturnValue:
    target, actor = inputs.line("target"), authorize("admin").actor
    with suppress(NotFoundError), registry().store.write() as writing:  # it has been opted in already
        if action == "opt-out":
            bot_controls.opt_out(writing, target, actor, inputs.line("reason") or None)
        else:
            bot_controls.opt_in(writing, target, actor, mode=registry().settings.bot_mode)
    return links.back_to(request.form.get("next") or url_for(".opt_outs"))
