"""What the lists hold, and whom they show it to. On both databases."""

import html
import re

from chatplate.chat.template import Template
from chatplate.services import jobs
from chatplate.services.publishing import publish_template, publish_tools
from chatplate.services.versions import TEMPLATES
from chatplate.web.dashboard import inputs
from tests.support.pages import Visitor
from tests.support.records import record
from tests.support.warm_start import warm_start  # noqa: F401


def names(visitor, path):
    """From every page in turn."""
    page = visitor.get(path)
    assert page.status_code == 200
    following = re.search(r'rel="next" href="([^"]*)"', page.text)
    rest = names(visitor, page.request.path + html.unescape(following[1])) if following else []
    return re.findall(r'<td class="name"><a[^>]*>([^<]*)', page.text) + rest


def test_lists_are_searched_filtered_and_paged(registry, monkeypatch):
    monkeypatch.setattr(inputs, "ROWS", 2)
    chats = ["acme/chat-1", "acme/chat-2", "acme/chat-3"]
    for name in (*chats, "Other/Chat"):
        record(registry, name)
    record(registry, "acme/base", verdict="not_chat")
    jobs.cancel(registry, jobs.submit(registry, "queued/One", known_public=True).id, "test")
    visitor = Visitor(registry)
    for name in ("mine", "yours"):
        publish_template(registry.store, name, "{{ messages }}", "test")
    with registry.store.write() as session:
        TEMPLATES.set_tag(session, "mine@1", "stable", "test")
    expected = {
        "/models?q=acme/&verdict=verified": chats,
        "/models?q=https://huggingface.co/acme/base": ["acme/base"],
        "/pull-requests?q=acme&state=pending": chats[::-1],
        "/verifications?q=other/chat&state=done": ["Other/Chat"],
        "/verifications?state=failed": [],
        "/verifications?q=QUEUED/one&state=cancelled": ["queued/One"],
        "/templates?origin=published": ["mine", "yours"],
        "/templates?tag=stable&q=in": ["mine"],
        "/templates/chatml": [*chats, "Other/Chat"],
    }
    assert {path: names(visitor, path) for path in expected} == expected
    for query in ("q=%00", "page=-1", f"page={10**30}", "verdict=x&state=x&origin=x", f"q={'x' * 999}"):
        for path in ("/models", "/pull-requests", "/verifications", "/templates", "/templates/chatml"):
            assert visitor.get(f"{path}?{query}").status_code in (200, 422)


def test_templates_are_found_as_people_name_models(registry):
    visitor = Visitor(registry)
    best = {
        "Llama 3.1": ["llama-3"],
        "meta-llama/Llama-3.2-1B-Instruct": ["llama-3"],
        "llama": ["llama-2", "llama-3", "llama-4"],
        "phi 3": ["phi-3"],
        "PHI4": ["phi-4", "phi-4-mini"],
        "gemma 2": ["gemma"],
        "Qwen2.5": ["chatml"],
        "chat tinyllama": ["zephyr"],
        "command_r": ["command-r"],
    }
    assert {text: names(visitor, f"/templates?q={text}")[: len(first)] for text, first in best.items()} == best
    assert names(visitor, "/templates?q=100%25") == names(visitor, "/templates?q=nonesuch+3") == []


def test_a_private_checkpoint_changes_nothing_that_a_stranger_sees(registry):
    stranger, reader = Visitor(registry), Visitor(registry, "read")
    record(registry, "owner/public")
    publish_tools(registry.store, "net", [{"name": "ping"}], "test")
    listings = ["/", "/models?q=owner", "/pull-requests", "/verifications", "/verifications?q=owner/secret"]
    own = ["/templates/chatml", "/models/owner/secret", "/models/owner/secret/badge.svg", "/find?model=owner/secret"]
    paths = [*listings, *own, "/tools/net", "/templates", "/pull-requests/2"]

    def seen():
        stranger.client.application.extensions.pop("counts", None)
        responses = {path: stranger.get(path) for path in paths}
        return {path: (one.status_code, re.sub(r"<time.*?</time>", "", one.text)) for path, one in responses.items()}

    before = seen()
    record(registry, "owner/secret", restricted=True)
    hidden = Template(name="dictated-1", source="hidden format")
    job = record(
        registry, "owner/secret", commit="b" * 40, restricted=True, template=hidden, template_origin="dictated"
    )
    jobs.submit(registry, "owner/secret", tools="net")
    assert seen() == before

    by_job = [f"/verifications/{job.id}", f"/verifications/{job.id}/report.json", f"/playground?verification={job.id}"]
    assert [stranger.get(path).status_code for path in by_job] == [404] * 3
    assert "hidden format" in reader.read(by_job[-1])
    assert stranger.get(f"/models/owner/public?verification={job.id}").status_code == 404
    for path in [*listings, *own[:2], *by_job[:2], "/tools/net", "/pull-requests/2"]:
        response = reader.get(path, follow_redirects=True)
        assert ("owner/secret" in response.text, response.headers["Cache-Control"]) == (True, "private, no-store"), path
    assert reader.get("/models/owner/secret/badge.svg").text == before["/models/owner/secret/badge.svg"][1]
