"""Signing in, forms and scopes."""

import re
from datetime import timedelta

import pytest
from sqlalchemy import select

from chatplate.chat.template import sha256_of
from chatplate.db.models import Proposal, SignIn
from chatplate.services import sign_ins, tokens
from chatplate.services.registry import Registry
from chatplate.web.app import create_app
from tests.support.pages import Visitor, field, make_token, text_of
from tests.support.records import all_proposals, in_mode, record
from tests.support.warm_start import warm_start  # noqa: F401

pytestmark = pytest.mark.parametrize("registry", ["sqlite"], indirect=True)
OPEN_FORMS = {"/sign-in", "/sign-out", "/playground", "/playground/result", "/playground/findings"}


def form_paths(app):
    rules = [rule for rule in app.url_map.iter_rules() if "POST" in rule.methods and "/api/" not in rule.rule]
    return [re.sub(r"<[^>]*>", "1", re.sub(r"<any\('?([\w-]+)[^>]*>", r"\1", rule.rule)) for rule in rules]


def is_signed_in(client):
    return "Sign out" in client.get("/").text


def test_a_session_holds_in_another_process_until_its_token_is_revoked(registry):
    visitor = Visitor(registry, "write")
    elsewhere = create_app(Registry(registry.settings)).test_client()
    elsewhere.set_cookie("chatplate", visitor.client.get_cookie("chatplate").value)
    assert is_signed_in(elsewhere)
    with registry.store.write() as session:
        tokens.revoke(session, visitor.token_id, "test")
    assert not is_signed_in(elsewhere)


def test_the_cookie_gives_no_token_away_and_the_store_cannot_make_one(registry):
    visitor = Visitor(registry, "admin")
    with visitor.client.session_transaction() as cookie, registry.store.read() as session:
        held, stored = dict(cookie), session.scalars(select(SignIn.sha256)).one()
        assert not [text for text in (visitor.token, sha256_of(visitor.token), stored) if text in str(held)]
        assert sign_ins.holder(session, held["id"]).scope == "admin"
        cookie["id"] = stored
    assert not is_signed_in(visitor.client)


def test_a_session_runs_out_and_signing_out_ends_every_copy_of_it(registry, monkeypatch):
    visitor = Visitor(registry, "read")
    copy = visitor.client.application.test_client()
    copy.set_cookie("chatplate", visitor.client.get_cookie("chatplate").value)
    with monkeypatch.context() as later:
        later.setattr(sign_ins, "LIFETIME", timedelta(seconds=-1))
        assert not is_signed_in(copy)
    assert is_signed_in(copy)
    visitor.send("/sign-out")
    assert not is_signed_in(copy)


@pytest.mark.parametrize("site", ["http://localhost", "https://localhost", "http://public.example"])
def test_the_cookie_is_kept_from_scripts_and_other_sites(registry, site):
    client = create_app(in_mode(registry, "dry-run", public_url="https://public.example")).test_client()
    url = f"{site}/sign-in"
    response = client.post(url, data={"csrf": field(client.get(url), "csrf"), "token": make_token(registry, "read")[1]})
    name, *attributes = response.headers["Set-Cookie"].split("; ")
    assert {"HttpOnly", "SameSite=Lax", "Path=/"} <= set(attributes)
    assert ("Secure" in attributes) == name.startswith("__Host-") == (site != "http://localhost")


def test_a_wrong_token_is_refused_and_not_shown_again_and_signing_out_works(registry):
    visitor = Visitor(registry, "read")
    refused = visitor.send("/sign-in", token="chatplate_wrong")
    assert (refused.status_code, "chatplate_wrong" in refused.text) == (403, False)
    assert visitor.send("/sign-out").status_code == 303
    assert not is_signed_in(visitor.client)


def test_the_cookie_means_nothing_to_the_api(registry):
    record(registry, restricted=True)
    admin = Visitor(registry, "admin")
    assert admin.client.post("/api/v1/verifications", json={"model": "a/b"}).status_code == 401
    assert admin.send("/api/v1/pull-requests/1/reject").status_code == 401
    assert admin.get("/api/v1/models/owner/model/template").status_code == 404


def test_every_form_needs_its_own_visitor_s_csrf_token(registry):
    admin, stranger = Visitor(registry, "admin"), Visitor(registry)
    own, foreign = admin.csrf(), stranger.csrf()
    paths = form_paths(admin.client.application)
    assert set(paths) > OPEN_FORMS
    for path in paths:
        for csrf, site in (("", "same-origin"), ("é", "none"), (foreign, "same-origin"), (own, "same-site")):
            response = admin.client.post(path, data={"csrf": csrf}, headers={"Sec-Fetch-Site": site})
            assert (response.status_code, "This form is out of date" in response.text) == (403, True), path
    cookieless = admin.client.application.test_client(use_cookies=False)
    assert cookieless.post("/sign-in", data={"csrf": foreign, "token": admin.token}).status_code == 403


def test_each_form_needs_its_scope(registry):
    stranger, reader, writer = (Visitor(registry, scope) for scope in (None, "read", "write"))
    for path in set(form_paths(stranger.client.application)) - OPEN_FORMS:
        assert (stranger.send(path).status_code, reader.send(path).status_code) == (401, 403), path
        assert (writer.send(path).status_code == 403) == path.startswith("/pull-requests"), path


def test_signing_in_leads_back_only_to_this_site(registry):
    visitor = Visitor(registry, "read")
    away = ["//other.example", "https://other.example", "/\\other.example", "/\t/other.example", "javascript:x", "/\n"]
    assert {visitor.send("/sign-in", token=visitor.token, next=path).location for path in away} == {"/"}
    assert visitor.send("/sign-in", token=visitor.token, next="/models?q=a%2Fb").location == "/models?q=a%2Fb"


def test_an_approval_is_of_what_was_shown(registry):
    registry = in_mode(registry, "approve")
    record(registry)
    admin = Visitor(registry, "admin")
    seen = field(admin.get("/pull-requests/1"), "seen")
    record(registry, commit="b" * 40)
    stale = admin.send("/pull-requests/1/approve", seen=seen)
    assert (stale.status_code, "has changed since" in text_of(stale)) == (409, True)
    assert admin.send("/pull-requests/1/approve").status_code == 422
    assert all_proposals(registry)[0].state == "pending"
    assert admin.send("/pull-requests/1/approve", seen=field(admin.get("/pull-requests/1"), "seen")).status_code == 303
    assert all_proposals(registry)[0].state == "approved"


def test_an_admin_rejects_opts_out_and_pauses(registry):
    for name in ("one/a", "two/b"):
        record(registry, name)
    admin = Visitor(registry, "admin")
    assert "nothing can be approved" in admin.read("/pull-requests/1")
    admin.send("/pull-requests/1/reject")
    admin.send("/pull-requests/opt-out", target="Two", reason="They asked.")
    assert [proposal.state for proposal in all_proposals(registry)] == ["skipped", "rejected"]
    assert "They asked." in admin.read("/pull-requests/opt-outs")
    assert "two is opted out" in admin.read("/pull-requests/2")
    assert "is opted out" not in Visitor(registry).read("/pull-requests/2")
    assert "They asked." not in Visitor(registry, "write").read("/pull-requests/opt-outs")
    assert "Give an owner" in text_of(admin.send("/pull-requests/opt-out", target="a b"))
    admin.send("/pull-requests/opt-in", target="two")
    assert "Nobody is opted out" in admin.read("/pull-requests/opt-outs")
    admin.send("/pull-requests/pause")
    assert "Resume the bot" in admin.read("/pull-requests")


def test_a_form_that_is_sent_twice_acts_once_and_shows_its_result(registry):
    registry = in_mode(registry, "approve")
    for name in ("one/a", "two/b"):
        record(registry, name)
    admin = Visitor(registry, "admin")
    job, proposal = admin.send("/find", model="owner/new").location, admin.get("/pull-requests/1")
    approval = {name: field(proposal, name) for name in ("seen", "state")}
    last_id = field(admin.get("/publish/templates"), "last_id")
    for path, fields, result in (
        (f"{job}/cancel", {}, "Cancelled"),
        (f"{job}/retry", {}, "Queued"),
        ("/pull-requests/1/approve", approval, "Approved"),
        ("/pull-requests/1/approve", {"seen": approval["seen"]}, "Approved"),
        ("/pull-requests/2/reject", {}, "Rejected"),
        ("/pull-requests/opt-out", {"target": "hf.co/three"}, "three"),
        ("/pull-requests/opt-in", {"target": "three"}, "Nobody is opted out"),
        ("/publish/templates", {"name": "mine", "source": "x", "last_id": last_id}, "mine@1 is published"),
        ("/templates/mine/tag?version=1", {"tag": "stable"}, "Remove the tag stable"),
        ("/templates/mine/untag?version=1", {"tag": "stable"}, "Tag this version"),
        ("/templates/mine/yank?version=1", {}, "mine@1 is yanked"),
    ):
        for _ in range(2):
            assert result in admin.read(admin.send(path, **fields).location), path
    assert Visitor(registry, "write").send("/templates/mine/restore?version=1").status_code == 403
    with registry.store.write() as session:
        session.get(Proposal, 1).state = "unconfirmed"
    assert "Unconfirmed" in admin.read(admin.send("/pull-requests/1/approve", **approval).location)
