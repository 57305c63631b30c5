"""A real gpu worker, and what it holds on its machine."""

import json
import logging
import os
import signal
import subprocess
import sys
import time

import httpx2
import psutil
import pytest

from chatplate.errors import ConflictError, InvalidInputError, UnavailableError, UnsupportedModelError
from chatplate.hub.cache import BoundedCache
from chatplate.hub.checkpoint import open_on_hub
from chatplate.hub.tokens import drop_write_token
from chatplate.logs import _Formatter
from chatplate.services import jobs, workers
from chatplate.services.registry import Registry
from chatplate.settings import Settings
from chatplate_workers.slot import Gpu, take_gpus, take_slot
from tests.support.commands import chatplate
from tests.support.hub import BOT_TOKEN, HANG
from tests.support.records import in_mode, run
from tests.support.servers import free_port, wait_for


def test_a_crash_a_cancel_or_a_time_limit_ends_only_its_job(hub, tiny_chatml, tmp_path):
    port, log, limit = free_port(), tmp_path / "log", 8
    environment = os.environ | {"CHATPLATE_JOB_TIME_LIMIT": str(limit)}
    command = [sys.executable, "-m", "chatplate", "worker", "--queue=gpu", f"--probe-port={port}"]
    worker = subprocess.Popen(command, env=environment, stderr=log.open("w"))
    hub.hang_seconds = 120

    def show(job_id):
        return json.loads(chatplate("jobs", "show", job_id, "--json").stdout)

    def job_processes():
        return [job for pool in psutil.Process(worker.pid).children() for job in pool.children()]

    def start_hanging(*arguments):
        hub.faults["info"] = [HANG]
        printed = chatplate("jobs", *arguments).stdout
        wait_for(lambda: not hub.faults["info"])
        return printed.split()[0]

    try:
        job_id = start_hanging("submit", hub.add(tiny_chatml).id)
        assert "cpu" in chatplate("jobs", "workers").stdout
        chatplate("jobs", "cancel", job_id)
        wait_for(lambda: not job_processes(), 15)
        assert "cancelled" in chatplate("jobs", "list", "--state=failed").stdout

        start_hanging("retry", job_id)
        hub.faults["info"] = [HANG]
        job_processes()[0].send_signal(signal.SIGSEGV)
        wait_for(lambda: not hub.faults["info"])
        assert (show(job_id)["state"], show(job_id)["error"]["code"]) == ("running", "crashed")
        wait_for(lambda: time.sleep(1) or show(job_id)["state"] == "failed")
        assert show(job_id)["error"]["code"] == "time_limit"

        assert httpx2.get(f"http://127.0.0.1:{port}/healthz").status_code == 200
        metrics = httpx2.get(f"http://127.0.0.1:{port}/metrics").text
        assert 'chatplate_worker_jobs_total{code="cancelled",state="failed"} 1.0' in metrics

        start_hanging("retry", job_id)
        left = psutil.Process(worker.pid).children(recursive=True)
        worker.terminate()
        assert (worker.wait(30), show(job_id)["state"]) == (0, "queued")
        wait_for(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in left), 15)
    finally:
        worker.kill()
    events = [json.loads(line) for line in log.read_text().splitlines() if line.startswith("{")]
    assert [event["code"] for event in events if event["message"] == "Job ended"][:3] == [
        "cancelled",
        "crashed",
        "time_limit",
    ]


def test_a_model_goes_to_a_worker_with_enough_memory_before_its_weights_are_fetched(hub, tiny_chatml, monkeypatch):
    registry, repo = Registry(), hub.add(tiny_chatml)
    with registry.store.write() as session:
        workers.heartbeat(session, "large", "gpu", "card", 2**36)
    job, _ = run(registry, jobs.submit(registry, repo.id), memory_bytes=2**30)
    assert (job.state, job.failures, job.memory_bytes > 2**30) == ("queued", 0, True)
    monkeypatch.setenv("CHATPLATE_MEMORY_LIMIT", "1GiB")
    _, report = run(registry, job)
    assert (report.verdict, "too large" in report.reasons[0]) == ("unsupported", True)
    assert not [path for _, path in hub.requests if path.endswith(".safetensors")]


def test_a_model_past_the_disk_budget_is_unsupported(hub, tiny_chatml):
    registry = in_mode(Registry(), "dry-run", disk_budget=500_000)
    _, report = run(registry, jobs.submit(registry, hub.add(tiny_chatml).id))
    assert (report.verdict, "CHATPLATE_DISK_BUDGET" in report.reasons[0]) == ("unsupported", True)


def test_downloads_push_out_the_oldest_and_never_what_is_in_use(hub, tmp_path):
    repos = [hub.add({"file": bytes([number]) * 10_000}) for number in range(4)]

    def fetch(*numbers):
        cache = BoundedCache(tmp_path / "downloads", 25_000)
        return [open_on_hub(repos[number].id, cache=cache).path("file") for number in numbers]

    [first], [second], _, [third] = fetch(0), fetch(1), fetch(0), fetch(2)
    assert [path.exists() for path in (first, second, third)] == [True, False, True]
    with pytest.raises(UnsupportedModelError, match="do not fit"):
        fetch(0, 2, 3)
    assert first.exists()


def test_a_full_disk_is_no_verdict(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("chatplate.hub.cache.KEPT_FREE_BYTES", 2**60)
    with pytest.raises(UnavailableError, match="too full"):
        open_on_hub(hub.add({"file": b"x"}).id, cache=BoundedCache(tmp_path / "downloads", 2500)).path("file")


def test_one_worker_to_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    cards = [Gpu(index, f"uuid-{index}", "Card", 2**34) for index in range(3)]

    def take(*wanted):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
        return take_gpus(cards, wanted), os.environ["CUDA_VISIBLE_DEVICES"]

    assert take() == (cards[:1], "4")
    with pytest.raises(ConflictError):
        take(0)
    with pytest.raises(InvalidInputError, match="no GPU 3"):
        take(3)
    assert take(1, 2) == (cards[1:], "5,6")
    with pytest.raises(ConflictError):
        take()
    one, other = take_slot(Settings(), "gpu", cards[1:]), take_slot(Settings(), "gpu")
    assert (one.memory_bytes, one.name != other.name, one.folder != other.folder) == (2**35, True, True)


@pytest.mark.parametrize(
    ("mode", "read_token", "left"),
    [("auto", None, None), ("approve", "R", "R"), ("dry-run", "R", "R"), ("dry-run", None, "W")],
)
def test_only_the_hub_worker_keeps_the_write_token(mode, read_token, left, tmp_path):
    (tmp_path / "token").write_text("W")
    environment = {"HF_TOKEN": "W", "HF_HOME": str(tmp_path)}
    drop_write_token(environment, Settings(bot_mode=mode, hf_read_token=read_token))
    command = [sys.executable, "-c", "from huggingface_hub import get_token; print(get_token())"]
    assert subprocess.check_output(command, env=environment, text=True).strip() == str(left)


@pytest.mark.parametrize("as_json", [True, False])
def test_secrets_stay_out_of_the_log(as_json):
    secrets = [BOT_TOKEN, "chatplate_" + "a-" * 21 + "a", "hunter2"]
    fields = {"msg": f"{secrets[0]} {secrets[1]}", "cause": "redis://:hunter2@host/0", "job": "j"}
    line = _Formatter(as_json=as_json).format(logging.makeLogRecord(fields | {"levelname": "INFO"}))
    assert '"j"' in line
    assert not [secret for secret in secrets if secret in line]
