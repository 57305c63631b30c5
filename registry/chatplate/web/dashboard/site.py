"""Adds the dashboard to the app."""

import shlex

from flask import Blueprint, Flask, Response, g, request

from chatplate.services import jobs
from chatplate.web.dashboard import caveats, chart, diffs, inputs, links, pieces, visitors, wording
from chatplate.web.dashboard.pages import (
    badge,
    checkpoints,
    collections,
    home,
    playground,
    publishing,
    pull_requests,
    sign_in,
    verifications,
)

pages = Blueprint("pages", __name__)
for module in (badge, checkpoints, home, playground, publishing, pull_requests, collections, sign_in, verifications):
    pages.register_blueprint(module.routes)


@pages.before_request
def _act_as_visitor() -> None:
    g.caller = visitors.visitor()


def _keep_private(response: Response) -> Response:
    """Keeps pages out of shared caches: they hold a visitor's name and form token, and perhaps private results."""
    if response.mimetype == "text/html" or (pages.name in request.blueprints and not response.cache_control):
        response.headers["Cache-Control"] = "private, no-store" if visitors.visitor() else "private, no-cache"
    return response


def install(app: Flask) -> None:
    app.register_blueprint(pages)
    visitors.install(app)
    app.after_request(_keep_private)
    app.jinja_env.lstrip_blocks = True  # but not trim_blocks, which joins sentences that end a line with a tag
    app.jinja_env.filters["shell_quote"] = shlex.quote
    app.jinja_env.globals.update(
        with_query=inputs.with_query,
        surprise_level=chart.surprise_level,
        max_diff_rows=diffs.MAX_ROWS,
        job_waits_for=jobs.waiting_for,
        caveats=caveats,
        links=links,
        pieces=pieces,
        wording=wording,
    )
