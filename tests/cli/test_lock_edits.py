import json
from types import SimpleNamespace

import pytest

import chatplate as library
from chatplate.services.registry import Registry
from tests.support.commands import chatplate
from tests.support.records import COMMIT, record


@pytest.fixture
def models(tmp_path):
    record(Registry(), "owner/model")
    (models := tmp_path / "models.txt").write_text("owner/model")
    assert chatplate("lock", models).exit_code == 0
    return models


def rewrite(models, version, **changes):
    [pin] = json.loads((lock := models.with_suffix(".lock")).read_text())["models"]
    pin = {key: value for key, value in sorted((pin | changes).items()) if value is not None}
    lock.write_text(json.dumps({"version": version, "models": [pin]}, indent=4), "utf-8-sig", newline="\r\n")
    return lock


@pytest.mark.parametrize(
    "change", [{"revision": "b" * 40}, {"stop_tokens": ["</s>"]}, {"status": "shipped"}, {"digest": None}], ids=str
)
def test_an_edit_to_any_field_is_found(models, change):
    lock = rewrite(models, 2, **change)
    result = chatplate("lock", models, "--check")
    assert (result.exit_code, "the lock was edited" in result.stderr) == (1, True)
    with pytest.raises(library.ChatplateError, match="was edited"):
        library.attach(SimpleNamespace(chat_template=None), "owner/model", change.get("revision", COMMIT), lock=lock)


def test_a_lock_that_is_only_formatted_anew_passes(models):
    rewrite(models, 2)
    result = chatplate("lock", models, "--check")
    assert (result.exit_code, result.stderr) == (0, "")


def test_a_lock_of_version_1_is_still_used_and_its_limit_is_noted(models):
    lock = rewrite(models, 1, digest=None)
    result = chatplate("lock", models, "--check")
    assert (result.exit_code, "has no digests" in result.stderr) == (0, True)
    pin = library.attach(SimpleNamespace(chat_template=None), "owner/model", COMMIT, lock=lock)
    assert pin.stop_tokens == ["<|im_end|>"]
