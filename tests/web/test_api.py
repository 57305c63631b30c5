import hashlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from chatplate.chat.catalogue import find_template
from chatplate.chat.template import Template
from chatplate.report import VERIFIER_VERSION
from chatplate.services import jobs
from chatplate.web.api.app import MAX_REQUEST_BYTES
from chatplate.web.app import create_app
from tests.support.api import LOOKUP, problem
from tests.support.records import COMMIT, all_proposals, in_mode, record, run

WRITES = ["/api/v1/templates/a/versions", "/api/v1/tools/a/versions", "/api/v1/verifications"]


def test_every_write_needs_a_token(client):
    for path in [*WRITES, "/api/v1/pull-requests/1/approve"]:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic YTpi"}):
            assert problem(client.post(path, json={}, headers=headers)) == (401, "unauthorized")


def test_template_versions_are_numbered_and_stored_byte_for_byte(client, bearer):
    def publish(source):
        response = client.post("/api/v1/templates/Mine/versions", json={"source": source}, headers=bearer())
        return response.status_code, response.json["version"]

    source = "é {{ messages }}\r\n"
    assert [publish(source), publish("other"), publish(source)] == [(201, 1), (201, 2), (200, 1)]
    assert client.get("/api/v1/templates/mine/versions/1/raw").data == source.encode()
    assert client.get("/api/v1/templates/mine/versions/1").json["sha256"] == hashlib.sha256(source.encode()).hexdigest()
    assert [row["version"] for row in client.get("/api/v1/templates/mine/versions").json["items"]] == [2, 1]
    assert {"chatml", "mine"} <= {row["name"] for row in client.get("/api/v1/templates").json["items"]}
    for missing in ("mine/versions/3", "mine/versions/" + "9" * 30, "%00/versions/1"):
        assert problem(client.get(f"/api/v1/templates/{missing}")) == (404, "not_found")


def test_tool_sets_keep_their_key_order(client, bearer):
    tools = [{"name": "f", "parameters": {"properties": {"z": {}, "a": {}}}}]
    assert client.post("/api/v1/tools/set/versions", json={"tools": tools}, headers=bearer()).status_code == 201
    [tool] = client.get("/api/v1/tools/set/versions/1").json["tools"]
    assert list(tool["function"]["parameters"]["properties"]) == ["z", "a"]


def test_bad_requests_name_their_cause(client, bearer):
    templates, tools, verifications = WRITES
    headers = bearer()
    for path, request, expected in [
        (templates, {"json": {"source": "{% if %}"}}, (422, "template_error")),
        (templates, {"json": {"source": "a\0b"}}, (422, "template_error")),
        (templates, {"json": {"source": 3}}, (422, "invalid_input")),
        (templates, {"data": "{", "content_type": "application/json"}, (400, "bad_request")),
        (templates, {"data": {"source": "form"}}, (415, "unsupported_media_type")),
        (templates, {"json": {"source": "x" * MAX_REQUEST_BYTES}}, (413, "too_large")),
        ("/api/v1/templates/a b/versions", {"json": {"source": "x"}}, (422, "invalid_name")),
        (tools, {"json": {"tools": [{"name": ""}]}}, (422, "invalid_tools")),
        (verifications, {"json": {"model": "/etc"}}, (422, "invalid_model_id")),
        (verifications, {"json": {"model": "../models"}}, (422, "invalid_model_id")),
        (verifications, {"json": {"model": "a/b", "template": "missing"}}, (404, "not_found")),
        (verifications, {"json": {"model": "a/b", "tempalte": "chatml"}}, (422, "invalid_input")),
    ]:
        assert problem(client.post(path, headers=headers, **request)) == expected, request


texts = st.text(st.characters(codec=None), max_size=6)
keys = st.sampled_from(["source", "tools", "model", "revision", "template", "name", "parameters", "$ref", "$schema"])
bodies = st.recursive(st.none() | st.integers() | texts, lambda inner: st.lists(inner) | st.dictionaries(keys, inner))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(path=st.sampled_from(WRITES), body=bodies)
def test_no_body_causes_a_server_error(client, bearer, path, body):
    assert client.post(path, json=body, headers=bearer()).status_code < 500


def test_a_queued_verification_can_be_followed(client, bearer):
    response = client.post("/api/v1/verifications", json={"model": "a/b", "template": "chatml@1"}, headers=bearer())
    assert response.status_code == 202
    assert client.get(response.location).json["state"] == "queued"
    assert problem(client.get("/api/v1/verifications/nothing")) == (404, "not_found")


def test_the_lookup_serves_a_verified_template_with_its_evidence(client, registry):
    assert problem(client.get(LOOKUP)) == (404, "unknown_model")
    record(registry)
    lookup = client.get(LOOKUP).json
    assert (lookup["verdict"], lookup["revision"], lookup["stop_tokens"]) == ("verified", COMMIT, ["<|im_end|>"])
    assert client.get(f"{LOOKUP}/raw").text == lookup["template"]["source"] == find_template("chatml").source
    assert client.get(lookup["evidence"]).json.items() >= {"state": "done", "reasons": ["Because."]}.items()


@pytest.mark.parametrize("verdict", ["inconclusive", "not_chat", "mismatch", "unsupported"])
def test_no_other_verdict_is_served_or_proposed(client, registry, verdict):
    record(registry, verdict=verdict)
    assert client.get(LOOKUP).json.items() >= {"verdict": verdict, "template": None}.items()
    assert problem(client.get(f"{LOOKUP}/raw")) == (404, "not_verified")
    assert all_proposals(registry) == []


def test_a_failed_try_with_another_template_does_not_hide_the_verified_one(client, registry):
    record(registry)
    record(registry, verdict="mismatch", subject="given", verifier_version=VERIFIER_VERSION + 1)
    record(registry, verdict="unsupported", verifier_version=VERIFIER_VERSION + 1)
    record(registry, subject="given", template=Template(name="theirs", source="T"))
    assert client.get(LOOKUP).json["template"]["name"] == "chatml"
    assert [proposal.state for proposal in all_proposals(registry)] == ["pending"]


def test_the_shipped_template_is_preferred_once_it_is_verified(client, registry):
    record(registry, ships="T", subject="shipped", template=Template(name="shipped", source="T"))
    record(registry, ships="T")
    assert client.get(f"{LOOKUP}/raw").text == "T"
    assert all_proposals(registry) == []


def test_a_verdict_never_carries_over_to_another_revision(client, registry):
    newer, branch = "b" * 40, "c" * 40
    record(registry)
    record(registry, commit=newer, verdict="inconclusive")
    record(registry, commit=branch, head=newer, ref="refs/pr/1")
    served = {
        ref: client.get(LOOKUP, query_string={"revision": ref}).json for ref in ("", "main", COMMIT, "refs/pr/1", "v2")
    }
    assert [served[ref].get("revision") for ref in served] == [newer, newer, COMMIT, branch, None]
    assert [proposal.state for proposal in all_proposals(registry)] == ["skipped"]


def test_a_private_model_is_hidden_from_anonymous_readers(client, registry, bearer):
    secret = Template(name="dictated-1", source="secret format")
    job = record(registry, "Owner/Secret", restricted=True, template=secret, template_origin="dictated")
    paths = ["/api/v1/models/owner/secret/template", f"/api/v1/verifications/{job.id}", "/api/v1/pull-requests/1"]
    assert [client.get(path).status_code for path in [*paths, "/models/owner/secret"]] == [404] * 4
    assert [client.get(path, headers=bearer()).status_code for path in paths] == [200] * 3
    for listing in ("/", "/models", "/pull-requests", "/templates", "/api/v1/pull-requests"):
        assert "Secret" not in client.get(listing).text
        assert "dictated-1" not in client.get(listing).text


def test_a_model_that_turns_private_takes_its_history_with_it(client, registry, hub):
    repo = hub.add({}, private=True)
    earlier = record(registry, repo.id)
    assert repo.id in client.get("/").text
    run(registry, jobs.submit(registry, repo.id))
    assert repo.id not in client.get("/").text + client.get("/models").text
    assert client.get(f"/api/v1/verifications/{earlier.id}").status_code == 404


def test_approval_needs_an_admin_and_a_bot_that_may_send(client, registry, bearer):
    record(registry)
    path, approving = "/api/v1/pull-requests/1/approve", create_app(in_mode(registry, "approve")).test_client()
    assert problem(client.post(path, headers=bearer("admin"))) == (409, "dry_run")
    assert problem(approving.post(path, headers=bearer())) == (403, "forbidden")
    assert approving.post(path, headers=bearer("admin")).json["state"] == "approved"
    assert problem(approving.post(path, headers=bearer("admin"))) == (409, "conflict")


def test_the_openapi_document_and_the_probes_answer(client):
    assert "/api/v1/models/{owner}/{name}/template" in client.get("/api/v1/openapi.json").json["paths"]
    assert [client.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
