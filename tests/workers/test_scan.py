import json
import struct
import threading
from datetime import timedelta
from functools import partial

import pytest
from flask import request
from sqlalchemy import select, update

from chatplate.db.models import Job, Model, Scan, now
from chatplate.errors import InvalidInputError
from chatplate.services import bot_controls, leases, scans
from chatplate.services.registry import Registry
from chatplate.web.app import create_app
from chatplate_workers.bot import scan as scanning
from chatplate_workers.bot.dispatcher import handle
from chatplate_workers.bot.listing import Listed, ScanQuery
from chatplate_workers.hub_sync import check_visibility
from tests.support.commands import chatplate
from tests.support.large_hub import FILES, LargeHub
from tests.support.records import all_proposals, claim_next, in_mode, record, work_off_proposals, write


def scan(*arguments):
    result = chatplate("scan", "--json", *arguments)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def queue(registry=None):
    with (registry or Registry()).store.read() as session:
        return list(session.scalars(select(Job.model).filter_by(state="queued").order_by(Job.place, Job.created_at)))


def asked_about(hub):
    return {key for key in hub.repos for _, path in hub.requests if f"/{key}/" in f"{path.lower()}/"}


def test_the_listing_shortlists_and_the_files_decide(hub):
    for name, files, downloads in [
        ("a/rare", {}, 1),
        ("a/common", {}, 900),
        ("a/in-the-key", {"tokenizer_config.json": b'{"chat_template": [{"name": "default", "template": "T"}]}'}, 5),
        ("a/in-a-file", {"chat_template.jinja": b"T"}, 5),
        ("a/no-weights", {"model.safetensors": None}, 5),
        ("a/in-the-processor", {"processor_config.json": b'{"chat_template": "T"}'}, 5),
        ("a/quantized", {"config.json": b'{"quantization_config": {"bits": 4}}'}, 5),
        ("a/broken", {"tokenizer_config.json": b"{"}, 5),
        ("b/elsewhere", {}, 5),
    ]:
        hub.add(FILES | files, name, downloads=downloads)
    hub.add(FILES, "a/gated", gated=True)
    found = scan("--author", "a")
    assert found["models"] == queue() == ["a/common", "a/quantized", "a/rare"]
    assert [found[key] for key in ("has_template", "unsupported", "unreadable", "restricted")] == [3, 1, 1, 1]
    assert asked_about(hub) == {"a/rare", "a/common", "a/in-the-processor", "a/quantized", "a/broken"}
    scan("--search", "else")
    assert queue() == ["a/common", "a/quantized", "b/elsewhere", "a/rare"]


def test_what_the_listing_rules_out_costs_no_request(hub, monkeypatch):
    large = LargeHub(2000, one_in=1000)
    hub.repos, hub.entries = large.repos, large.entries
    assert scan()["listed"] == 2000
    assert [path for _, path in hub.requests if "/real/" not in path] == ["/api/models"] * 4
    large.close()


def test_a_config_is_read_only_when_the_listing_leaves_the_architecture_open(hub):
    causal = hub.add(FILES, "a/causal")
    other = hub.add(FILES | {"config.json": b'{"is_encoder_decoder": true}'}, "a/other")
    pairs = [(causal, "LlamaForCausalLM"), (other, "T5ForConditionalGeneration")]
    hub.entries = lambda _: (repo.listed() | {"config": {"architectures": [name]}} for repo, name in pairs)
    assert scan()["models"] == ["a/causal"]
    assert [path.split("/")[2] for _, path in hub.requests if path.endswith("/config.json")] == ["other"]


def test_the_next_page_is_fetched_while_the_files_are_read(hub, many, monkeypatch):
    monkeypatch.setattr("chatplate.hub.client._spare", {})
    second_page, overlapped = threading.Event(), []

    def wait_for_the_second_page(route):
        if route == "resolve":
            overlapped.append(second_page.wait(10))
        elif "cursor" in request.args:
            second_page.set()

    hub.chaos = wait_for_the_second_page
    assert scan()["models"] == many
    assert overlapped == [True] * 14


def test_only_what_has_changed_is_read_again(hub, registry):
    same, changed, unlucky, verified = (hub.add(FILES, f"a/{number}") for number in range(4))
    record(registry, verified.id, commit=verified.head)
    assert scanning.Scanner(registry, ScanQuery()).run() == "finished"
    with registry.store.write() as session:
        session.execute(update(Job).filter_by(state="queued").values(state="failed", error_code="cancelled"))
        session.execute(update(Job).filter_by(model=unlucky.id).values(error_code="unavailable"))
    changed.commit({"model.safetensors": b"new"})
    hub.requests.clear()
    scanning.Scanner(registry, ScanQuery()).run()
    assert set(queue(registry)) == asked_about(hub) == {changed.id, unlucky.id}
    assert same.id not in queue(registry)


@pytest.fixture
def many(hub):
    hub.page_size = 2
    return [hub.add(FILES, f"a/{number}", downloads=10 - number).id for number in range(7)]


def test_a_scan_goes_on_where_it_stopped(hub, many, monkeypatch):
    assert scan("--dry-run")["models"] == many
    assert (scan("--limit", 3)["ending"], queue()) == ("limit", many[:3])
    monkeypatch.setattr(scanning, "MAX_TRIES", 1)
    hub.faults["listing"] = [None, 503]
    stopped = chatplate("scan")
    assert (stopped.exit_code, queue()) == (2, many[:4])
    assert "goes on from where this stopped" in stopped.stderr
    assert (scan()["listed"], queue()) == (3, many)
    assert scan()["unchanged"] == 7


def test_an_expired_cursor_starts_from_the_top(many):
    scan("--limit", 3)
    with Registry().store.write() as session:
        session.execute(update(Scan).values(next_url="cursor=expired"))
    assert (scan()["listed"], queue()) == (7, many)


def test_it_stops_below_the_downloads_and_at_a_full_queue(hub, many, monkeypatch):
    assert scan("--min-downloads", 8)["models"] == many[:3]
    assert hub.requests.count(("GET", "/api/models")) == 2
    monkeypatch.setattr(scans, "MAX_QUEUED", 4)
    assert (scan()["ending"], queue()) == ("queue_full", many[:4])


def test_it_keeps_within_the_rate_limit_and_outlasts_a_fault(hub, many):
    hub.rate_limit, hub.faults["resolve"] = (4, 1), [500]
    assert (scan()["models"], hub.refusals) == (many, 0)


def test_the_schedule_remembers_its_last_scan_and_spares_those_who_opted_out(hub, many):
    registry = Registry()
    with registry.store.write() as session:
        bot_controls.opt_out(session, many[0], "test")
    [query] = ScanQuery.parse_all(" Author: a, ")
    assert scanning.run_if_due(registry, query)
    late = hub.add(FILES, "a/late").id
    scanning.run_if_due(registry, query)
    assert queue() == many[1:]
    scanning.run_if_due(in_mode(registry, "dry-run", scan_hours=1e-9), query)
    assert queue() == [*many[1:], late]
    with pytest.raises(InvalidInputError, match="CHATPLATE_SCAN"):
        ScanQuery.parse_all("acme")


def test_a_webhook_needs_its_secret_and_is_only_a_hint(hub, registry):
    def post(client, name, secret="s3cret", scope="repo.content", **more):
        event = {"event": {"action": "update", "scope": scope}, "repo": {"name": name, "type": "model"}, **more}
        return client.post("/api/v1/webhooks/hub", json=event, headers={"X-Webhook-Secret": secret}).status_code

    assert post(create_app(registry).test_client(), "a/new", "") == 404
    registry = in_mode(registry, "auto", webhook_secret="s3cret")
    client = create_app(registry).test_client()
    new, followed, other = (hub.add(FILES, f"a/{name}") for name in ("new", "followed", "other"))
    record(registry, followed.id, commit=followed.head)
    handle(registry, 1)
    followed.merge(followed.pull_requests[0])
    assert [post(client, other.id, secret) for secret in ("", "wrong", "é")] == [403] * 3
    assert post(client, other.id, updatedRefs=[{"ref": "refs/pr/1"}]) == 202
    assert [post(client, name) for name in (new.id, new.id, "a/missing")] == [202] * 3
    assert post(client, followed.id, scope="discussion") == 202
    work_off_proposals(registry)
    for key in write(registry, scans.due_hints, 10) * 2:
        scanning.follow_hint(registry, key)
    assert (queue(registry), all_proposals(registry)[0].state) == ([new.id], "merged")


def test_a_commit_that_arrives_during_a_job_is_not_forgotten(hub):
    repo, registry = hub.add(FILES), Registry()
    scan()
    lease = claim_next(registry)
    repo.commit({"model.safetensors": b"later"})
    assert scan()["running"] == 1
    with registry.store.write() as session:
        leases.update_held(session, lease, state="done")
    assert scan()["models"] == [repo.id]


def test_one_bad_repository_does_not_stop_a_scan(hub, many):
    hub.chaos = lambda _: 500 if f"/{many[0]}/" in request.path else None
    assert (scan()["unreadable"], queue()) == (1, many[1:])


def test_a_scan_hides_what_has_turned_gated(hub):
    repo, registry = hub.add(FILES), Registry()
    record(registry, repo.id, commit=repo.head)
    repo.gated = True
    scan()
    assert create_app(registry).test_client().get(f"/api/v1/models/{repo.id}/template").status_code == 404


@pytest.mark.parametrize(
    "listed",
    [
        {"pipeline_tag": "image-text-to-text"},
        {"config": {"quantization_config": {"quant_method": "awq"}}},
        {"config": {"architectures": ["MPTForCausalLM"], "auto_map": {"AutoModelForCausalLM": "mpt.MPTForCausalLM"}}},
        {"gguf": {"architecture": "llama"}, "siblings": [{"rfilename": "model-Q4_K_M.gguf"}]},
    ],
)
def test_the_listing_keeps_what_the_workers_can_run(listed):
    assert Listed(id="a/b", **listed).ruled_out_as() is None


def test_a_gguf_repository_is_judged_by_one_header(hub, monkeypatch):
    monkeypatch.setattr("chatplate.hub.cache.SCRATCH_BYTES", 0)  # no file is fetched whole
    header = partial(struct.pack, "<4sIQQQ23sIQ1s", b"GGUF", 3, 0, 1, 23)
    for name, key in (("a/lacks", b"tokenizer.something_else"), ("a/has", b"tokenizer.chat_template")):
        hub.add({"m-Q4_K_M.gguf": header(key, 8, 1, b"T"), "m-F16.gguf": b"", "mmproj.gguf": b""}, name)
    found = scan()
    assert (found["models"], found["has_template"], len(hub.requests)) == (["a/lacks"], 1, 3)


def test_repositories_are_read_concurrently_and_queued_in_order(hub, monkeypatch):
    monkeypatch.setattr("chatplate.hub.client._spare", {})
    names = [hub.add(FILES, f"a/{number}", downloads=10 - number).id for number in range(4)]
    together = threading.Barrier(4, timeout=60)

    def wait_for_the_others(_route):
        if request.path.endswith("config.json"):  # the tokenizer's, and the model's
            together.wait()

    hub.chaos = wait_for_the_others
    assert scan()["models"] == queue() == names


def test_a_scan_stops_at_the_download_allowance_and_remembers_nothing_wrong(hub, many):
    hub.egress_spent = True
    stopped = chatplate("scan")
    assert (stopped.exit_code, "download allowance" in stopped.stderr) == (2, True)
    hub.egress_spent = False
    assert scan()["models"] == many


@pytest.mark.parametrize(
    ("code", "days", "again"),
    [
        ("hub_refused", 0, True),
        ("machine_fault", 0, True),
        ("internal_error", 0, False),
        ("internal_error", 2, True),
        ("not_a_checkpoint", 2, False),
    ],
)
def test_only_a_fact_about_the_checkpoint_is_final(hub, code, days, again):
    hub.add(FILES)
    scan()
    with Registry().store.write() as session:
        session.execute(update(Job).values(state="failed", error_code=code, due_at=now() - timedelta(days=days)))
    assert scan()["queued"] == again


@pytest.mark.parametrize("change", ["private", "gated", "deleted", "renamed and private"])
def test_a_checkpoint_that_is_no_longer_public_is_hidden_within_the_stated_time(hub, change):
    repo, registry = hub.add(FILES), Registry()
    name, client = repo.id, create_app(registry).test_client()
    record(registry, name, commit=repo.head)
    repo.private, repo.gated = "private" in change, change == "gated"
    if change == "deleted":
        hub.delete(repo)
    if "renamed" in change:
        hub.rename(repo, "other/name")

    def is_shown_after(hours):
        with registry.store.write() as session:
            session.execute(update(Model).values(checked_at=now() - timedelta(hours=hours)))
        check_visibility(registry)
        lists = [client.get(f"/api/v1/{path}").json["items"] for path in ("models", "pull-requests", "verifications")]
        return {client.get(f"/api/v1/models/{name}/template").status_code == 200, *map(bool, lists)}

    hub.faults["info"] = [503]
    assert [is_shown_after(hours) for hours in (5, 7, 7)] == [{True}, {True}, {False}]
    repo.private, repo.gated, hub.repos[repo.id.lower()] = False, False, repo
    assert is_shown_after(7) == {True}
