"""How text is cut up for showing, and how what people paste is read."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatplate.chat import special_tokens
from chatplate.chat.catalogue import formats
from chatplate.hub import addresses
from chatplate.web.dashboard import diffs, json_text, pieces

texts = st.lists(st.sampled_from([*"ab \t\n\r\"'{}", "\r\n", "{{", "}}", "{% ", " %}", "{#", "<s>", "raw"])).map(
    "".join
)


def joined(parts):
    return "".join("\r" if "unseen" in style else text for style, text in parts)


@given(texts)
def test_highlighting_and_marking_lose_no_character(text):
    assert joined(pieces.prompt(text, ["b ", ""])) == text
    for kind in ("templates", "tools"):
        lines = list(filter(None, map(joined, pieces.highlighted(text, kind))))
        assert lines == text.splitlines(keepends=True)


def test_characters_that_hide_or_reorder_text_show_by_name():
    shown = [text for _, text in pieces.plain("a\u202eb\u200b\U000e0041\xa0\r")]
    assert shown == ["a", "U+202E", "b", "U+200B", "U+E0041", "U+00A0", "CR"]


@given(texts, texts, st.booleans())
def test_each_side_of_a_diff_is_its_whole_prompt_even_when_time_has_run_out(old, new, is_late):
    rows = diffs.rows(old, new + "!", 0 if is_late else diffs.match_deadline(), as_prompts=True)
    assert "".join(joined(row.old.pieces) for row in rows if row.old) == old
    assert "".join(joined(row.new.pieces) for row in rows if row.new) == new + "!"
    assert all(row.is_changed or joined(row.old.pieces) == joined(row.new.pieces) for row in rows)


@given(texts, texts)
def test_a_text_box_changes_no_line_end(original, edited):
    def as_sent(text):
        return re.sub(r"\r\n?|\n", "\r\n", text)

    assert diffs.with_line_ends_of(original, as_sent(original)) == original
    assert as_sent(diffs.with_line_ends_of(original, as_sent(edited))) == as_sent(edited)


@pytest.mark.parametrize(
    ("pasted", "expected"),
    [
        (' "Owner/Name" ', ("Owner/Name", None)),
        ("a/b@refs/pr/3", ("a/b", "refs/pr/3")),
        ("hf.co/a/b", ("a/b", None)),
        ("https://huggingface.co/a/b.git", ("a/b", None)),
        ("https://huggingface.co/a/b/discussions/4#x", ("a/b", None)),
        ("https://huggingface.co/a/b?library=transformers", ("a/b", None)),
        ("https://huggingface.co/a/b/blob/v1.0/config.json", ("a/b", "v1.0")),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F3", ("a/b", "refs/pr/3")),
        ("https://huggingface.co/datasets/a/b", None),
        ("https://huggingface.co/a", None),
        ("huggingface.co/a", None),
        ("../b", None),
        ("a/b@$(x)", None),
    ],
)
def test_a_checkpoint_is_read_from_what_was_pasted(pasted, expected):
    assert addresses.parse(pasted) == expected


documents = st.recursive(
    st.none() | st.integers() | st.text(',:[]{}"\n a'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(',:}"a'), inner, max_size=3),
)


@given(documents, st.data(), st.sampled_from(["\n", "\r\n"]))
def test_a_path_into_json_leads_to_the_line_of_its_value(document, data, line_end):
    path, parent, key = [], (top := [document]), 0
    while isinstance(node := parent[key], list | dict) and node:
        parent, key = node, data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        path.append(key)
    parent[key] = "HERE"
    text = json.dumps(top[0], indent=1).replace("\n", line_end)
    assert "HERE" in text.split(line_end)[json_text.line_of(text, [*path, "absent"]) - 1]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("\ufeff[\r\n// a tool\r\n]", 2, "no comments"),
        ("```json\n[]\n```", 1, "Markdown fence"),
        ('[\n"a"\n"b"]', 3, "a comma or a closing bracket is missing"),
        ("{\r'a': 1}", 2, "double quotes"),
    ],
)
def test_a_fault_in_json_is_said_plainly_at_its_line(text, line, cause):
    with pytest.raises(json_text.JsonError, match=cause) as raised:
        json_text.parse(text)
    assert raised.value.line == line


def test_each_format_with_special_tokens_is_in_the_catalogue():
    assert special_tokens._by_format().keys() <= formats().keys()
    assert special_tokens.of_format("alpaca-no-preamble")["eos_token"] == "</s>"
