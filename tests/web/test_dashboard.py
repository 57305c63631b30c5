"""What the pages say."""

import io
import json
import re
from html.parser import HTMLParser

import pytest

from chatplate.chat.catalogue import find_template
from chatplate.chat.template import Template
from chatplate.db.models import Proposal, now
from chatplate.report import (
    VERIFIER_VERSION,
    CandidateResult,
    Comparison,
    Sample,
    ScoredConversation,
    ScoredToken,
    ToolTrial,
    TrialCase,
)
from chatplate.services import verifications
from chatplate.services.publishing import publish_template, publish_tools
from chatplate.services.pull_request_text import TITLE
from chatplate.services.versions import TEMPLATES
from tests.support.pages import Visitor, field, text_of
from tests.support.records import COMMIT, in_mode, record
from tests.support.warm_start import warm_start  # noqa: F401

pytestmark = pytest.mark.parametrize("registry", ["sqlite"], indirect=True)
MARKUP = "\"'></textarea></pre><script>alert(1)</script><img src=x onerror=y style=z>"
PAGE = "/models/owner/model"
CHATML = find_template("chatml").source
CHAT = json.dumps([{"role": "user", "content": "Hi"}])


class Elements(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def badge(client, query=""):
    return re.search(r"<title>(.*)</title>", client.get(f"{PAGE}/badge.svg{query}").text)[1]


def raw(visitor, version):
    return visitor.get(f"/api/v1/templates/mine/versions/{version}/raw").data.decode()


def test_empty_pages_say_what_to_do(client):
    assert "chatplate worker --queue gpu" in client.get("/").text
    assert "chatplate scan" in client.get("/models").text
    assert "chatplate tools push" in client.get("/tools").text
    assert "CHATPLATE_BOT_MODE" in client.get("/pull-requests").text
    unknown = client.get("/models/no/such")
    assert (unknown.status_code, "chatplate infer no/such" in unknown.text) == (404, True)
    assert client.get("/find?model=smol").location == "/models?q=smol"


@pytest.mark.usefixtures("hub")
def test_untrusted_text_stays_text_on_every_page(registry):
    source = "{{ messages[0].content }}" + MARKUP
    tools = [{"name": "f", "description": MARKUP, "parameters": {"properties": {MARKUP: {"enum": [MARKUP]}}}}]
    for ending in ("", "!"):
        publish_template(registry.store, "markup", source + ending, "test", author=MARKUP, message=MARKUP)
        publish_tools(registry.store, "markup", [tools[0] | {"description": MARKUP + ending}], "test", message=MARKUP)
    token = ScoredToken(text=MARKUP, kind="marker", surprise=1, expected=MARKUP)
    reading = ScoredConversation(candidate=MARKUP, origin="card", strength=-1, tokens=[token])
    texts = dict.fromkeys(("question", "unconstrained", "constrained"), MARKUP)
    rates = dict.fromkeys(("own_syntax", "removed_probability", "right_calls"), 0.5)
    job = record(
        registry,
        template=Template(name="card-1", source=source),
        stop_tokens=[MARKUP],
        reasons=[MARKUP, f"`{MARKUP}`"],
        candidates=[CandidateResult(name=MARKUP, origin="card", score=-1, objection=MARKUP)],
        contest=Comparison(measure="score", leader=reading, rival=reading),
        samples=[Sample(prompt=MARKUP, reply=MARKUP, stopped=True, template=MARKUP)],
        tools_verdict="mismatch",
        tools_reasons=[MARKUP],
        template_credit={"author": MARKUP, "licence": MARKUP, "provenance": MARKUP},
        tool_trial=ToolTrial(
            candidates=[{"name": MARKUP, "call": MARKUP, **rates}],
            cases=[TrialCase(**texts, unconstrained_valid=False, constrained_valid=True)],
        ),
    )
    admin = Visitor(registry, "admin")
    admin.send("/pull-requests/opt-out", target="someone", reason=MARKUP)
    paths = ["/", PAGE, "/pull-requests/1", "/pull-requests/opt-outs", f"/playground?verification={job.id}"]
    for kind in ("templates", "tools"):
        paths += [f"/{kind}?q=markup", f"/{kind}/markup", f"/{kind}/markup/compare", f"/publish/{kind}?based_on=markup"]
    responses = [admin.get(path) for path in paths]
    responses += [admin.get("/templates/markup", query_string={"version": MARKUP})]
    responses += [
        admin.send("/playground/result", source=one, messages=CHAT, variables=json.dumps({"text": MARKUP}))
        for one in (source, "{{ raise_exception(text) }}")
    ]
    responses += [admin.send("/playground/findings", source=f"{{{{ raise_exception({MARKUP!r}) }}}}")]
    responses += [admin.send("/verifications/new", model=MARKUP), admin.get("/models", query_string={"q": MARKUP})]
    for response in responses:
        assert response.status_code < 500
        assert "alert" in response.text.replace('role="alert"', ""), response.request.url
        for tag, attributes in Elements(response.text).found:
            assert tag != "style"
            assert tag not in ("script", "img") or attributes["src"].startswith(("/static/", "/models/"))
            assert not [name for name in attributes if name == "style" or name.startswith("on")]
        policy = response.headers["Content-Security-Policy"]
        assert all(part in policy for part in ("default-src 'none'", "form-action 'self'", "base-uri 'none'"))
        assert "unsafe" not in policy


def test_the_badge_says_verified_only_while_that_verdict_is_current(client, registry):
    assert badge(client) == "chat template: unknown"
    record(registry, subject="shipped", ships="x")
    assert badge(client) == "chat template: verified"
    record(registry, subject="shipped", ships="x", verdict="mismatch", verifier_version=VERIFIER_VERSION + 1)
    assert badge(client) == "chat template: mismatch"
    record(registry, ships="x", verifier_version=VERIFIER_VERSION + 1)
    record(registry, subject="shipped", ships="x", verdict="unsupported", verifier_version=VERIFIER_VERSION + 1)
    assert badge(client) == "chat template: mismatch"
    assert "ships is not the one that it was trained on" in client.get(PAGE).text
    record(registry, ships="x", verifier_version=VERIFIER_VERSION + 2)
    record(registry, subject="shipped", ships="x", verdict="inconclusive", verifier_version=VERIFIER_VERSION + 2)
    assert badge(client) == "chat format: verified: chatml"
    assert re.search(r"does not vouch for that one\.\s+See that test", text_of(client.get(PAGE)))
    with registry.store.write() as session:
        verifications.note_repository(session, "Owner/Model", restricted=False, head="b" * 40)
    assert badge(client) == "chat template: changed since tested"
    assert "Verified at commit aaaaaaa" in client.get(PAGE).text
    assert badge(client, f"?revision={COMMIT}") == "chat format @ aaaaaaa: verified: chatml"
    with registry.store.write() as session:
        TEMPLATES.set_yanked(session, "chatml@1", "test", yanked=True)
    assert badge(client, f"?revision={COMMIT}") == "chat template: unknown"
    assert "has no current verdict" in client.get(PAGE).text


def test_a_list_colours_only_a_verdict_that_is_the_checkpoint_s_own_today(client, registry):
    def results(path):
        cells = re.findall(r'class="pill (\w+)">(\w+)</span>(?: <span class="chip">([^<]*))?', client.get(path).text)
        return [" ".join(cell).strip() for cell in cells if cell[1] in ("Verified", "Mismatch")]

    record(registry, "owner/overruled")
    record(registry, "owner/overruled", verdict="inconclusive", verifier_version=VERIFIER_VERSION + 1)
    record(registry, commit="b" * 40, head=COMMIT)
    record(registry)
    record(registry, subject="given", verdict="mismatch")
    record(registry, "owner/wrong", subject="shipped", ships="x", verdict="mismatch")
    record(registry, "owner/wrong", ships="x")
    assert results("/verifications")[::-1] == [
        "quiet Verified superseded",
        "quiet Verified another commit",
        "good Verified",
        "quiet Mismatch not its own template",
        "bad Mismatch",
        "quiet Verified not its own template",
    ]
    assert results("/models?q=wrong") == ["good Verified", "bad Mismatch"]
    assert results("/templates/chatml") == ["good Verified"] * 3
    publish_template(registry.store, "shipped", "x", "test")
    assert results("/templates/shipped") == ["bad Mismatch"]
    with registry.store.write() as session:
        TEMPLATES.set_yanked(session, "chatml@1", "test", yanked=True)
    for path in ("/", "/models", PAGE, "/templates/chatml"):
        assert "good Verified" not in results(path)
    assert "quiet Verified template yanked" in results(PAGE)


def test_a_proposal_s_page_says_what_was_and_would_be_sent(registry):
    registry = in_mode(registry, "approve")
    admin = Visitor(registry, "admin")

    def read(**changes):
        with registry.store.write() as session:
            for name, value in changes.items():
                setattr(session.get(Proposal, 1), name, value)
        return admin.read("/pull-requests/1")

    record(registry)
    assert "never sent what is below" in read(state="open", number=7, url="https://hub.example/7")
    assert "what is below" not in read(sent_at=now()).lower()
    record(registry, commit="b" * 40, template=Template(name="chatml", source=f"{{# 2 #}}{CHATML}"))
    update = read()
    assert all(part in update for part in ("Approve the update", "posted under #7", "request is updated", "{# 2 #}"))
    assert TITLE not in update
    assert "can differ from what is on the Hub" in read(state="merged")
    with registry.store.write() as session:
        TEMPLATES.set_yanked(session, "chatml@2", "test", yanked=True)
    yanked = read(state="pending")
    assert ("chatml@2 is yanked" in yanked, "Approve" in yanked) == (True, False)


def test_a_pull_request_s_link_shows_the_current_verdict_at_its_commit(registry):
    overruled = record(registry, reasons=["First."])
    record(registry, verdict="inconclusive", reasons=["Second."], verifier_version=VERIFIER_VERSION + 1)
    record(registry, commit="b" * 40, reasons=["Third."])
    visitor = Visitor(in_mode(registry, "dry-run", public_url="https://chatplate.example"))
    assert "Second." in visitor.read(f"{PAGE}?revision={COMMIT}")
    assert f"https://chatplate.example/api/v1/models/Owner/Model/template/raw?revision={'b' * 40}" in visitor.read(PAGE)
    old = visitor.read(f"/verifications/{overruled.id}")
    assert ("First." in old, "not the current verdict" in old, "vllm serve" in old) == (True, True, False)
    assert "This revision has no current verdict" in visitor.read(f"{PAGE}?revision=v9")


def test_the_chart_shows_the_leader_its_rival_and_the_margin(client, registry):
    scores = {"chatml": -0.1, "chatml-twin": -0.1, "alpaca": -3.1, "untested": None}
    candidates = [CandidateResult(name=name, origin="catalogue", score=score) for name, score in scores.items()]
    record(registry, candidates=candidates)
    assert "90%" in client.get(PAGE).text  # a report from before contests were kept
    leader, rival = (
        ScoredConversation(candidate=one, origin="catalogue", strength=scores[one], tokens=[])
        for one in ("chatml", "alpaca")
    )
    comparison = Comparison(measure="score", variants=["chatml-twin"], leader=leader, rival=rival)
    record(registry, candidates=candidates, contest=comparison)
    page = client.get(PAGE).text
    assert re.findall(r'class="label" title="(.*?)"', page) == ["chatml", "alpaca"]
    assert "The delimiters of chatml are 20 times as likely as those of alpaca." in page


def test_the_chart_has_a_template_under_test_that_the_candidates_list_by_another_name(client, registry):
    leader = ScoredConversation(candidate="chatml", origin="catalogue", strength=0.9, tokens=[])
    rival = ScoredConversation(candidate="shipped", origin="shipped", strength=0.02, tokens=[])
    evidence = {"candidates": [CandidateResult(name="chatml", origin="catalogue", probability=0.9)]}
    evidence["contest"] = Comparison(measure="probability", leader=leader, rival=rival)
    record(registry, subject="shipped", ships="x", verdict="mismatch", **evidence)
    assert re.findall(r'class="label" title="(.*?)"', client.get(PAGE).text) == ["chatml", "shipped (under test)"]


def test_compare_names_the_tag_that_is_missing(client):
    assert "chatml@stable" in text_of(client.get("/templates/chatml/compare?old=stable"))


def test_a_report_shows_its_confidence_and_each_candidate_s_probability(client, registry):
    edited = Template(name="edited-0123abcd", source=CHATML + "\n\n")
    candidates = [
        CandidateResult(name=edited.name, origin="edited", probability=0.97, alignment=12.34, mutual_information=1.5),
        CandidateResult(name="other", origin="dictated", probability=0.02),
    ]
    leader, rival = (
        ScoredConversation(candidate=c.name, origin=c.origin, strength=c.probability, tokens=[]) for c in candidates
    )
    comparison = Comparison(measure="probability", leader=leader, rival=rival)
    record(
        registry, template=edited, template_origin="edited", confidence=0.97, candidates=candidates, contest=comparison
    )
    page = text_of(client.get(PAGE))
    assert "The probability of edited-0123abcd is 97%, and that of other is 2%." in page
    assert all(part in page for part in ("Confidence97%", "12.3", "1.50", "extracted"))
    assert not any(part in page for part in ("Weight delta", "dictated", "older verifier"))
    assert client.get(f"/api/v1{PAGE}/template").json["confidence"] == 0.97
    assert "with a confidence of 97%." in client.get("/api/v1/pull-requests/1").json["description"]
    listed = text_of(client.get("/templates?origin=edited"))
    assert (edited.name in listed, "chatml" in listed) == (True, False)


def test_an_older_verifier_s_report_keeps_its_own_measures(client, registry):
    candidates = [CandidateResult(name="chatml", origin="catalogue", score=-9, imprint=4.25, share=0.5)]
    record(registry, candidates=candidates, verifier_version=3)
    page = text_of(client.get(PAGE))
    assert all(part in page for part in ("Weight delta", "4.2", "100%", "older verifier"))
    assert "Confidence" not in page


def test_only_the_template_under_test_is_called_ruled_out(client, registry):
    tested, other = (
        ScoredConversation(candidate="x", origin=one, strength=-1, tokens=[]) for one in ("shipped", "catalogue")
    )
    for leader, rival, roles in (
        (other, tested, ["best fit", "ruled out"]),
        (tested, other, ["ruled out", "runner-up"]),
    ):
        comparison = Comparison(measure="score", leader=leader, rival=rival)
        record(registry, subject="shipped", ships="x", verdict="mismatch", contest=comparison)
        assert re.findall(r'</strong> <span class="chip">([^<]*)', client.get(PAGE).text) == roles


def test_the_box_shows_a_known_answer_and_queues_the_rest(registry):
    record(registry)
    writer = Visitor(registry, "write")
    assert writer.send("/find", model="owner/model").location == "/models/Owner/Model"
    job = writer.send("/find", model="owner/model@v2").location
    assert "No worker is alive" in writer.read(job)
    writer.send(f"{job}/cancel")
    assert "Cancelled" in writer.read(job)
    writer.send(writer.send("/find", model="owner/new").location + "/cancel")
    assert "Its last verification did not finish" in writer.read("/find?model=owner/new")
    assert "Waiting for a worker" in writer.read(writer.send(f"{job}/retry").location)
    refused = writer.send("/verifications/new", model="owner/kept", template="no-such")
    assert (refused.status_code, 'value="owner/kept"' in refused.text) == (404, True)


def test_publishing_changes_no_line_end_unasked(registry):
    writer = Visitor(registry, "write")

    def publish(source, based_on="", **fields):
        return writer.send(f"/publish/templates?based_on={based_on}", name="mine", source=source, **fields)

    publish("a\r\nb\r\n")
    publish("ignored", file=(io.BytesIO(b"a\r\nb\nc\r\n"), "chat.jinja"))
    assert publish("a\r\nb\r\nc\r\n", "mine@2").location.endswith("version=2&published=same")
    publish("a\r\nb\r\nnew\r\nc\r\n", "mine@2")
    publish("a\r\nb\r\nc\r\n", "mine@2", plain_line_ends="on")
    assert [raw(writer, one) for one in (1, 2, 3, 4)] == [
        "a\nb\n",
        "a\r\nb\nc\r\n",
        "a\r\nb\nnew\r\nc\r\n",
        "a\nb\nc\n",
    ]


def test_a_refused_upload_comes_back_in_the_form_with_its_own_bytes(registry):
    writer = Visitor(registry, "write")
    refused = writer.send("/publish/templates", name="no name", file=(io.BytesIO("\ufeffa\r\nb\n".encode()), "a"))
    writer.send("/publish/templates", name="mine", source="a\r\nb\r\n", source_exact=field(refused, "source_exact"))
    assert raw(writer, 1) == "a\r\nb\n"


def test_a_refused_version_keeps_what_was_typed(registry):
    writer = Visitor(registry, "write")
    for kind, source in (("templates", "kept\r\n{% if %}"), ("tools", '["kept",\r\n,]')):
        response = writer.send(f"/publish/{kind}", name="mine", source=source)
        assert (response.status_code, 'data-error-line="2"' in response.text) == (422, True)
        assert "kept" in text_of(response)
    for source in ('[{"name": "\\ud800"}]', '[{"name": "f", "description": "\\ud800"}]', "[" * 99_999, "", "7"):
        assert writer.send("/publish/tools", name="mine", source=source).status_code == 422
    assert writer.send("/publish/templates", name="mine", file=(io.BytesIO(b"\xff"), "a")).status_code == 422


def test_the_playground_names_the_field_and_line_of_each_fault(registry):
    visitor = Visitor(registry)

    def faults(**fields):
        response = visitor.send("/playground/result", **{"source": "{{ tools }}", "messages": CHAT} | fields)
        assert response.status_code == 200
        return re.findall(r'data-field="(\w+)" data-line="(\d*)"', response.text)

    assert faults(tools='{"name": "f"}', variables='{"eos_token": ""}') == []
    assert faults(messages="[\r\n{]", tools="7", variables="[]") == [
        ("messages", "2"),
        ("tools", "1"),
        ("variables", ""),
    ]
    assert faults(compare="on", other="\r\n\r\n{{ raise_exception('No.') }}") == [("other", "3")]
    assert faults(messages="[]", compare="on") == faults(prefill="on", generation_prompt="on") == [("messages", "")]
    assert faults(messages='[{"content": "\\ud800"}]')
    assert faults(tools='{"name": "\\ud800"}')
    assert faults(source="{{ 'x' * 200000 }}") == []
    assert "Hi" in text_of(visitor.send("/playground", source="{{ messages[0].content }}", messages=CHAT))


def test_the_playground_is_rate_limited(registry):
    visitor = Visitor(in_mode(registry, "dry-run", rate_limit=2))
    last = [visitor.send("/playground/result") for _ in range(3)][-1]
    assert (last.status_code, "Retry-After" in last.headers) == (429, True)
