"""Reading training sets, through `render`."""

import csv
import gzip
import io
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from chatplate.chat import dataset_files
from chatplate.chat.catalogue import find_template
from tests.support.commands import chatplate

PAIRS = [('Say "hi",\nplease; é', "Hi."), ("[1, 2]", "007"), ("null", '[{"role": "user", "content": "A chat."}]')]
HELLO = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def turns(*texts, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, (roles[index % 2], text), strict=True)) for index, text in enumerate(texts)]


def chatml(*texts):
    return "".join(f"<|im_start|>{one['role']}\n{one['content']}<|im_end|>\n" for one in turns(*texts))


SHAPES = {
    "openai": lambda ask, reply: {"id": 1, "prompt": ask, "messages": turns(ask, reply)},
    "sharegpt": lambda ask, reply: {"conversations": turns(ask, reply, roles=("human", "gpt"), keys=("from", "value"))},
    "alpaca": lambda ask, reply: {"Instruction": ask, " input": "", "OUTPUT": reply},
    "strings": lambda ask, reply: {"prompt": ask, "completion": reply},
    "lists": lambda ask, reply: {"prompt": turns(ask), "completion": turns(ask, reply)[1:]},
}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table(rows, cell=json.dumps, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows({key: one if isinstance(one, str) else cell(one) for key, one in row.items()} for row in rows)
    return text.getvalue().encode("utf-8-sig")


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink := io.BytesIO())
    return sink.getvalue()


def arrow(rows, new_writer=pyarrow.ipc.new_stream):
    columns = pyarrow.Table.from_pylist(rows)
    with new_writer(sink := io.BytesIO(), columns.schema) as writer:
        writer.write_table(columns)
    return sink.getvalue()


FORMATS = {
    "a.jsonl": lines,
    "lines.json": lambda rows: b"\xef\xbb\xbf\r\n" + lines(rows).replace(b"\n", b"\r\n\r\n"),
    "list.json": lambda rows: json.dumps(rows, indent=1).encode(),
    "list.jsonl": lambda rows: json.dumps(rows).encode(),
    "indented.jsonl": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows).encode(),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": rows}).encode(),
    "pandas.json": lambda rows: json.dumps(
        {key: {at: row[key] for at, row in enumerate(rows)} for key in rows[0]}
    ).encode(),
    "columns.json": lambda rows: json.dumps({key: [row[key] for row in rows] for key in rows[0]}).encode(),
    "a.jsonl.gz": lambda rows: gzip.compress(lines(rows)),
    "a.CSV": table,
    "pandas.csv": lambda rows: table(rows, lambda one: repr(one).replace("}, {", "} {"), delimiter=";"),
    "a.tsv": lambda rows: b"sep=\t\n\t\n" + table(rows, delimiter="\t")[3:],
    "a.parquet": parquet,
    "a.arrow": arrow,
    "feather.arrow": lambda rows: arrow(rows, pyarrow.ipc.new_file),
    "a.yaml": lambda rows: yaml.safe_dump(rows, default_style='"', sort_keys=False).encode(),
}


def rendered(data, *options, template="chatml"):
    result = chatplate("render", template, data, *options)
    assert result.stdout, result.stderr
    return [row.get("prompt") or row["error"] for row in map(json.loads, result.stdout.splitlines())]


@pytest.fixture
def write(tmp_path):
    def write(content, name="train.jsonl"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else lines(content))
        return path

    return write


@pytest.mark.parametrize("name", FORMATS)
def test_the_same_chats_give_the_same_prompts_in_every_shape_and_format(write, name):
    for shape in SHAPES.values():
        data = write(FORMATS[name]([shape(*pair) for pair in PAIRS]), name)
        assert rendered(data) == [chatml(*pair) for pair in PAIRS]


def test_an_input_beside_a_prompt_is_neither_dropped_nor_guessed_at(write):
    data = write([{"prompt": "Add.", "input": "1, 2", "completion": "3"}])
    assert "--columns input=input" in chatplate("render", "chatml", data).stderr
    assert rendered(data, "--columns", "input=input") == [chatml("Add.\n\n1, 2", "3")]
    assert rendered(data, "--columns", "prompt=prompt,completion=completion") == [chatml("Add.", "3")]


def test_an_input_a_system_prompt_and_a_history_are_kept(write):
    row = {"instruction": "Add.", "input": "1, 2", "output": "3", "system": "Be brief.", "history": [["Hi", "Hello"]]}
    expected = "<|im_start|>system\nBe brief.<|im_end|>\n" + chatml("Hi", "Hello", "Add.\n\n1, 2", "3")
    assert rendered(write([row])) == rendered(write(table([row]), "a.csv")) == [expected]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": "Hello", "rejected": "Go"},
        {"prompt": HELLO[:1], "chosen": HELLO[1:], "rejected": turns("Hi", "Go")[1:]},
        {"prompt": "Hi", "chosen": HELLO, "rejected": turns("Hi", "Go"), "messages": HELLO},
        {"conversations": [{"from": "human", "value": "Hi"}], "chosen": HELLO[1], "rejected": "Go"},
    ],
)
def test_a_preference_is_two_chats(write, row):
    assert rendered(write([row], "one.json")) == [chatml("Hi", "Hello"), chatml("Hi", "Go")]


def test_naming_the_prompt_of_a_preference_keeps_its_replies(write):
    data = write(b'question, chosen, rejected\nHi, "Hello, you", Go', "a.csv")
    assert "--columns prompt=" in chatplate("render", "chatml", data).stderr
    assert rendered(data, "--columns", "prompt=question") == [chatml("Hi", "Hello, you"), chatml("Hi", "Go")]


def test_calls_and_tools_are_the_same_in_sharegpt_and_after_parquet_has_joined_their_keys(write):
    template = write(b"{{ tools | tojson }}{{ messages | tojson }}", "t.jinja")
    openai, sharegpt = [], []
    for key in ("city", "day"):
        tool, call = {"name": "f", "parameters": {key: {"type": "string"}}}, {"name": "f", "arguments": {key: "x"}}
        reply = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
        messages = [HELLO[0], reply, {"role": "tool", "content": "ok"}]
        openai.append({"messages": messages, "tools": [{"type": "function", "function": tool}]})
        spoken = {"human": "Hi", "function_call": json.dumps(call), "observation": "ok"}
        spoken = [{"from": speaker, "value": text} for speaker, text in spoken.items()]
        sharegpt.append({"conversations": spoken, "tools": json.dumps([tool])})
    expected = [json.dumps(row["tools"]) + json.dumps(row["messages"]) for row in openai]
    typed = {key: [[json.dumps(one) for one in row[key]] for row in openai] for key in openai[0]}
    schema = pyarrow.schema(dict.fromkeys(typed, pyarrow.list_(pyarrow.json_())))
    pyarrow.parquet.write_table(pyarrow.table(typed).cast(schema), as_json := write(b"", "json.parquet"))
    for data in (write(sharegpt), write(parquet(openai), "a.parquet"), as_json):
        assert rendered(data, template=template) == expected


@pytest.mark.parametrize(
    ("row", "cause", "columns", "texts"),
    [
        ({"Q": "Hi", "A": "Hello"}, "It has `Q`, `A`", "prompt=q,completion=A", ("Hi", "Hello")),
        ({"prompt": "Hi", "response": "Hello"}, "`response`", "completion=response", ("Hi", "Hello")),
        ({"prompt": "A", "text": "B", "reply": "C"}, "`reply`", "input=text,completion=reply", ("A\n\nB", "C")),
        ({"dialog": HELLO}, "It has `dialog`", "messages=dialog", ("Hi", "Hello")),
        ({"messages": HELLO, "prompt": "A", "completion": "B"}, "two different", "prompt=prompt", ("A", "B")),
        ({"messages": HELLO, "conversations": turns("A")}, "two different", "messages=messages", ("Hi", "Hello")),
        (
            {"instruction": "Add.", "context": "1, 2", "response": "3"},
            "`context`",
            "input=context,output=response",
            ("Add.\n\n1, 2", "3"),
        ),
    ],
)
def test_columns_that_are_unclear_are_refused_until_they_are_named(write, row, cause, columns, texts):
    data = write([row, row])
    refused = chatplate("render", "chatml", data)
    assert (refused.exit_code, refused.stdout) == (2, "")
    assert cause in refused.stderr
    assert "--columns" in refused.stderr
    assert rendered(data, "--columns", columns) == [chatml(*texts)] * 2
    assert "but no `gone`" in chatplate("render", "chatml", data, "--columns", f"{columns},system=gone").stderr


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat.json", json.dumps(HELLO, indent=2)),
        ("chat.json", '{"messages": [\n' + ",\n".join(map(json.dumps, HELLO)) + "\n]}"),
        ("chat.json", '{"instruction": "Hi", "output": "Hello"}\n'),
        ("chat.YML", "messages:\n- {role: user, content: Hi}\n- role: assistant\n  content: Hello"),
        ("chat.yaml", json.dumps(HELLO)),
    ],
)
def test_one_chat_is_printed_as_it_is(write, name, content):
    assert chatplate("render", "chatml", write(content.encode(), name)).stdout == chatml("Hi", "Hello")


def test_a_bad_row_fails_alone(write):
    bad = [b"{broken", b"", b'{"text": "Hi"}', b'[{"role": "user", "content": "\\ud800"}]', b'{"prompt": "\xe9"}']
    data = write(b"\r\n".join([*bad, lines([HELLO] * 300)]), "train.JSONL")
    result = chatplate("render", "chatml", data)
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert (result.exit_code, len(rows), rows[-1]["prompt"]) == (1, 304, chatml("Hi", "Hello"))
    assert [row["line"] for row in rows if "error" in row] == [1, 3, 4, 5]
    assert "more cells" in rendered(write(b"prompt,completion\nHi,Hello\n\nHi, you,Hello", "a.csv"))[1]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("chat.json", b"", "is empty"),
        ("chat.json", b"[]", "is empty"),
        ("a.csv", b"prompt,completion\n", "is empty"),
        ("chat.json", b"```json\n[]\n```", "it starts with '```json"),
        ("chat.json", b'[{"role": "user"},\n]', '"user"}, ]'),
        ("a.json", b'[\n{"prompt": "a"}\n{"prompt": "b"}]', "at line 3: Expecting ','"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b"prompt,completion\nHi,Hello", "it starts with 'prompt,completion'"),
        ("a.jsonl", json.dumps(HELLO).encode("utf-16"), "is not UTF-8"),
        ("a.csv", "prompt,completion\nHi,Hello".encode("utf-16-le"), "is not UTF-8"),
        ("a.csv", b'prompt,completion\n"Hi,Hello\nHi,Hello', "not valid CSV, at row 1"),
        ("a.csv", b"prompt,prompt\nHi,Hello", "two columns named 'prompt'"),
        ("a.parquet", parquet([{"messages": HELLO}])[:-9], "not a whole Parquet file"),
        ("a.jsonl.gz", gzip.compress(lines([HELLO]))[:-9], "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(write, name, content, cause):
    result = chatplate("render", "chatml", write(content, name))
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_template_in_utf_16_with_no_bom_is_refused(write, encoding):
    result = chatplate("render", write(find_template("chatml").source.encode(encoding), "t.jinja"), write([HELLO]))
    assert (result.exit_code, "Save it as UTF-8" in result.stderr) == (2, True)


def test_parquet_names_its_extra(write, monkeypatch):
    data = write(parquet([{"messages": HELLO}]), "a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "parquet extra" in chatplate("render", "chatml", data).stderr


values = st.sampled_from([None, True, -12345.5e-7, "", 'A "long" text, with é, 😀 and ] in it.', [[], {}]])


@given(
    st.lists(st.fixed_dictionaries({"a": values}), min_size=1, max_size=6),
    st.sampled_from([None, 1]),
    st.integers(20, 60),
)
def test_a_json_list_is_read_whole_wherever_the_window_ends(tmp_path_factory, rows, indent, window):
    (path := tmp_path_factory.getbasetemp() / "list.json").write_text(json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dataset_files, "CHUNK_CHARS", window)
        assert [row.value for row in dataset_files.read_rows(path, "")] == rows


def shard(text, form=parquet):
    return form([{"prompt": text, "completion": "."}])


def test_a_dataset_is_read_by_its_files_names_from_the_hub_or_a_folder(hub, write, tmp_path):
    files = {f"data/{name}.parquet": shard(name) for name in ("train-1", "train-0", "test-0")}
    files |= {"train.jsonl": shard("a copy", lines), "README.md": b"", "dataset_infos.json": b"{}"}
    repo = hub.add(files)
    for name, content in files.items():
        write(content, name)
    first = repo.head
    repo.commit({"data/train-1.parquet": None})
    assert rendered(f"https://huggingface.co/datasets/{repo.id}") == [chatml("train-0", ".")]
    for reference in (f"{repo.id}@{first}", tmp_path / "data"):
        assert rendered(reference) == [chatml("train-0", "."), chatml("train-1", ".")]
        assert rendered(reference, "--split", "test") == [chatml("test-0", ".")]
        assert "from: train, test" in chatplate("render", "chatml", reference, "--split", "dev").stderr
    assert "neither a file nor a dataset" in chatplate("render", "chatml", "owner/gone").stderr
    hub.requests.clear()
    assert ("Check the path" in chatplate("render", "chatml", "data/gone.jsonl").stderr, hub.requests) == (True, [])


def test_a_card_says_which_files_a_subset_and_a_split_have(hub):
    configs = [
        {"config_name": "en", "data_files": [{"split": "sft", "path": "en/*"}, {"split": "dpo", "path": ["b.csv"]}]},
        {"config_name": "de", "data_files": "c.jsonl"},
    ]
    files = {"en/a.parquet": shard("a"), "b.csv": shard("b", table), "c.jsonl": shard("c", lines)}
    repo = hub.add(files, card_data={"configs": configs})
    assert "--subset, from: en, de" in chatplate("render", "chatml", repo.id).stderr
    assert "--split, from: sft, dpo" in chatplate("render", "chatml", repo.id, "--subset", "en").stderr
    assert rendered(repo.id, "--subset", "en", "--split", "sft") == [chatml("a", ".")]
    assert rendered(repo.id, "--subset", "de") == [chatml("c", ".")]
