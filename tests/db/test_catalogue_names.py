"""The catalogue and users never displace each other's versions."""

from pathlib import Path

import pytest

from chatplate.chat import catalogue
from chatplate.chat.template import Template
from chatplate.errors import ConflictError
from chatplate.services import publishing
from chatplate.services.transfer import import_registry
from chatplate.services.version_reads import publish_catalogue
from chatplate.web.app import create_app
from tests.support.records import record

# Its users had published chatml@2 (tagged stable), zephyr@2 and idefics@1, and yanked the catalogue's zephyr@1.
RELEASED_EXPORT = Path(__file__).with_name("written-by-0.3.0.jsonl.gz")
CHATML = catalogue.find_template("chatml").source


def test_users_keep_their_names_through_upgrades(registry, monkeypatch):
    import_registry(registry.store, RELEASED_EXPORT, "test")
    changed = {name: catalogue.formats()[name].model_copy(update={"prefix": "New"}) for name in ("chatml", "alpaca")}
    upgraded = catalogue.formats() | changed
    monkeypatch.setattr(catalogue, "formats", lambda: upgraded)
    client = create_app(registry).test_client()

    def get(reference):
        name, _, version = reference.partition("@")
        found = client.get(f"/api/v1/templates/{name}/versions/{version or 'latest'}").json
        return found.get("code") or f"{found['name']}@{found['version']} {found['origin']}"

    expected = {
        "chatml": "chatml@2 published",
        "chatml@stable": "chatml@2 published",
        "chatml@1": "chatml@1 catalogue",
        "catalogue:chatml": "catalogue:chatml@2 catalogue",
        "catalogue:chatml@1": "catalogue:chatml@1 catalogue",
        "idefics": "idefics@1 published",
        "catalogue:idefics": "catalogue:idefics@1 catalogue",
        "catalogue:zephyr": "yanked",
        "alpaca": "alpaca@2 catalogue",
        "catalogue:alpaca": "alpaca@2 catalogue",
        "catalogue:mine": "not_found",
    }
    assert {reference: get(reference) for reference in expected} == expected
    assert client.get("/api/v1/models/a/b/template").json["template"]["source"] == CHATML
    assert client.get("/templates/catalogue:chatml").status_code == 200
    assert publishing.publish_template(registry.store, "chatml", "Mine again", "test")[0].version == 3
    with registry.store.read() as session:
        assert {name for name, _ in publishing.yanked_templates(session)} == {"zephyr"}


@pytest.mark.parametrize("name", ["ChatML", "chatml-bos"])
def test_a_catalogue_formats_name_cannot_be_published_under(registry, name):
    publish_catalogue(registry.store)
    with pytest.raises(ConflictError, match=f"my-{name.lower()}"):
        publishing.publish_template(registry.store, name, "Mine", "test")
    assert publishing.publish_template(registry.store, "chatml", CHATML, "test")[1] is False
    assert publishing.publish_tools(registry.store, name, [{"name": "f"}], "test")[1] is True


def test_what_a_worker_finds_does_not_displace_a_users_version(registry):
    publishing.publish_template(registry.store, "from-base", "Mine", "test")
    record(registry, template=Template(name="from-base", source=CHATML), template_origin="parent")
    client = create_app(registry).test_client()
    assert client.get("/api/v1/templates/from-base/versions/latest/raw").text == "Mine"
    assert [one["version"] for one in client.get("/api/v1/templates?q=from-base").json["items"]] == [1]


def test_an_import_named_as_a_catalogue_format_takes_its_owners_name_too(registry, hub):
    hub.add({"config.json": b"{}", "chat_template.jinja": CHATML.encode()}, "Vendor/Phi-4")
    [row] = publishing.import_templates(registry.store, "Vendor/Phi-4", None, None, "test")
    assert row.name == "vendor-phi-4"
