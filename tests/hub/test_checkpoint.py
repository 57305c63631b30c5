import json

import pytest

from chatplate.errors import InvalidInputError, NotFoundError, UnavailableError
from chatplate.hub.checkpoint import open_checkpoint, open_on_hub
from chatplate.hub.lineage import find_parents, read_card


def config(template):
    return json.dumps({"chat_template": template}).encode()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"chat_template.jinja": b"file", "tokenizer_config.json": config("key")}, "file"),
        ({"tokenizer_config.json": b"\xef\xbb\xbf" + config("key")}, "key"),
        (
            {"tokenizer_config.json": config([{"name": "rag", "template": "r"}, {"name": "default", "template": "d"}])},
            "d",
        ),
        ({"tokenizer_config.json": config([{"name": [], "template": ""}, "odd"])}, "odd"),
        ({"tokenizer_config.json": config({"default": "", "tool_use": "tools"})}, "tools"),
        ({"chat_template.json": config("processor")}, "processor"),
        ({"additional_chat_templates/tool_use.jinja": b"named"}, "named"),
        ({"tokenizer_config.json": config(None)}, None),
        ({"chat_template.jinja": b"\n", "tokenizer_config.json": config("")}, None),
        ({}, None),
    ],
)
def test_a_template_is_found_wherever_it_lives(hub, files, expected):
    assert open_on_hub(hub.add(files).id).shipped_template == expected


def test_an_outage_never_looks_like_a_missing_template(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    checkpoint = open_on_hub(hub.add({"chat_template.jinja": b"T"}).id)
    hub.faults["resolve"] = [503] * 50
    with pytest.raises(UnavailableError):
        assert checkpoint.shipped_template


def test_files_come_from_the_commit_that_was_opened(hub):
    repo = hub.add({"chat_template.jinja": b"old"})
    checkpoint = open_on_hub(repo.id.upper())
    repo.commit({"chat_template.jinja": b"new"})
    assert (checkpoint.name, checkpoint.shipped_template) == (repo.id, "old")


def test_what_is_missing_is_named(hub, tmp_path):
    with pytest.raises(NotFoundError, match="no model owner/nothing"):
        open_checkpoint("owner/nothing")
    with pytest.raises(NotFoundError, match="no such revision"):
        open_checkpoint(hub.add({}).id, "v9")
    with pytest.raises(NotFoundError, match="neither a folder nor a Hub id"):
        open_checkpoint("./no/such/folder")
    with pytest.raises(InvalidInputError, match=r"no config\.json"):
        open_checkpoint(str(tmp_path)).require_config()


def parents_of(repo):
    checkpoint = open_on_hub(repo.id)
    return [(one.name, one.relation, one.template) for one in find_parents(checkpoint, read_card(checkpoint))]


def test_lineage_comes_from_the_card_the_adapter_or_the_config(hub):
    one, two = hub.add({"chat_template.jinja": b"T"}).id, hub.add({}).id
    card = f"\ufeff---\r\nbase_model: {one}\r\n---\r\n".encode()
    assert parents_of(hub.add({"Readme.md": card})) == [(one, "fine-tuned", "T")]
    merge = f"---\nbase_model: [{one}, {two}]\n---\n".encode()
    assert parents_of(hub.add({"README.md": merge})) == [(one, "merged", "T"), (two, "merged", None)]
    adapter = json.dumps({"base_model_name_or_path": two}).encode()
    assert parents_of(hub.add({"adapter_config.json": adapter})) == [(two, "adapted", None)]
    quantized = json.dumps({"_name_or_path": two, "quantization_config": {"quant_method": "awq"}}).encode()
    assert parents_of(hub.add({"config.json": quantized})) == [(two, "quantized", None)]
    assert parents_of(hub.add({"README.md": b"---\nbase_model: [\xff\n---\n"})) == []
    assert parents_of(hub.add({"README.md": b"---\na: !!bool x\n---\n"})) == []


def test_a_card_on_the_hub_cannot_name_a_local_folder_or_expose_a_private_parent(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/b/chat_template.jinja").write_text("local secret")
    private = hub.add({"chat_template.jinja": b"private secret"}, private=True).id
    repo = hub.add({"README.md": f"---\nbase_model: [a/b, {tmp_path}/a/b, {private}]\n---\n".encode()})
    checkpoint = open_on_hub(repo.id)
    assert [parent.checkpoint for parent in find_parents(checkpoint, read_card(checkpoint))] == [None, None]


def test_an_error_names_the_repository_and_not_our_cache(hub, tmp_path):
    repo = hub.add({"tokenizer_config.json": b"{"})
    with pytest.raises(InvalidInputError, match=f"^tokenizer_config.json in {repo.id} is not valid") as raised:
        assert open_on_hub(repo.id).shipped_template
    assert str(tmp_path) not in str(raised.value)
