import json
import os
import shutil
from pathlib import Path
from uuid import uuid4

import pytest
from huggingface_hub import constants as hub_constants
from huggingface_hub import snapshot_download
from hypothesis import settings
from sqlalchemy import create_engine, text

from chatplate.chat.catalogue import formats
from chatplate.hub import client as hub_client
from chatplate.services.registry import Registry
from chatplate.settings import Settings
from tests.support import servers, tiny
from tests.support.hub import BOT_TOKEN, StandInHub

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Nothing may be skipped in CI. {report.longrepr[2]}"
    return report


def pytest_collection_modifyitems(items):
    """The longest files first, so that the processes end together."""
    items.sort(key=lambda item: (item.path.name != "test_real_models.py", item.path.parent.name != "e2e"))


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("CHATPLATE_") and name != "CHATPLATE_TEST_DATA"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CHATPLATE_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def test_data():
    folder = Path(os.environ.get("CHATPLATE_TEST_DATA", "../shared/data"))
    return folder if folder.is_dir() else pytest.skip("Set CHATPLATE_TEST_DATA to the folder of test data")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The stand-in Hub. This process and its children reach no other one while it lasts."""
    hub, cache = StandInHub(), str(tmp_path / "hub-cache")
    variables = {"HF_ENDPOINT": hub.url, "HF_TOKEN": BOT_TOKEN, "HF_HUB_CACHE": cache}
    variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    # huggingface_hub has read the environment already.
    loaded = {"ENDPOINT": hub.url, "HF_HUB_CACHE": cache, "HF_TOKEN_PATH": str(tmp_path / "no-token")}
    loaded |= {"HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}"}
    loaded |= {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_XET": True}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name, value in loaded.items():
        monkeypatch.setattr(hub_constants, name, value)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
    monkeypatch.setattr(hub_client, "_spent_until", {})
    hub_client._api.cache_clear()
    yield hub
    hub_client._api.cache_clear()
    hub.close()


@pytest.fixture(scope="session")
def postgres_server():
    with servers.postgres() as url:
        yield url


@pytest.fixture
def postgres_url(postgres_server):
    name = f"test_{uuid4().hex}"
    engine = create_engine(postgres_server.replace("://", "+psycopg://"), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.execute(text(f"CREATE DATABASE {name}"))
    engine.dispose()
    return f"{postgres_server}/{name}"


@pytest.fixture(params=["sqlite", "postgresql"])
def registry(request):
    url = request.getfixturevalue("postgres_url") if request.param == "postgresql" else None
    registry = Registry(Settings(database_url=url))
    yield registry
    registry.store.engine.dispose()


@pytest.fixture(scope="session")
def tiny_base(tmp_path_factory):
    return tiny.pretrain(tmp_path_factory.mktemp("tiny-base"))


@pytest.fixture(scope="session")
def tiny_chatml(tiny_base, tmp_path_factory):
    return tiny.tune(tiny_base, tmp_path_factory.mktemp("tiny-chatml"), formats()["chatml"])


@pytest.fixture
def checkpoint_copy(tiny_chatml, tmp_path):
    return shutil.copytree(tiny_chatml, tmp_path / "checkpoint")


def download(repo_id):
    return Path(
        snapshot_download(
            repo_id, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"], ignore_patterns="*/*"
        )
    )


@pytest.fixture(scope="session")
def real_base():
    return download("HuggingFaceTB/SmolLM2-135M")


@pytest.fixture(scope="session")
def real_chat():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def real_chat_stripped(real_chat, tmp_path_factory):
    return stripped(real_chat, tmp_path_factory.mktemp("anonymous"))


@pytest.fixture(scope="session")
def granite():
    """Trained on completions only, and its base cannot be had."""
    return download("ibm-granite/granite-4.0-350m")


@pytest.fixture(scope="session")
def granite_stripped(granite, tmp_path_factory):
    return stripped(granite, tmp_path_factory.mktemp("anonymous"))


def stripped(model, folder):
    """With no template, card or name."""
    for path in model.iterdir():
        if path.name not in ("README.md", "tokenizer_config.json", "chat_template.jinja"):
            (folder / path.name).symlink_to(path.resolve())
    config = json.loads((model / "tokenizer_config.json").read_text())
    config.pop("chat_template", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    return folder
