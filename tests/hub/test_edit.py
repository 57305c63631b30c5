import json

from hypothesis import given
from hypothesis import strategies as st

from chatplate.hub.checkpoint import open_folder
from chatplate.hub.edit import set_template_key, write_template

values = st.recursive(
    st.none() | st.integers() | st.text('{}":,\\ é'),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "chat_template"]), inner),
    max_leaves=5,
)
configs = st.dictionaries(st.sampled_from(["eos_token", "chat_template", "}", "é"]), values)


@given(configs, st.sampled_from([None, 2, "\t"]), st.sampled_from(["\n", "\r\n"]), st.text())
def test_only_the_template_changes(config, indent, line_end, source):
    before = (json.dumps(config, indent=indent) + "\n").replace("\n", line_end)
    after = set_template_key(before, source)
    assert json.loads(after) == {**config, "chat_template": source}
    if config and "chat_template" not in config:
        end = len(before[: before.rindex("}")].rstrip())
        assert after.startswith(before[:end])
        assert after.endswith(before[end:])


def test_writing_replaces_a_link_and_leaves_its_target_alone(tmp_path):
    blob, folder = tmp_path / "blob", tmp_path / "model"
    blob.write_text('{\n  "a": 1\n}\n')
    folder.mkdir()
    (folder / "tokenizer.json").touch()
    (folder / "tokenizer_config.json").symlink_to(blob)
    write_template(open_folder(folder), "T")
    assert blob.read_text() == '{\n  "a": 1\n}\n'
    assert (folder / "tokenizer_config.json").read_text() == '{\n  "a": 1,\n  "chat_template": "T"\n}\n'
    assert (folder / "chat_template.jinja").read_text() == "T"
