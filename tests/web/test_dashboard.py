from chatplate.report import Sample
from chatplate.services.publishing import publish_template
from tests.support.records import record

MARKUP = "<script>alert(1)</script>"


def test_empty_pages_say_what_to_do(client):
    assert "chatplate infer" in client.get("/").text
    assert "/api/v1/verifications" in client.get("/models").text
    assert "chatplate tools push" in client.get("/tools").text
    assert "dry-run" in client.get("/pull-requests").text
    assert client.get("/models/no/such").status_code == 404


def test_templates_and_model_output_are_shown_as_text(client, registry):
    publish_template(registry.store, "markup", MARKUP, "test")
    record(registry, reasons=[MARKUP], samples=[Sample(prompt=MARKUP, reply=MARKUP, stopped=True)])
    for path in ("/", "/models/owner/model", "/templates/markup"):
        response = client.get(path)
        assert "&lt;script&gt;alert(1)" in response.text
        assert "<script" not in response.text
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
