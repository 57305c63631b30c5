"""`chatplate serve` with real workers, against the stand-in Hub."""

import subprocess
import sys
from pathlib import Path

import psutil

from tests.support import servers
from tests.support.hub import BOT_TOKEN
from tests.support.servers import Service, wait_for

RENDER_AT_PULL_REQUEST = """
import sys
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], revision="refs/pr/1")
chat = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
print(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True), end="")
"""


def proposal_states(service):
    return [item["state"] for item in service.api.get("/pull-requests").json()["items"]]


def test_from_a_checkpoint_with_no_template_to_a_lookup_and_a_pull_request(granite, granite_stripped, hub, tmp_path):
    own = (granite / "chat_template.jinja").read_text()
    hub.add({"chat_template.jinja": own.encode()}, "ibm-granite/granite-4.0-350m")  # the format's reference repository
    repo = hub.add(granite_stripped, "someone/anonymous")
    with Service(tmp_path, CHATPLATE_BOT_MODE="auto") as service:
        job = service.wait_for_job(service.post("/verifications", model=repo.id).json()["id"])
        assert (job["state"], job["verdict"], job["template"]["name"]) == ("done", "verified", "granite-4.0-350m")
        assert (job["tools_verdict"], job["template"]["source"]) == ("verified", own)
        assert [case["constrained_valid"] for case in job["tool_trial"]["cases"]] == [True] * 3

        lookup = service.api.get(f"/models/{repo.id}/template").json()
        assert (lookup["template"], lookup["revision"]) == (job["template"], repo.head)
        assert lookup["stop_tokens"] == ["<|end_of_text|>"]

        wait_for(lambda: proposal_states(service) not in (["approved"], ["sending"]))
        assert proposal_states(service) == ["open"], service.api.get("/pull-requests/1").json()["note"]
        [pull_request] = repo.pull_requests
        assert pull_request.changed.keys() == {"chat_template.jinja", "tokenizer_config.json"}
        assert job["reasons"][1] in pull_request.description
        rendered = subprocess.check_output([sys.executable, "-c", RENDER_AT_PULL_REQUEST, repo.id], text=True)
        assert rendered == (
            "<|start_of_role|>system<|end_of_role|>S<|end_of_text|>\n<|start_of_role|>user<|end_of_role|>Q<|end_of_text|>\n"
            "<|start_of_role|>assistant<|end_of_role|>"
        )

        [web] = [one for one in psutil.Process(service.process.pid).children() if "granian" in one.cmdline()]
        for process in [web, *web.children(recursive=True)] if sys.platform == "linux" else []:
            assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()
        assert not [path for path in hub.signed_paths if path.endswith(".safetensors")]
        for process in service.processes():
            if BOT_TOKEN in process.environ().values():
                assert process.cmdline()[-1] == "hub"

        processes = service.processes()
        assert service.press_ctrl_c() == 0
        assert not [one for one in processes if one.is_running() and one.status() != psutil.STATUS_ZOMBIE]
        assert BOT_TOKEN not in service.log()
        assert "Traceback" not in service.log()


def test_the_example_survives_a_restart(tiny_chatml, hub, tmp_path):
    repo = hub.add(tiny_chatml)
    with Service(tmp_path, f"--example={repo.id}") as first:
        assert first.token
        [job] = first.api.get("/verifications").json()["items"]
        first.wait_for_job(job["id"], ["running"])
        first.press_ctrl_c()

    with Service(tmp_path, f"--example={repo.id}") as service:
        assert service.token is None
        assert service.wait_for_job(job["id"])["verdict"] == "verified"
        assert (proposal_states(service), hub.writes()) == (["pending"], [])


def test_on_postgresql_and_redis_with_approval(tiny_chatml, hub, postgres_url, tmp_path):
    repo = hub.add(tiny_chatml)
    with servers.redis() as broker:
        settings = {"CHATPLATE_DATABASE_URL": postgres_url, "CHATPLATE_BROKER_URL": broker}
        with Service(tmp_path, CHATPLATE_BOT_MODE="approve", **settings) as service:
            missing = service.wait_for_job(service.post("/verifications", model="owner/missing").json()["id"])
            assert (missing["state"], missing["error"]["code"]) == ("failed", "repository_not_found")

            service.post("/tools/own/versions", tools=[{"name": "ping"}])
            queued = service.post("/verifications", model=repo.id, template="chatml@1", tools="own").json()
            job = service.wait_for_job(queued["id"])
            assert (job["verdict"], job["subject"]) == ("verified", "given")
            assert "ping" in job["tool_trial"]["cases"][0]["constrained"]
            assert (proposal_states(service), hub.writes()) == (["pending"], [])

            assert service.post("/pull-requests/1/approve").status_code == 200
            wait_for(lambda: proposal_states(service) == ["open"])
            assert len(repo.pull_requests) == 1
