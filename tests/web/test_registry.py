"""Tags, yanks, diffs, the lookup's details, and what guards them."""

import pytest
from llguidance import LLMatcher

from chatplate.chat.catalogue import find_template
from chatplate.chat.template import Template, sha256_of
from chatplate.db.models import Job, now
from chatplate.report import VERIFIER_VERSION, Report
from chatplate.services import hub_state, jobs, leases, verifications
from chatplate.services.publishing import publish_tools
from chatplate.services.registry import Registry
from chatplate.settings import Settings
from chatplate.web import lookup_cache
from chatplate.web.app import create_app
from chatplate.web.limits import caller_address
from tests.support import servers
from tests.support.api import LOOKUP, problem
from tests.support.records import COMMIT, all_proposals, in_mode, record
from tests.support.servers import wait_for

CHATML = find_template("chatml")
NO_PROMPT = CHATML.source.replace("if add_generation_prompt", "if false")
HELLO = [{"role": "user", "content": "Hello"}]
WITH_CALLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def write(client, bearer):
    headers = bearer()
    return lambda method, path, **body: client.open(f"/api/v1{path}", method=method, json=body, headers=headers)


def test_a_version_keeps_its_credit_and_its_findings(client, write):
    published = write("POST", "/templates/mine/versions", source=NO_PROMPT, message="First.", licence="mit").json
    assert published.items() >= {"author": "test", "message": "First.", "licence": "mit", "origin": "published"}.items()
    assert [finding["code"] for finding in published["checks"]["findings"]] == ["generation_prompt_ignored"]
    for reference in ("1", "latest", published["sha256"], f"sha256:{published['sha256']}"):
        assert client.get(f"/api/v1/templates/mine/versions/{reference}").json == published
    assert client.get(f"/api/v1/templates/sha256/{published['sha256']}").json["name"] == "mine"
    assert [row["name"] for row in client.get("/api/v1/templates?q=FIRST.").json["items"]] == ["mine"]
    assert client.get("/api/v1/templates?q=%25").json["items"] == []


@pytest.mark.parametrize("kind", ["templates", "tools"])
def test_a_yanked_version_is_never_chosen_but_can_be_pinned(client, write, bearer, kind):
    for name in "ab":
        body = {"source": name} if kind == "templates" else {"tools": [{"name": name}]}
        write("POST", f"/{kind}/mine/versions", **body)

    def version(reference):
        return client.get(f"/api/v1/{kind}/mine/versions/{reference}").json.get("version")

    assert write("PUT", f"/{kind}/mine/tags/Stable", version=2).json["tags"] == ["stable"]
    assert version("stable") == 2
    assert write("POST", f"/{kind}/mine/versions/2/yank", reason="Wrong.").json["yank_reason"] == "Wrong."
    assert [version(reference) for reference in ("latest", "stable", "2")] == [1, None, 2]
    assert client.get(f"/api/v1/{kind}?q=mine").json["items"][0]["version"] == 1
    assert problem(write("PUT", f"/{kind}/mine/tags/stable", version=2)) == (409, "yanked")
    assert problem(write("POST", "/verifications", model="a/b", **{kind[:8]: "mine@2"})) == (409, "yanked")
    client.delete(f"/api/v1/{kind}/mine/versions/2/yank", headers=bearer("admin"))
    assert version("stable") == 2
    assert write("DELETE", f"/{kind}/mine/tags/stable").status_code == 204
    assert version("stable") is None


def test_only_what_is_pinned_is_cached_for_ever_and_everything_has_an_etag(client, registry):
    record(registry)
    raw = "/api/v1/templates/chatml/versions/{}/raw"
    for path in (raw.format(1), raw.format(CHATML.sha256), raw.format("latest"), LOOKUP, "/api/v1/models"):
        first = client.get(path)
        assert first.cache_control.immutable == (path in (raw.format(1), raw.format(CHATML.sha256)))
        again = client.get(path, headers={"If-None-Match": first.headers["ETag"]})
        assert (again.status_code, again.data) == (304, b"")
        assert client.get(path).data == first.data


def test_a_cursor_neither_skips_nor_repeats_while_rows_are_added(client, write):
    seen, page = [], 1
    while page:
        listing = client.get(f"/api/v1/templates?limit=30&page={page}").json
        seen += [row["name"] for row in listing["items"]]
        write("POST", f"/templates/0-{len(seen)}/versions", source="x")
        page = listing["next_page"]
    assert len(seen) == len(set(seen)) == 95


def test_diffs_say_what_follows_from_a_change(client, write):
    write("POST", "/templates/mine/versions", source=NO_PROMPT)
    diff = client.get("/api/v1/templates/mine/diff?old=chatml@1").json
    assert "+{%- if false" in diff["source"]
    assert all(change["old"] == change["new"] + "<|im_start|>assistant\n" for change in diff["changed_prompts"])
    assert min(len(diff["changed_prompts"]), diff["unchanged_prompts"]) > 5
    for required in ([], ["x"]):
        tools = [{"name": "f", "parameters": {"properties": {"x": {}}, "required": required}}]
        write("POST", "/tools/set/versions", tools=tools)
    answers = [client.get(f"/api/v1/tools/set/diff?old={old}&new={3 - old}").json for old in (1, 2)]
    assert [answer["compatible"] for answer in answers] == ["no", "yes"]


def test_import_takes_a_vendors_templates_with_their_provenance(client, write, hub):
    files = {"chat_template.jinja": b"a\r\n", "additional_chat_templates/tool_use.jinja": b"b"}
    repo = hub.add(files | {"README.md": b"---\nlicense: mit\n---\n"})
    items = write("POST", "/imports", model=repo.id, name="vendor").json["items"]
    assert [(row["name"], row["licence"]) for row in items] == [("vendor", "mit"), ("vendor-tool_use", "mit")]
    assert items[0]["provenance"] == f"{repo.id}@{repo.refs['main']}:chat_template.jinja"
    assert client.get("/api/v1/templates/vendor/versions/1/raw").data == b"a\r\n"
    assert problem(write("POST", "/imports", model=hub.add(files, gated=True).id)) == (403, "restricted")


def test_the_lookup_carries_what_an_operator_needs(client, registry):
    bos = {"token": "<s>", "written_by_template": False, "added_by_tokenizer": False}
    template = Template(name="calls", source=WITH_CALLS)
    record(registry, template=template, template_origin="registry", stop_token_ids=[2], bos=bos)
    found = client.get(LOOKUP).json
    assert found.items() >= {"status": "verified", "moved_on": False, "stop_token_ids": [2], "bos": bos}.items()
    assert (found["capabilities"]["tools"], found["call_format"]["opening"]) == ("yes", '<call>{"name": "')
    assert "tool_calls" in found["response_template"]["fields"]
    assert f"vllm serve Owner/Model --revision {COMMIT}" in found["usage"]["vllm"]
    compile(found["usage"]["transformers"], "usage", "exec")


def test_many_lookups_at_once_never_guess(client, registry, bearer):
    record(registry, "a/verified")
    record(registry, "a/base", verdict="not_chat")
    record(registry, "a/ships", verdict="mismatch", subject="shipped", ships="T")
    record(registry, "a/unsure", verdict="inconclusive")
    record(registry, "a/secret", restricted=True)
    models = ["A/Verified", "a/base", "a/ships", "a/unsure", "a/secret", "a/verified@v2", "no such id"]

    def ask(**options):
        return client.post("/api/v1/lookup", json={"models": models}, **options).json["items"]

    assert [row["status"] for row in ask()] == ["verified", "base_model", "shipped", *["unknown"] * 4]
    assert [bool(row["template"]) for row in ask()] == [True] + [False] * 6
    assert ask()[4] == ask()[6] | {"model": "a/secret"}
    assert ask(headers=bearer("read"))[4]["status"] == "verified"
    assert problem(client.post("/api/v1/lookup", json={"models": ["a/b"] * 1001})) == (422, "invalid_input")
    assert [row["model"] for row in client.get("/api/v1/models?q=A/s").json["items"]] == ["a/ships"]


def test_a_checkpoint_that_has_moved_on_says_so(client, registry):
    record(registry)
    with registry.store.write() as session:
        hub_state.note_repository(session, "Owner/Model", restricted=False, head="b" * 40)
    assert client.get(LOOKUP).json.items() >= {"revision": COMMIT, "head": "b" * 40, "moved_on": True}.items()
    assert problem(client.get(f"{LOOKUP}/raw")) == (404, "unknown_revision")
    assert client.get(f"{LOOKUP}/raw?revision={COMMIT}").text == CHATML.source


def test_a_hash_leads_to_its_format_and_its_public_users(client, registry, bearer):
    shipped = "{# ours #}" + CHATML.source
    for name in ("a/one", "a/one", "a/one", "a/two"):
        record(registry, name)
    record(registry, "a/three", ships=CHATML.source, verdict="inconclusive")
    record(registry, "a/secret", ships=shipped, restricted=True)
    users, page = [], 1
    while page:
        found = client.get(f"/api/v1/hashes/{CHATML.sha256}?limit=1&page={page}").json
        users, page = users + [(row["model"], row["relation"]) for row in found["items"]], found["next_page"]
    assert users == [("a/one", "verified"), ("a/two", "verified"), ("a/three", "ships")]
    assert client.get(f"/api/v1/hashes/{sha256_of(shipped)}").status_code == 404
    assert client.get(f"/api/v1/hashes/{sha256_of(shipped)}", headers=bearer()).json["format"] == "chatml"


def test_a_write_in_one_process_shows_in_anothers_cache(client, registry, write):
    other = create_app(Registry(registry.settings)).test_client()
    assert other.get(LOOKUP).status_code == 404
    record(registry)
    wait_for(lambda: other.get(LOOKUP).status_code == 200)
    assert client.get(LOOKUP).status_code == 200
    write("POST", "/templates/chatml/versions/1/yank")
    assert "yanked" in client.get(LOOKUP).json["detail"]
    wait_for(lambda: other.get(LOOKUP).status_code == 404)


def test_the_cache_keeps_within_its_size(registry, monkeypatch):
    monkeypatch.setattr(lookup_cache, "MAX_BYTES", 10 * lookup_cache.ENTRY_BYTES)
    app = create_app(registry)
    for number in range(30):
        app.test_client().get(f"/api/v1/models/a/b{number}/template")
    assert 0 < len(app.wsgi_app._entries) < 10


def test_a_template_with_errors_is_never_proposed(registry):
    record(in_mode(registry, "auto"), template=Template(name="broken", source=NO_PROMPT), template_origin="parent")
    [proposal] = all_proposals(registry)
    assert (proposal.state, proposal.note) == ("skipped", "The template has errors: generation_prompt_ignored.")


def test_render_and_check_need_no_token(client):
    def post(path, **body):
        return client.post(f"/api/v1/{path}", json=body)

    assert post("render", template="chatml", messages=HELLO).json["prompt"] == "<|im_start|>user\nHello<|im_end|>\n"
    pinned = {"now": "1999-12-31T00:00:00", "variables": {"x": 1}}
    assert (
        post("render", source="{{ x }} {{ strftime_now('%Y') }}", messages=HELLO, **pinned).json["prompt"] == "1 1999"
    )
    assert problem(post("render", source="{{ 'a' * 10 ** 9 }}", messages=HELLO)) == (422, "template_limit")
    assert problem(post("render", messages=HELLO)) == (422, "invalid_input")
    assert post("check", source=NO_PROMPT).json["findings"][0]["code"] == "generation_prompt_ignored"
    assert post("check", source=NO_PROMPT, fix=True).json["findings"] == []


def test_a_grammar_is_made_for_given_or_published_tools():
    client = create_app(registry := Registry()).test_client()
    publish_tools(registry.store, "set", [{"name": "f"}], "test")

    def post(**body):
        return client.post("/api/v1/grammar", json={"source": WITH_CALLS, "tools": "set", **body})

    assert post().json == post(tools=[{"name": "f"}]).json
    assert LLMatcher.validate_grammar(post().json["grammar"]) == ""
    assert "<[7]>" in post(control_tokens={"<call>": 7}).json["grammar"]
    assert [problem(post(tool_choice="g"))[0], problem(post(tools="missing"))[0]] == [422, 404]


def test_costly_routes_are_rate_limited_for_each_caller(registry, bearer):
    client = create_app(Registry(registry.settings.model_copy(update={"rate_limit": 2}))).test_client()

    def post(**options):
        return client.post("/api/v1/lookup", json={"models": []}, **options)

    *_, refused = (post(headers={"X-Forwarded-For": f"10.0.0.{number}"}) for number in range(3))
    assert (problem(refused), int(refused.headers["Retry-After"]) > 0) == ((429, "rate_limited"), True)
    assert post(environ_base={"REMOTE_ADDR": "10.0.0.9"}).status_code == post(headers=bearer("read")).status_code == 200


@pytest.mark.parametrize("query", ["", "?revision=", f"?revision={COMMIT[:7]}&other=1", "?revision=main&revision=x"])
def test_a_lookup_that_skips_flask_answers_as_the_route_does(query, monkeypatch):
    record(registry := Registry())
    direct = create_app(registry).test_client().get(LOOKUP + query)
    monkeypatch.setattr(lookup_cache.LookupCache, "_look_up", lambda *_: None)
    routed = create_app(registry).test_client().get(LOOKUP + query)
    assert (direct.status, direct.data, dict(direct.headers)) == (routed.status, routed.data, dict(routed.headers))


def test_web_processes_share_their_counts_in_redis_and_go_on_without_it(caplog):
    def post(client, path="lookup"):
        return client.post(f"/api/v1/{path}", json={"models": []} if path == "lookup" else {"source": "x"}).status_code

    with servers.redis() as broker:
        one, other = (create_app(Registry(Settings(rate_limit=2, broker_url=broker))).test_client() for _ in range(2))
        assert [post(one), post(other), post(one), post(other)] == [200, 200, 429, 429]
        assert post(one, "check") == 200  # lookups have an allowance of their own
    assert [post(one) for _ in range(3)] == [200, 200, 429]
    assert caplog.text.count("Redis did not answer") == 1


@pytest.mark.parametrize(
    ("forwarded", "proxies", "address"),
    [
        ("1.1.1.1", 0, "10.0.0.1"),
        ("2.2.2.2, 1.1.1.1", 1, "1.1.1.1"),
        ("1.1.1.1", 2, "10.0.0.1"),
        ("", 1, "10.0.0.1"),
        ("2001:db8::5", 1, "2001:db8::/64"),
        ("::ffff:1.1.1.1", 1, "1.1.1.1"),
    ],
)
def test_a_caller_is_known_by_what_our_own_proxies_say(forwarded, proxies, address):
    assert caller_address({"REMOTE_ADDR": "10.0.0.1", "HTTP_X_FORWARDED_FOR": forwarded}, proxies) == address


def test_the_secret_key_is_the_stores_own(registry, tmp_path):
    keys = [create_app(Registry(one)).secret_key for one in (registry.settings,) * 2 + (Settings(home=tmp_path),)]
    assert keys[0] == keys[1] != keys[2]


def test_metrics_count_private_checkpoints_only_for_a_token(client, registry, bearer):
    before = client.get("/metrics").text
    record(registry, "A/Secret", restricted=True)
    with registry.store.write() as session:
        for state, restricted in (("queued", True), ("failed", True), ("failed", None)):
            fields = {"state": state, "restricted": restricted, "error_code": "gated", "ignore_template": False}
            session.add(Job(model="A/Secret", due_at=now(), **fields))
    assert client.get("/metrics").text == before
    counted = client.get("/metrics", headers=bearer("read")).text
    assert 'chatplate_jobs{state="done"} 1.0' in counted
    assert 'chatplate_failed_jobs{code="gated"} 2.0' in counted


def test_tokens_are_scoped_and_revocable_and_writes_leave_a_trail(client, bearer):
    admin = bearer("admin")
    made = client.post("/api/v1/tokens", json={"name": "ci"}, headers=admin).json
    own = {"Authorization": f"Bearer {made['token']}"}

    def publish(headers):
        return client.post("/api/v1/tools/a/versions", json={"tools": [{"name": "f"}]}, headers=headers).status_code

    assert [publish(bearer("read")), publish(own)] == [403, 201]
    assert [client.get("/api/v1/events", headers=headers).status_code for headers in ({}, own)] == [401, 403]
    client.delete(f"/api/v1/tokens/{made['id']}", headers=admin)
    assert publish(own) == 401
    trail = client.get("/api/v1/events", headers=admin)
    assert [(row["action"], row["actor"]) for row in trail.json["items"][:2]] == [
        ("token.revoke", "test (token 1)"),
        ("tools.publish", "ci (token 2)"),
    ]
    assert made["token"] not in trail.text + client.get("/api/v1/tokens", headers=admin).text


def test_the_docs_page_and_the_metrics_answer(client, registry):
    record(registry)
    assert 'chatplate_jobs{state="done"} 1.0' in client.get("/metrics").text
    page = client.get("/api/v1/docs").text
    assert ("POST /lookup" in page, "//" in page) == (True, False)


def test_a_yank_brings_back_no_verdict_that_was_overruled(client, registry, write):
    record(registry, verdict="not_chat")
    record(registry, verifier_version=VERIFIER_VERSION + 1)
    write("POST", "/templates/chatml/versions/1/yank")
    assert problem(client.get(LOOKUP)) == (404, "unknown_revision")


def test_a_slow_job_does_not_show_again_what_was_hidden_meanwhile(client, registry):
    job = jobs.submit(registry, "Owner/Model")
    with registry.store.write() as session:
        lease = leases.claim(session, job.id, "test")
        hub_state.note_repository(session, "Owner/Model", restricted=False, head=COMMIT)
        hub_state.note_repository(session, "owner/model", restricted=True)
    assert "Owner/Model" not in client.get("/").text
    report = Report(model="Owner/Model", verdict="not_chat", reasons=["No."], verifier_version=2)
    verifications.record(registry, lease, verifications.Inspection("Owner/Model", COMMIT, COMMIT, False, None), report)
    assert [client.get(path).status_code for path in (LOOKUP, f"/api/v1/verifications/{job.id}")] == [404, 404]


def test_bytes_that_are_not_text_get_no_server_error(client):
    assert client.get("/api/v1/templates", headers={"Authorization": "Basic \xff"}).status_code == 200
    assert client.get("/api/v1/templates", environ_overrides={"QUERY_STRING": "q=\xff"}).status_code == 400
