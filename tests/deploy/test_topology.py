"""The compose file at work, as docs/deployment.md tells an operator to start it."""

import re

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.files import DEPLOY, read_compose
from tests.deploy.topology import Topology
from tests.support.hub import BOT_TOKEN
from tests.support.servers import wait_for

SECRETS = {"POSTGRES_PASSWORD": "storepassword", "REDIS_PASSWORD": "brokerpassword", "HF_WRITE_TOKEN": BOT_TOKEN}
PORTS = {"web": 8000, "gpu-worker": 9100, "hub-worker": 9100, "scheduler": 9100}


def test_from_a_scheduled_scan_to_an_open_pull_request(wheel, tiny_chatml, hub, tmp_path):
    repo, elsewhere = hub.add(tiny_chatml, "acme/chat"), hub.add(tiny_chatml, "other/chat")
    services = read_compose(
        **SECRETS,
        HF_ENDPOINT=hub.url,
        CHATPLATE_SCAN="author:acme",
        CHATPLATE_BOT_MODE="approve",
        CHATPLATE_PUBLIC_URL="https://registry.example",
        WEB_PROCESSES="1",
    )
    with Topology(services, wheel, tmp_path) as compose:
        token = compose.run("migrate", "tokens", "create", "operator", "--scope=admin").strip()
        compose.up()
        api = f"{compose.url('web', 8000)}/api/v1"

        def logs():
            return "".join(map(compose.log, PORTS))

        def states():
            assert "Traceback" not in logs()
            return [item["state"] for item in httpx2.get(f"{api}/pull-requests").json()["items"]]

        wait_for(lambda: states() == ["pending"])
        assert httpx2.get(f"{api}/models/{repo.id}/template").json()["template"]["name"] == "chatml"
        assert hub.writes() == []
        assert not [path for path in hub.signed_paths if path == "/api/models" or path.endswith(".safetensors")]

        httpx2.post(f"{api}/pull-requests/1/approve", headers={"Authorization": f"Bearer {token}"}).raise_for_status()
        wait_for(lambda: states() == ["open"])
        [pull_request] = repo.pull_requests
        assert "chat_template.jinja" in pull_request.changed
        assert f"https://registry.example/models/{repo.id}" in pull_request.description
        assert elsewhere.pull_requests == []

        scraped = "".join(httpx2.get(f"{compose.url(*place)}/metrics").text for place in PORTS.items())
        metrics = {sample.name for family in text_string_to_metric_families(scraped) for sample in family.samples}
        assert set(re.findall(r"chatplate_\w+", (DEPLOY / "alerts.yaml").read_text())) <= metrics

        assert {name: compose.stop(name) for name in PORTS} == dict.fromkeys(PORTS, 0)
        assert not [text for text in [*SECRETS.values(), "Admin token", "Traceback"] if text in logs()]
