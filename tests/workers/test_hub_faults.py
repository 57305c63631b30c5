"""What the Hub does to a job. Only a fact about the checkpoint is final."""

import json

import pytest
from flask import request

from chatplate.errors import ChatplateError
from chatplate.hub.checkpoint import open_on_hub
from chatplate.hub.tokens import drop_write_token
from chatplate.services import jobs, scans, verifications
from chatplate.services.registry import Registry
from chatplate.settings import Settings
from chatplate.web.app import create_app
from tests.support.hub import BOT_TOKEN, EGRESS_LIMIT
from tests.support.large_hub import FILES
from tests.support.records import all_proposals, record, run, write


@pytest.fixture
def registry():
    return Registry()


@pytest.mark.parametrize(
    ("fault", "code"),
    [(EGRESS_LIMIT, "download_limit"), (403, "unavailable"), (RuntimeError, "unavailable"), (OSError, "unavailable")],
)
@pytest.mark.parametrize("whose", ["model", "base"])
def test_weights_that_cannot_be_fetched_for_now_leave_no_verdict(
    hub, registry, tiny_base, tiny_chatml, monkeypatch, fault, code, whose
):
    repos = {"base": hub.add(tiny_base), "model": hub.add(tiny_chatml)}
    weights = f"/{repos[whose].id}/resolve/{repos[whose].head}/model.safetensors"
    if isinstance(fault, int):
        hub.chaos = lambda _: fault if (request.method, request.path) == ("GET", weights) else None
    else:  # as hf_xet fails, below any HTTP call of Python's
        from huggingface_hub.file_download import http_get

        def transfer(url, *arguments, **options):
            if url.endswith(weights):
                raise fault("Data processing error: CAS service error")
            return http_get(url, *arguments, **options)

        monkeypatch.setattr("huggingface_hub.file_download.http_get", transfer)
    job, report = run(registry, jobs.submit(registry, repos["model"].id, base=repos["base"].id))
    assert (job.state, job.error_code, report) == ("queued", code, None)
    assert jobs.waiting_for(job).next_at == job.due_at


@pytest.mark.parametrize("repo", [{"private": True}, {"gated": True}])
@pytest.mark.parametrize(
    ("mode", "tokens", "advice"),
    [
        ("auto", {"HF_TOKEN": BOT_TOKEN}, "set CHATPLATE_HF_READ_TOKEN"),
        ("dry-run", {}, "set CHATPLATE_HF_READ_TOKEN"),
        ("auto", {"HF_TOKEN": BOT_TOKEN, "CHATPLATE_HF_READ_TOKEN": "other"}, "token in CHATPLATE_HF_READ_TOKEN"),
        ("dry-run", {"HF_TOKEN": "other"}, "token in HF_TOKEN"),
    ],
)
def test_a_worker_names_the_token_that_it_reads_with(hub, monkeypatch, repo, mode, tokens, advice):
    environment = dict(tokens)
    drop_write_token(environment, Settings(bot_mode=mode, hf_read_token=tokens.get("CHATPLATE_HF_READ_TOKEN")))
    monkeypatch.delenv("HF_TOKEN")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ChatplateError, match=advice):
        open_on_hub(hub.add(FILES, **repo).id).path("config.json")


def test_a_quantized_checkpoint_that_cannot_run_points_to_its_original(hub, registry, tiny_chatml):
    original, copy = hub.add(tiny_chatml), hub.add(tiny_chatml)
    config = json.loads((tiny_chatml / "config.json").read_text()) | {"quantization_config": {"quant_method": "hqq"}}
    copy.commit(
        {"config.json": json.dumps(config).encode(), "README.md": f"---\nbase_model: {original.id}\n---".encode()}
    )
    run(registry, jobs.submit(registry, copy.id))
    record(registry, original.id, commit=original.head)
    client = create_app(registry).test_client()
    lookup = client.get(f"/api/v1/models/{copy.id}/template").json
    assert (lookup["verdict"], lookup["template"], lookup["quantized_from"]["verdict"]) == (
        "unsupported",
        None,
        "verified",
    )
    assert client.get(lookup["quantized_from"]["lookup"]).json["model"] == original.id


def test_a_commands_own_verdict_is_served_and_proposes_nothing(hub, registry, tmp_path):
    repo, other = hub.add(FILES), Registry(Settings(home=tmp_path / "other"))
    record(other, repo.id, commit=repo.head)
    report = all_proposals(other)[0].verification.report
    verifications.record_local(registry, verifications.Inspection(repo.id, repo.head, repo.head, False, None), report)
    assert create_app(registry).test_client().get(f"/api/v1/models/{repo.id}/template").json["verdict"] == "verified"
    assert (all_proposals(registry), write(registry, scans.settled, [repo.id.lower()])) == ([], set())
