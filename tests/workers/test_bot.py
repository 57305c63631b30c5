import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from markdown_it import MarkdownIt

from chatplate.chat.catalogue import find_template
from chatplate.report import Sample
from chatplate.services import proposals
from chatplate.services.pull_request_text import TITLE
from chatplate_workers.bot.sender import MAX_ATTEMPTS, Delivery
from tests.support.hub import DROP_REPLY
from tests.support.records import all_proposals, in_mode, record

FILES = {"config.json": b"{}", "tokenizer.json": b"{}", "tokenizer_config.json": b'{\n  "eos_token": "\\u00e9"\n}\n'}


@pytest.fixture
def auto(registry):
    return in_mode(registry, "auto")


@pytest.fixture
def repo(hub, auto):
    repo = hub.add(FILES)
    record(auto, repo.id, commit=repo.head)
    return repo


def deliver(registry):
    Delivery(registry, 1).run()
    [proposal] = all_proposals(registry)
    return proposal


def test_one_pull_request_adds_both_copies_and_changes_nothing_else(auto, repo):
    proposal = deliver(auto)
    [pull_request] = repo.pull_requests
    source = find_template("chatml").source
    assert (proposal.state, pull_request.parent) == ("open", repo.head)
    assert proposal.url.endswith(f"{repo.id}/discussions/1")
    config = f'{{\n  "eos_token": "\\u00e9",\n  "chat_template": {json.dumps(source)}\n}}\n'
    assert pull_request.changed == {
        "chat_template.jinja": source.encode(),
        "tokenizer_config.json": config.encode(),
    }
    assert "Because." in pull_request.description


@pytest.mark.parametrize("mode", ["dry-run", "approve"])
def test_nothing_is_sent_unasked(hub, registry, mode):
    repo, registry = hub.add(FILES), in_mode(registry, mode)
    record(registry, repo.id, commit=repo.head)
    assert deliver(registry).state == "pending"
    assert hub.writes() == []


def test_a_worker_in_dry_run_holds_back_even_an_approved_proposal(hub, registry, repo):
    assert deliver(registry).state == "pending"
    assert hub.writes() == []


def test_racing_workers_and_later_verifications_open_no_second_one(auto, repo):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(deliver, [auto] * 4))
    record(auto, repo.id, commit=repo.commit({"README.md": b"new"}))
    assert deliver(auto).state == "open"
    assert len(repo.pull_requests) == 1


def test_a_lost_reply_is_reconciled_and_not_sent_again(hub, auto, repo):
    hub.faults["commit"] = [DROP_REPLY]
    assert deliver(auto).state == "sending"
    assert deliver(auto).state == "open"
    assert len(repo.pull_requests) == 1


def test_an_unknown_outcome_waits_for_a_person(hub, auto, repo):
    hub.faults["commit"] = [502]
    states = [deliver(auto).state for _ in range(MAX_ATTEMPTS + 2)]
    assert (states[0], states[-1], repo.pull_requests) == ("sending", "unconfirmed", [])
    proposals.approve(auto, 1, "test")
    assert deliver(auto).state == "open"


def test_a_rate_limit_is_tried_again_and_a_refusal_is_not(hub, auto, repo):
    hub.faults["commit"] = [429, 403]
    assert [deliver(auto).state for _ in range(3)] == ["approved", "failed", "failed"]
    assert repo.pull_requests == []


def test_a_failed_listing_is_never_taken_for_an_empty_one(hub, auto, repo):
    hub.faults["discussions"] = [500]
    assert deliver(auto).state == "approved"
    repo.discussions_disabled = True
    assert deliver(auto).state == "failed"
    assert hub.writes() == []


def test_a_closed_pull_request_is_a_no_for_good_even_to_a_new_store(hub, auto, repo):
    for number in range(4):
        repo.open_pull_request(f"Typo {number}", status="merged")
    repo.open_pull_request(TITLE, status="closed", author="earlier-bot")
    assert deliver(auto).state == "closed"
    record(auto, repo.id, commit=repo.head)
    assert deliver(auto).state == "closed"
    assert hub.writes() == []


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (lambda repo: repo.commit({"chat_template.jinja": b"theirs"}), "has a template now"),
        (lambda repo: repo.commit({"model.safetensors": b"retrained"}), "changed since"),
        (lambda repo: repo.open_pull_request("Add chat_template"), "already offers"),
        (lambda repo: repo.open_pull_request("Update", {"chat_template.jinja": b"T"}), "already offers"),
    ],
)
def test_the_hub_is_checked_again_just_before_sending(hub, auto, repo, event, cause):
    event(repo)
    proposal = deliver(auto)
    assert (proposal.state, hub.writes()) == ("skipped", [])
    assert cause in proposal.note


def test_a_rejected_proposal_stays_rejected(hub, auto, repo):
    proposals.reject(auto, 1, "test")
    record(auto, repo.id, commit=repo.head)
    assert (deliver(auto).state, hub.writes()) == ("rejected", [])


def test_a_missing_token_is_explained(auto, repo, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    proposal = deliver(auto)
    assert proposal.state == "failed"
    assert "HF_TOKEN" in proposal.note


def test_model_output_stays_quoted_in_the_description(hub, auto):
    repo, text = hub.add(FILES), "\n```\n````\n@everyone <img src=x> [click](here)\n"
    record(auto, repo.id, commit=repo.head, reasons=[text], samples=[Sample(prompt="Hi", reply=text, stopped=True)])
    deliver(auto)
    blocks = MarkdownIt().parse(repo.pull_requests[0].description)
    assert {block.type for block in blocks if "@everyone" in block.content} == {"fence"}
