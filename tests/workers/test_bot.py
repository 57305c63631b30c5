import json
import struct
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
from markdown_it import MarkdownIt
from sqlalchemy import update

from chatplate.chat.catalogue import find_template
from chatplate.db.models import Proposal, now
from chatplate.errors import ConflictError
from chatplate.hub import client as hub_client
from chatplate.hub.ids import owner_or_repository
from chatplate.report import VERIFIER_VERSION, Report, Sample
from chatplate.services import bot_controls, jobs, leases, proposals, verifications
from chatplate.services.paging import Cursor
from chatplate.services.pull_request_text import TITLE, asks_to_opt_out, describe, text_of
from chatplate.services.registry import Registry
from chatplate.services.version_reads import publish_catalogue
from chatplate.services.versions import TEMPLATES
from chatplate.settings import Settings
from chatplate.web.app import create_app
from chatplate_workers.bot.dispatcher import handle
from chatplate_workers.verify import pipeline
from tests.support.commands import chatplate
from tests.support.gguf_files import write_gguf
from tests.support.hub import DROP_REPLY, HANG
from tests.support.records import all_proposals, claim_next, in_mode, record, run, work_off_proposals, write
from tests.support.servers import wait_for

FILES = {"config.json": b"{}", "tokenizer.json": b"{}", "tokenizer_config.json": b'{\n  "eos_token": "\\u00e9"\n}\n'}
GGUF_WITH_TEMPLATE = b"GGUF" + struct.pack("<IQQQ23sIQ1s", 3, 0, 1, 23, b"tokenizer.chat_template", 8, 1, b"T")


on_both_databases = pytest.mark.parametrize("registry", ["sqlite", "postgresql"], indirect=True)


@pytest.fixture
def registry(request):
    url = request.getfixturevalue("postgres_url") if getattr(request, "param", None) == "postgresql" else None
    return Registry(Settings(database_url=url))


@pytest.fixture
def auto(registry):
    return in_mode(registry, "auto")


@pytest.fixture
def repo(hub, auto):
    repo = hub.add(FILES)
    record(auto, repo.id, commit=repo.head)
    return repo


def deliver(registry, number=1):
    handle(registry, number)
    return all_proposals(registry)[-number]


def work(registry):
    """Until nothing is due."""
    work_off_proposals(registry)
    return [proposal.state for proposal in reversed(all_proposals(registry))]


def queued(registry):
    with registry.store.read() as session:
        return [job.model for job in jobs.listed(session, Cursor(), signed_in=True, state="queued").items]


def verified(hub, registry, *names):
    repos = [hub.add(FILES, name) for name in names]
    for repo in repos:
        record(registry, repo.id, commit=repo.head)
    return repos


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


@on_both_databases
def test_racing_workers_and_later_verifications_open_no_second_one(auto, repo):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(deliver, [auto] * 4))
    record(auto, repo.id, commit=repo.commit({"README.md": b"new"}))
    assert deliver(auto).state == "open"
    assert len(repo.pull_requests) == 1


@on_both_databases
def test_a_lost_reply_is_reconciled_and_not_sent_again(hub, auto, repo):
    hub.faults["commit"] = [DROP_REPLY]
    assert deliver(auto).state == "sending"
    assert deliver(auto).state == "open"
    assert len(repo.pull_requests) == 1


def age(registry, **time):
    with registry.store.write() as session:
        session.execute(update(Proposal).values(sent_at=now() - timedelta(**time)))


def test_an_unknown_outcome_is_explained_and_then_waits_for_a_person(hub, auto, repo, monkeypatch):
    hub.faults |= {"commit": [500], "discussions": [None, None, 503]}
    for _ in range(20):  # however often it looks, the time decides
        proposal = deliver(auto)
    wait = proposals.waiting_for(proposal)
    assert (proposal.state, wait.until) == ("sending", proposal.sent_at + proposals.LOOK_FOR)
    shown = chatplate("prs", "show", 1).stdout.partition("\n")[0]
    for part in ("The Hub answered 500", "only looking", "Next at", "asks you to decide at"):
        assert part in shown
    assert ("is sending it" not in shown, write(auto, proposals.due, 1)) == (True, [])
    assert (chatplate("prs", "look", 1).exit_code, write(auto, proposals.due, 1)) == (0, [1])
    age(auto, minutes=16)
    assert (deliver(auto).state, repo.pull_requests) == ("unconfirmed", [])
    proposals.approve(auto, 1, "test")
    assert (deliver(auto).state, deliver(auto).hub_error) == ("open", None)


@on_both_databases
@pytest.mark.parametrize(("status", "state"), [("open", "closed"), ("merged", "merged"), (None, "rejected")])
def test_to_reject_an_unconfirmed_one_looks_first(hub, auto, repo, status, state):
    hub.faults["commit"] = [500]
    deliver(auto)
    age(auto, hours=1)
    assert deliver(auto).state == "unconfirmed"
    late = status and repo.open_pull_request(TITLE, status=status)
    assert "may have reached the Hub" in proposals.waiting_for(proposals.reject(auto, 1, "test")).text
    assert (work(auto), late and late.status) == ([state], late and state)
    assert len(repo.pull_requests) == bool(status)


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
        (lambda repo: repo.commit({"tokenizer.json": b"{ }"}), "changed since"),
        (lambda repo: repo.commit({"additional_chat_templates/rag.jinja": b"T"}), "has a template now"),
        (lambda repo: repo.commit({"chat_template.json": b'{"chat_template": "T"}'}), "has a template now"),
        (lambda repo: repo.commit({"q4/model.gguf": GGUF_WITH_TEMPLATE}), "has a template now"),
        (lambda repo: repo.commit({"README.md": b"---\nchatplate: false\n---\n"}), "card opts out"),
        (lambda repo: repo.open_pull_request("Add chat_template"), "already offers"),
        (lambda repo: repo.open_pull_request("Update", {"chat_template.jinja": b"T"}), "already offers"),
    ],
)
def test_the_hub_is_checked_again_just_before_sending(hub, auto, repo, event, cause):
    event(repo)
    proposal = deliver(auto)
    assert (proposal.state, hub.writes()) == ("skipped", [])
    assert cause in proposal.note
    assert queued(auto) == ([repo.id] if cause == "changed since" else [])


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


@on_both_databases
def test_what_is_shown_is_what_is_sent(hub, registry):
    registry = in_mode(registry, "approve", bot_operator="@acme", public_url="https://registry.example/")
    repo = hub.add(FILES | {"generation_config.json": b'{\r\n "eos_token_id": 0\r\n}'})
    record(registry, repo.id, commit=repo.head, stop_token_ids=[2], unconfigured_stop_tokens=["<|im_end|>"])
    [shown] = all_proposals(registry)
    with pytest.raises(ConflictError, match="changed since"):
        proposals.approve(registry, 1, "test", seen=shown.verification_id + 1)
    proposals.approve(registry, 1, "test", seen=shown.verification_id)
    assert work(registry) == ["open"]
    [sent] = repo.pull_requests
    assert sent.description == describe(shown, registry.settings)
    assert sent.changed["generation_config.json"] == b'{\r\n "eos_token_id": [0, 2]\r\n}'
    assert '+ "eos_token_id": [0, 2]' in shown.diff
    for part in ("run by @acme", f"https://registry.example/models/{repo.id}?revision=", "refs/pr/N", "Not tested"):
        assert part in sent.description
    assert not asks_to_opt_out(sent.description)
    changed = in_mode(registry, "approve", bot_operator="@other")
    kept = text_of(all_proposals(registry)[0], changed.settings)
    assert kept == sent.comments[0] != sent.description
    assert ("refs/pr/N" in kept, 'revision="refs/pr/1")\n' in kept, "@acme" in kept) == (False, True, True)


def test_a_new_card_needs_no_new_verification(auto, repo):
    repo.commit({"README.md": b"new", "images/logo.PNG": b"new"})
    assert deliver(auto).state == "open"
    assert (repo.pull_requests[0].parent, queued(auto)) == (repo.head, [])


def test_a_pull_request_that_arrives_during_the_checks_is_seen(hub, auto, repo):
    hub.chaos = lambda route: repo.open_pull_request("Add chat template") if route == "preupload" else None
    assert [deliver(auto).state for _ in range(2)] == ["approved", "skipped"]
    assert len(repo.pull_requests) == 1


def test_a_commit_that_lands_after_the_time_out_is_found(hub, auto, repo, monkeypatch):
    monkeypatch.setenv("CHATPLATE_HUB_TIMEOUT", "1")
    hub_client._api.cache_clear()
    hub.faults["commit"], hub.hang_seconds = [HANG], 2
    assert deliver(auto).state == "sending"
    wait_for(lambda: repo.pull_requests)
    assert (deliver(auto).state, len(repo.pull_requests)) == ("open", 1)


@on_both_databases
def test_the_caps_hold_against_racing_workers_and_lift_after_a_day(hub, registry):
    capped = in_mode(registry, "auto", bot_daily_cap=3, bot_owner_cap=2)
    repos = verified(hub, capped, "a/1", "A/2", "a/3", "ab/1", "ab/2", "ab/3")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(partial(handle, capped), range(1, 7)))
    counts = [len(repo.pull_requests) for repo in repos]
    assert sorted([sum(counts[:3]), sum(counts[3:])]) == [1, 2]
    work(capped)
    assert all("at most" in one.note for one in all_proposals(capped) if one.state == "approved")
    with capped.store.write() as session:
        session.execute(update(Proposal).filter_by(state="open").values(sent_at=now() - timedelta(hours=25)))
        session.execute(update(Proposal).values(due_at=now()))
    assert work(capped) == ["open"] * 6


@on_both_databases
def test_a_pause_stops_every_write(hub, auto):
    first, _ = verified(hub, auto, "a/1", "a/2")
    deliver(auto)
    write(auto, bot_controls.set_paused, True, "test")
    first.commit({"chat_template.jinja": b"theirs"})
    writes = hub.writes()
    assert (deliver(auto).state, deliver(auto, 2).state, work(auto)) == ("skipped", "approved", ["skipped", "approved"])
    assert hub.writes() == writes
    write(auto, bot_controls.set_paused, False, "test")
    assert (deliver(auto).state, work(auto)) == ("closed", ["closed", "open"])


@on_both_databases
def test_opt_outs_cover_an_owner_or_a_repository_and_no_more(hub, auto):
    write(auto, bot_controls.opt_out, "B/One", "test")
    verified(hub, auto, "a/1", "ab/1", "b/one", "b/one-more")
    write(auto, bot_controls.opt_out, " https://huggingface.co/A/ ", "test")
    assert work(auto) == ["skipped", "open", "skipped", "open"]
    write(auto, bot_controls.opt_out, "b", "test")
    for target in ("hf.co/a", "b"):
        write(auto, bot_controls.opt_in, target, "test", "auto")
    assert work(auto) == ["open", "open", "skipped", "open"]
    write(auto, bot_controls.opt_in, "b/one", "test", "approve")
    assert (deliver(auto, 3).state, deliver(auto, 3).note) == ("pending", "It waits for approval.")


@pytest.mark.parametrize(
    ("text", "target"),
    [
        *(
            (f"{host}/Acme", "acme")
            for host in ("huggingface.co", "hf.co", "http://www.huggingface.co", "HTTPS://HF.CO")
        ),
        *(
            (f"https://huggingface.co/{path}", "acme")
            for path in ("acme/models?p=1", "acme/activity/all", "acme#models")
        ),
        ("huggingface.co/organizations/acme/activity/all", "acme"),
        *((text, "acme") for text in ("@Acme", "acme/", "acme/*")),
        *((text, "acme/m") for text in ("acme/M", "hf.co/acme/m/discussions/3", "huggingface.co/acme/m/tree/main")),
        ("acme/models", "acme/models"),
        *((text, None) for text in ("", "hf.co", "hf.co/", "github.com/acme", "https://example.org/acme", "a/b/c")),
        *((f"huggingface.co/{path}", None) for path in ("datasets/acme/m", "models?author=acme")),
    ],
)
def test_an_opt_out_reads_any_page_of_an_owner_or_refuses(text, target):
    assert owner_or_repository(text) == target


@on_both_databases
def test_a_comment_opts_the_owner_out_even_under_a_closed_pull_request(hub, auto):
    first, second = verified(hub, auto, "a/1", "a/2")
    deliver(auto)
    first.pull_requests[0].status = "closed"
    assert deliver(auto).state == "closed"
    first.pull_requests[0].comment("No thanks. `Chatplate opt out`")
    assert (deliver(auto, 2).note, second.pull_requests) == (bot_controls.OPTED_OUT, [])
    write(auto, bot_controls.opt_in, "a", "test", "auto")
    record(auto, second.id, commit=second.head)
    assert deliver(auto, 2).state == "open"


@pytest.fixture
def ours(auto, repo):
    assert deliver(auto).state == "open"
    return repo.pull_requests[0]


def test_a_merge_is_followed(hub, auto, repo, ours):
    writes = hub.writes()
    assert deliver(auto).state == "open"
    repo.merge(ours)
    assert (deliver(auto).state, hub.writes()) == ("merged", writes)


def test_ours_is_closed_once_when_a_template_arrives_another_way(hub, auto, repo, ours):
    repo.commit({"chat_template.jinja": b"theirs"})
    hub.faults["status"] = [500, DROP_REPLY]
    assert [deliver(auto).state for _ in range(3)] == ["open", "open", "closed"]
    assert (ours.status, len(ours.comments)) == ("closed", 2)
    assert "has a template now" in ours.comments[1]


def test_ours_is_closed_when_its_template_is_yanked(auto, ours):
    write(auto, TEMPLATES.set_yanked, "chatml@1", "test", yanked=True)
    assert (deliver(auto).state, ours.status) == ("closed", "closed")


def retrain(registry, repo, **result):
    repo.commit({"model.safetensors": b"retrained"})
    assert [deliver(registry).state for _ in range(2)] == ["open", "open"]
    assert queued(registry) == [repo.id]
    record(registry, repo.id, commit=repo.head, **result)


def test_new_weights_in_the_same_format_change_nothing(hub, auto, repo, ours):
    writes = hub.writes()
    retrain(auto, repo)
    assert (deliver(auto).state, deliver(auto).note, hub.writes(), queued(auto)) == ("open", "", writes, [])


@on_both_databases
def test_new_weights_in_another_format_update_ours_once(hub, auto, repo, ours):
    retrain(auto, repo, template=find_template("zephyr"))
    hub.faults |= {"commit": [DROP_REPLY], "comment": [DROP_REPLY]}
    assert [deliver(auto).state for _ in range(4)] == ["approved", "approved", "open", "open"]
    assert (repo.pull_requests, len(ours.comments)) == ([ours], 2)
    assert f'revision="{repo.head}"' in ours.comments[1]
    assert [event["type"] for event in ours.events].count("commit") == 2
    assert ours.changed["chat_template.jinja"] == find_template("zephyr").source.encode()


@pytest.mark.parametrize(("decide", "state"), [(proposals.approve, "open"), (proposals.reject, "closed")])
def test_an_update_needs_approval_too(hub, auto, repo, ours, decide, state):
    careful, writes = in_mode(auto, "approve"), hub.writes()
    retrain(careful, repo, template=find_template("zephyr"))
    assert (deliver(careful).state, hub.writes()) == ("pending", writes)
    decide(careful, 1, "test")
    assert (deliver(careful).state, ours.status) == (state, state)


def test_ours_is_closed_when_new_weights_are_not_verified(auto, repo, ours):
    retrain(auto, repo, verdict="inconclusive")
    assert (deliver(auto).state, ours.status) == ("closed", "closed")
    record(auto, repo.id, commit=repo.commit({"model.safetensors": b"again"}))
    assert (deliver(auto).state, repo.pull_requests) == ("closed", [ours])


@pytest.mark.parametrize("verdict", ["mismatch", "unsupported"])
def test_a_failed_test_of_another_template_closes_nothing(hub, auto, repo, ours, verdict):
    publish_catalogue(auto.store)
    given = {"subject": "given", "asked": {"template": "alpaca"}}
    record(auto, repo.id, commit=repo.commit({"README.md": b"new"}), verdict=verdict, **given)
    assert (deliver(auto).state, ours.status) == ("open", "open")


@pytest.mark.parametrize(("verdict", "status"), [("mismatch", "closed"), ("verified", "open")])
def test_the_recheck_of_a_given_template_decides_beside_another_verdict(hub, auto, verdict, status):
    repo, given = hub.add(FILES), {"subject": "given", "asked": {"template": "chatml"}}
    publish_catalogue(auto.store)
    record(auto, repo.id, commit=repo.head, **given)
    deliver(auto)
    repo.commit({"model.safetensors": b"retrained"})
    deliver(auto)
    found = {"template": find_template("chatml" if verdict == "verified" else "zephyr"), "reasons": []}
    report = Report(model=repo.id, verdict="verified", verifier_version=VERIFIER_VERSION, **found)
    verifications.record_local(auto, verifications.Inspection(repo.id, repo.head, repo.head, False, None), report)
    record(auto, repo.id, commit=repo.head, verdict=verdict, **given)
    assert (deliver(auto).state, "being verified" in deliver(auto).note) == (status, False)


def test_one_that_its_owner_has_edited_is_left_alone(hub, auto, repo, ours):
    ours.add_event("commit", "owner", subject="Better", oid="0" * 40)
    repo.commit({"chat_template.jinja": b"theirs"})
    assert (deliver(auto).state, ours.status) == ("open", "open")


def test_another_bots_pull_request_is_only_watched(hub, auto, repo):
    repo.open_pull_request(TITLE, author="another-bot")
    repo.commit({"chat_template.jinja": b"theirs"})
    assert ([deliver(auto).state for _ in range(2)], hub.writes()) == (["open", "open"], [])


def test_a_proposal_with_no_checked_edit_is_verified_again_first(hub, auto, repo):
    with auto.store.write() as session:
        session.execute(update(Proposal).values(edit=None, diff=None))
    assert (deliver(auto).state, queued(auto), hub.writes()) == ("skipped", [repo.id], [])
    record(auto, repo.id, commit=repo.head)
    assert deliver(auto).state == "open"


def test_what_auto_approved_waits_for_a_person_after_a_switch(hub, auto, repo):
    assert (deliver(in_mode(auto, "approve")).state, hub.writes()) == ("pending", [])


def test_a_declined_pull_request_is_known_under_a_new_title(hub, auto, repo):
    repo.open_pull_request("No", status="closed").add_event("title-change", "owner", **{"from": TITLE, "to": "No"})
    assert (deliver(auto).state, hub.writes()) == ("closed", [])


def test_a_job_that_runs_on_an_older_commit_is_not_taken_for_the_recheck(auto, repo, ours):
    repo.commit({"model.safetensors": b"second"})
    deliver(auto)
    lease = claim_next(auto)
    repo.commit({"model.safetensors": b"third"})
    deliver(auto)
    write(auto, leases.update_held, lease, state="done")
    assert (deliver(auto).state, queued(auto)) == ("open", [repo.id])


@pytest.mark.parametrize(("code", "state"), [("unavailable", "open"), ("internal_error", "closed")])
def test_a_recheck_that_an_outage_ended_is_tried_again(auto, repo, ours, code, state):
    repo.commit({"model.safetensors": b"second"})
    deliver(auto)
    write(auto, leases.update_held, claim_next(auto), state="failed", error_code=code)
    assert (deliver(auto).state, queued(auto)) == (state, [repo.id] * (state == "open"))


def test_a_repository_that_disappears_is_hidden_until_it_is_back(hub, auto, repo, ours):
    hub.delete(repo)
    gone = deliver(auto)
    assert (gone.state, gone.model.restricted, "deleted" in gone.note) == ("closed", True, True)
    hub.repos[repo.id.lower()] = repo
    back = deliver(auto)
    assert (back.state, back.model.restricted, back.note) == ("open", False, "")


@pytest.mark.parametrize("made_anew", [False, True])
def test_a_deleted_pull_request_is_a_no_for_good(hub, auto, repo, ours, made_anew):
    ours.deleted, writes = True, hub.writes()
    if made_anew:  # and its number is another's now
        hub.add(FILES | {"chat_template.jinja": b"theirs"}, repo.id).open_pull_request("Typo")
    assert (deliver(auto).state, deliver(auto).note) == ("closed", "It has been deleted on the Hub.")
    record(auto, repo.id, commit=hub.repos[repo.id.lower()].head)
    assert (deliver(auto).state, hub.writes()) == ("closed", writes)


def test_a_closed_one_is_followed_when_it_is_reopened_or_merged(auto, repo, ours):
    for status in ("closed", "open", "closed", "merged"):
        ours.set_status(status)
        proposals.look_now(auto, 1, "test")
        assert work(auto) == [status]
    with pytest.raises(ConflictError, match="nothing to look for"):
        proposals.look_now(auto, 1, "test")


def test_the_bot_does_not_close_again_what_its_owner_reopened(auto, ours):
    write(auto, TEMPLATES.set_yanked, "chatml@1", "test", yanked=True)
    assert [deliver(auto).note.startswith("The bot closed it") for _ in range(2)] == [True, True]
    ours.set_status("open")
    assert (deliver(auto).state, ours.status) == ("open", "open")


def test_one_that_is_reopened_without_its_update_does_not_pass_for_current(auto, repo, ours):
    retrain(auto, repo, template=find_template("zephyr"))
    ours.set_status("closed")
    deliver(auto)
    ours.set_status("open")
    assert deliver(auto).state == "pending"


@on_both_databases
def test_a_rename_is_followed_and_both_names_answer(hub, auto, repo, ours):
    old, client = repo.id, create_app(auto).test_client()
    hub.rename(repo, "other/New")
    moved = deliver(auto)
    assert (moved.state, moved.model.hub_id, moved.url) == ("open", "other/New", f"{hub.url}/other/New/discussions/1")
    assert [client.get(f"/api/v1/models/{name}/template").json["model"] for name in (old, repo.id)] == [repo.id] * 2
    retrain(auto, repo, template=find_template("zephyr"))
    assert (work(auto), repo.pull_requests) == (["open"], [ours])
    assert ours.changed["chat_template.jinja"] == find_template("zephyr").source.encode()
    record(auto, old, commit=hub.add(FILES, old).head, verdict="not_chat")
    assert client.get(f"/api/v1/models/{old}/template").json["verdict"] == "not_chat"


@pytest.mark.parametrize(("opted_out", "state"), [("nobody", "open"), ("other", "skipped")])
def test_one_that_is_renamed_before_it_is_sent_heeds_its_new_owner(hub, auto, repo, opted_out, state):
    write(auto, bot_controls.opt_out, opted_out, "test")
    hub.rename(repo, "other/new")
    assert (deliver(auto).state, len(repo.pull_requests)) == (state, state == "open")


def test_a_repository_verified_under_both_names_gets_one_pull_request(hub, auto, repo):
    hub.rename(repo, "other/new")
    record(auto, repo.id, commit=repo.head)
    assert (work(auto), len(repo.pull_requests)) == (["skipped", "open"], 1)


def test_the_download_allowance_never_fails_a_proposal(hub, auto, repo):
    hub.egress_spent = True
    with auto.store.write() as session:
        session.execute(update(Proposal).values(attempts=1000))
    assert (deliver(auto).state, "allowance" in deliver(auto).hub_error) == ("approved", True)
    hub.egress_spent = False
    assert deliver(auto).state == "open"


def test_a_held_one_waits_for_a_person_even_in_auto(hub, auto):
    repo, reason = hub.add(FILES), "It is trained on tools, and no tool template was confirmed."
    record(auto, repo.id, commit=repo.head, hold_reason=reason, tools_verdict="inconclusive", tools_reasons=["Why."])
    write(auto, bot_controls.opt_out, repo.id, "test")
    write(auto, bot_controls.opt_in, repo.id, "test", "auto")
    assert (work(auto), deliver(auto).note, hub.writes()) == (["pending"], reason, [])
    proposals.approve(auto, 1, "test")
    assert work(auto) == ["open"]
    assert "`inconclusive`" in repo.pull_requests[0].description
    lookup = create_app(auto).test_client().get(f"/api/v1/models/{repo.id}/template").json
    assert lookup["tools_verdict"] == "inconclusive"


def test_a_verified_gguf_file_gets_no_proposal(hub, auto, tmp_path, monkeypatch):
    repo = hub.add({"model.gguf": write_gguf(tmp_path / "model.gguf").read_bytes()})
    found = {"template": find_template("chatml"), "template_origin": "catalogue", "gguf_file": "model.gguf"}
    verified = Report(model=repo.id, verdict="verified", reasons=[], verifier_version=VERIFIER_VERSION, **found)
    monkeypatch.setattr(pipeline, "infer", lambda *_, **__: verified)
    job, report = run(auto, jobs.submit(auto, repo.id))
    assert (job.state, report.verdict) == ("done", "verified")
    assert (all_proposals(auto), hub.writes()) == ([], [])
