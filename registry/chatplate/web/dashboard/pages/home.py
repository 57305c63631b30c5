"""The home page: a search box that finds or verifies a checkpoint, and the registry's counts."""

import time
from collections.abc import Callable, Mapping

from flask import Blueprint, current_app, render_template, url_for
from flask.typing import ResponseReturnValue

from chatplate.hub import addresses
from chatplate.hub.addresses import Reference
from chatplate.services import browsing, jobs, lookups, proposals, workers
from chatplate.services.history import histories
from chatplate.services.paging import Cursor
from chatplate.web.context import authorize, registry, session, signed_in
from chatplate.web.dashboard import inputs, links, visitors
from chatplate.web.dashboard.pages.checkpoints import untested
from chatplate.web.limits import rate_limited

RECENT_JOBS = 8
# A count is kept for this many times as long as it took, so a small store's is always fresh.
CACHE_FACTOR = 100
MAX_CACHE_SECONDS = 30

routes = Blueprint("home", __name__)


def _cached_counts(name: str, count: Callable[[], Mapping[str, int]]) -> Mapping[str, int]:
    kept: dict[tuple[str, bool], tuple[float, Mapping[str, int]]] = current_app.extensions.setdefault("counts", {})
    key, started = (name, signed_in()), time.monotonic()
    if key not in kept or kept[key][0] < started:
        counts = count()
        kept[key] = started + min((time.monotonic() - started) * CACHE_FACTOR, MAX_CACHE_SECONDS), counts
    return kept[key][1]


def proposal_counts() -> Mapping[str, int]:
    return _cached_counts("proposals", lambda: proposals.counts(session(), signed_in=signed_in()))


@routes.get("/")
def show() -> str:
    return render_template(
        "home.html",
        coverage=_cached_counts("coverage", lambda: lookups.coverage(session())),
        queue=browsing.active_job_counts(session(), signed_in=signed_in()),
        workers=workers.alive(session()),
        proposal_counts=proposal_counts(),
        jobs=jobs.listed(session(), Cursor(limit=RECENT_JOBS), signed_in=signed_in()).items,
    )


@routes.get("/find")
def find() -> ResponseReturnValue:
    return _answer_or(lambda asked: untested(*asked))


@routes.post("/find")
@visitors.form("write", show)
@rate_limited()
def find_or_verify() -> ResponseReturnValue:
    def verify(asked: Reference) -> ResponseReturnValue:
        job = jobs.submit(registry(), asked.hub_id, revision=asked.revision, actor=authorize("write").actor)
        return links.see(url_for("pages.verifications.show", job_id=job.id))

    return _answer_or(verify)


def _answer_or(otherwise: Callable[[Reference], ResponseReturnValue]) -> ResponseReturnValue:
    text = inputs.line("model")
    if not (asked := addresses.parse(text)):
        return links.see(url_for("pages.checkpoints.index", q=text))
    history = histories(session(), [asked.hub_id], signed_in=signed_in())[asked.hub_id]
    if history.at(asked.revision) or (history.rows and not visitors.may("write")):
        return links.see(links.checkpoint(history.rows[0].hub_id, revision=asked.revision))
    return otherwise(asked)
