"""A badge for model cards. It is the same for everyone, so a private checkpoint's reads like an unknown one's."""

from flask import Blueprint, Response, render_template, request

from chatplate.report import Verdict
from chatplate.services.history import History, histories
from chatplate.web.context import session
from chatplate.web.dashboard import caveats, inputs
from chatplate.web.dashboard.wording import VERDICTS

routes = Blueprint("badge", __name__)


@routes.get("/models/<path:hub_id>/badge.svg")
def show(hub_id: str) -> Response:
    revision = inputs.line("revision")
    label, message, tone = _words(histories(session(), [hub_id], signed_in=False)[hub_id], revision)
    response = Response(render_template("badge.svg", label=label, message=message, tone=tone), mimetype="image/svg+xml")
    response.headers["Cache-Control"] = "no-cache"  # a verdict can be overruled
    response.add_etag()
    response.make_conditional(request)
    return response


def _words(history: History, revision: str) -> tuple[str, str, str]:
    current, is_pinned = history.at(revision), revision not in ("", "main")
    label = f"chat template @ {current.commit[:7]}" if current and is_pinned else "chat template"
    if current is None:
        return label, "unknown", "quiet"
    if not is_pinned and current.commit != current.head:
        return label, "changed since tested", "quiet"
    if caveats.refusals([current]):
        return label, caveats.UNSAFE, "bad"
    if current.verdict == Verdict.VERIFIED and current.subject != "shipped":
        # What was verified is not the file in the repository, so the badge must not seem to vouch for that.
        if caveats.ships_mismatch(history, current.commit):
            return label, "mismatch", "bad"
        return label.replace("template", "format"), f"verified: {(current.name or 'see evidence')[:32]}", "good"
    term = VERDICTS.get(current.verdict)
    return (label, term.label.lower(), term.tone) if term else (label, "unknown", "quiet")
