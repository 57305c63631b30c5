"""Verdicts of older verifiers: scans queue them again, and the bot sends nothing on them."""

import json

import pytest
from sqlalchemy import select, update

from chatplate.chat.catalogue import find_template
from chatplate.db.models import Job, Proposal, now
from chatplate.report import VERIFIER_VERSION
from chatplate.services import bot_controls, jobs, proposals
from chatplate.services.publishing import publish_template
from chatplate.services.pull_request_text import TITLE
from chatplate.services.registry import Registry
from chatplate_workers.bot.dispatcher import handle
from chatplate_workers.bot.listing import ScanQuery
from chatplate_workers.bot.scan import Scanner
from tests.support.commands import chatplate
from tests.support.large_hub import FILES
from tests.support.pages import Visitor
from tests.support.records import all_proposals, in_mode, record, write

OLD = {"verifier_version": VERIFIER_VERSION - 1}


def scan(registry, author=None, **options):
    found = []
    Scanner(registry, ScanQuery(author), on_queued=lambda one: found.append(one.id), **options).run()
    return found


def queued(registry):
    with registry.store.read() as session:
        return session.scalars(select(Job).filter_by(state="queued").order_by(Job.place)).all()


def deliver(registry):
    handle(registry, 1)
    return all_proposals(registry)[0]


def judged(hub, registry, name="a/model", files=None, **result):
    repo = hub.add(FILES | (files or {}), name)
    record(registry, repo.id, commit=repo.head, **result)
    return repo


def test_a_scan_queues_each_outdated_verdict_once(hub, registry):
    judged(hub, registry, "a/current")
    judged(hub, registry, "a/unsure", verdict="inconclusive", **OLD)
    judged(hub, registry, "a/proposed", **OLD)
    judged(hub, registry, "a/ships", {"chat_template.jinja": b"T"}, ships="T", subject="shipped", **OLD)
    judged(hub, registry, "a/opted-out", **OLD)
    write(registry, bot_controls.opt_out, "a/opted-out", "test")
    expected = ["a/proposed", "a/ships", "a/unsure"]
    assert (sorted(scan(registry, dry_run=True)), queued(registry)) == (expected, [])
    assert scan(registry, limit=1) == ["a/proposed"]
    assert sorted(scan(registry)) == expected[1:]
    assert (scan(registry), sorted(job.model for job in queued(registry))) == ([], expected)


@pytest.fixture
def local():
    return Registry()


def test_a_waiting_proposal_is_queued_as_it_was_asked_though_the_listing_lacks_it(hub, local):
    judged(hub, local, "b/proposed", asked={"base": "b/base"}, **OLD)
    judged(hub, local, "b/unsure", verdict="inconclusive", **OLD)
    assert json.loads(chatplate("scan", "--author", "a", "--json").stdout)["models"] == ["b/proposed"]
    assert [(job.model, job.base) for job in queued(local)] == [("b/proposed", "b/base")]


@pytest.mark.parametrize(("code", "again"), [("unavailable", ["a/model"]), ("cancelled", [])])
def test_only_an_outage_earns_another_try(hub, local, code, again):
    judged(hub, local, **OLD)
    scan(local)
    with local.store.write() as session:
        session.execute(update(Job).filter_by(state="queued").values(state="failed", error_code=code))
    assert scan(local) == again


def test_submitting_again_starts_a_new_job(local):
    old = record(local, **OLD)
    new = jobs.submit(local, "Owner/Model")
    assert (new.id != old.id, new.state) == (True, "queued")


@pytest.mark.parametrize("mode", ["approve", "auto"])
def test_nothing_is_sent_until_the_current_verifier_agrees(hub, registry, mode):
    registry = in_mode(registry, mode)
    repo = judged(hub, registry, **OLD)
    if mode == "approve":
        proposals.approve(registry, 1, "admin")
    assert [deliver(registry).state for _ in range(2)] == ["approved"] * 2
    assert (hub.writes(), len(queued(registry))) == ([], 1)
    record(registry, repo.id, commit=repo.head)
    assert (deliver(registry).state, len(repo.pull_requests), scan(registry)) == ("open", 1, [])


def test_an_approval_does_not_carry_over_to_another_edit(hub, local):
    careful = in_mode(local, "approve")
    repo = judged(hub, careful, **OLD)
    proposals.approve(careful, 1, "admin")
    record(careful, repo.id, commit=repo.head, template=find_template("zephyr"))
    assert (deliver(careful).state, hub.writes()) == ("pending", [])


@pytest.mark.parametrize("verdict", ["inconclusive", "not_chat", "unsupported"])
def test_any_other_verdict_withdraws_it(hub, local, verdict):
    auto = in_mode(local, "auto")
    repo = judged(hub, auto, **OLD)
    record(auto, repo.id, commit=repo.head, verdict=verdict)
    assert (deliver(auto).state, hub.writes(), scan(auto)) == ("skipped", [], [])


def test_a_given_template_that_now_fails_is_withdrawn_and_the_checkpoint_is_inferred(hub, local):
    for name in ("chatml", "alpaca"):
        publish_template(local.store, name, find_template(name).source, "test")
    given = {"subject": "given", "asked": {"template": "chatml"}}
    repo = judged(hub, local, **given, **OLD)
    record(local, repo.id, commit=repo.head, verdict="mismatch", subject="given", asked={"template": "alpaca"})
    assert (all_proposals(local)[0].state, scan(local)) == ("pending", [repo.id])
    record(local, repo.id, commit=repo.head, verdict="mismatch", **given)
    assert (all_proposals(local)[0].state, scan(local)) == ("skipped", [repo.id])
    assert [job.template_version_id for job in queued(local)] == [None]


@pytest.mark.parametrize("state", ["open", "approved"])
@pytest.mark.parametrize(("verdict", "status"), [("verified", "open"), ("inconclusive", "closed")])
def test_an_open_pull_request_is_kept_or_closed_and_never_doubled(hub, local, state, verdict, status):
    auto = in_mode(local, "auto")
    repo = judged(hub, auto, **OLD)
    ours = repo.open_pull_request(TITLE)
    with auto.store.write() as session:
        session.execute(update(Proposal).values(state=state, number=1, sent_at=now()))
    assert (scan(auto), deliver(auto).state, hub.writes()) == ([repo.id], state, [])
    record(auto, repo.id, commit=repo.head, verdict=verdict)
    assert (deliver(auto).state, ours.status, repo.pull_requests) == (status, status, [ours])


def test_every_view_says_why_it_waits(hub, local, monkeypatch):
    monkeypatch.setenv("CHATPLATE_BOT_MODE", "approve")
    repo, visitor = judged(hub, local, **OLD), Visitor(local)

    def views():
        pages = [visitor.read(path) for path in ("/pull-requests", "/pull-requests/1", "/api/v1/pull-requests")]
        return ["older verifier" in text for text in (*pages, chatplate("prs", "show", 1).stdout)]

    assert views() == [True] * 4
    assert f"chatplate jobs submit {repo.id}" in chatplate("prs", "approve", 1).stdout
    record(local, repo.id, commit=repo.head)
    assert views() == [False] * 4
