import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatplate.chat.template import Template
from chatplate.hub.checkpoint import open_folder
from chatplate.hub.edit import edited_files, record_of, write_files
from chatplate.hub.json_text import set_key
from chatplate.report import Report
from tests.support.servers import program

values = st.recursive(
    st.none() | st.integers() | st.text('{}":,\\ é'),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "chat_template"]), inner),
    max_leaves=5,
)
configs = st.dictionaries(st.sampled_from(["eos_token", "chat_template", "}", "é"]), values)


@given(configs, st.sampled_from([None, 2, "\t"]), st.sampled_from(["\n", "\r\n"]), st.text())
def test_only_the_template_changes(config, indent, line_end, source):
    before = (json.dumps(config, indent=indent) + "\n").replace("\n", line_end)
    after = set_key(before, "chat_template", source)
    assert json.loads(after) == {**config, "chat_template": source}
    if config and "chat_template" not in config:
        end = len(before[: before.rindex("}")].rstrip())
        assert after.startswith(before[:end])
        assert after.endswith(before[end:])


def stopping_at(token):
    stops = {"stop_tokens": ["<end>", "###"], "stop_token_ids": [token, None]}
    stops["unconfigured_stop_tokens"] = stops["stop_tokens"]
    template = Template(name="t", source="T\x0cT")
    return Report(model="m", verdict="verified", template=template, reasons=[], verifier_version=1, **stops)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "tokenizer.json").touch()
    (folder / "config.json").write_text('{"bos_token_id": 1, "eos_token_id": 2}')
    return folder


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('{"eos_token_id": 5, "top_k": 1}', '{"eos_token_id": [5, 9], "top_k": 1}'),
        ('{"eos_token_id": [\r\n\t5,\r\n\t6\r\n]}', '{"eos_token_id": [\r\n\t5,\r\n\t6,\r\n\t9\r\n]}'),
        ('{"eos_token_id": null}', '{"eos_token_id": [9]}'),
        ('{"top_k": 1}', '{"top_k": 1, "eos_token_id": [2, 9]}'),
        (None, '{\n  "bos_token_id": 1,\n  "eos_token_id": [\n    2,\n    9\n  ]\n}\n'),
    ],
)
def test_the_stop_is_appended_and_the_old_ones_stay(folder, before, after):
    if before:
        (folder / "generation_config.json").write_bytes(before.encode())
    assert edited_files(open_folder(folder), stopping_at(9))["generation_config.json"].decode() == after
    assert "generation_config.json" not in edited_files(open_folder(folder), stopping_at(None))


def test_the_diff_applied_by_git_gives_the_edit(folder):
    (folder / "tokenizer_config.json").write_bytes(b'{\r\n  "a": 1\r\n}')
    files = edited_files(open_folder(folder), stopping_at(9))
    diff = record_of(open_folder(folder), files).diff
    subprocess.run([program("git"), "apply", "--whitespace=nowarn"], input=diff.encode(), cwd=folder, check=True)
    assert {name: (folder / name).read_bytes() for name in files} == files


def test_writing_replaces_a_link_into_the_hubs_cache_and_leaves_its_blob_alone(folder, tmp_path):
    (tmp_path / "blobs").mkdir()
    (blob := tmp_path / "blobs" / "5af5").write_text('{\n  "a": 1\n}\n')
    (folder / "tokenizer_config.json").symlink_to(blob)
    write_files(open_folder(folder), edited_files(open_folder(folder), stopping_at(None)))
    assert blob.read_text() == '{\n  "a": 1\n}\n'
    assert (folder / "tokenizer_config.json").read_text() == '{\n  "a": 1,\n  "chat_template": "T\\fT"\n}\n'
    assert (folder / "chat_template.jinja").read_text() == "T\x0cT"
