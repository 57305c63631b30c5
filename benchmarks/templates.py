"""The rows for checking and rendering."""

import json
import sys
from dataclasses import replace
from functools import partial

import httpx2

from benchmarks import DATA, library, peers, training_sets
from benchmarks.lookups import CHECKPOINTS
from benchmarks.timing import Row, digest_of

ROWS_OF_DATA = 20_000


def check_files(bench, count):
    return bench.chatplate("check", *bench.inputs.vendors_templates(count), statuses=(0, 1))


def lint_files(bench, count):
    return bench.run("chatlint", "check", *bench.inputs.vendors_templates(count), statuses=(0, 1))


def check_data(bench, rows):
    options = ("--data", bench.inputs.training_set(rows), "--max-length", 2048)
    return bench.chatplate("check", bench.real_model, *options, statuses=(0, 1))


def map_data(bench, rows):
    arguments = (bench.real_model, bench.inputs.training_set(rows), bench.new_path())
    return bench.run(sys.executable, "-c", training_sets.PEER, *arguments)


def prompts_in(output):
    return [json.loads(line)["prompt"] for line in output.splitlines()]


def render_file(bench, rows):
    return bench.chatplate("render", bench.real_model, bench.inputs.chats_file(rows), read=prompts_in)


def render_file_by_script(bench, rows):
    return bench.script(peers.render_file, bench.real_model, bench.inputs.chats_file(rows), read=prompts_in)


def qwen3():
    return (DATA / "templates/trl/qwen3.jinja").read_text(encoding="utf-8")


def render_in_python(prepare, bench, chats):
    return bench.in_python(prepare, bench.real_model, qwen3(), bench.inputs.chats(chats))


def python_row(name, chats, ours, theirs):
    ours, theirs = partial(render_in_python, ours), partial(render_in_python, theirs)
    return Row(name, "chats", (chats,), ours, "`apply_chat_template`", theirs)


def post_chat(bench, server, messages):
    body = {"source": qwen3(), "messages": bench.inputs.chat(messages)}
    prompt = httpx2.post(f"{server.url}/api/v1/render", json=body, timeout=60).raise_for_status().json()["prompt"]
    script = bench.inputs.file(
        "wrk.method, wrk.path, wrk.headers['Content-Type'] = 'POST', '/api/v1/render', 'application/json'\n"
        f"wrk.body = io.open('{bench.inputs.file(body)}'):read('*a')"
    )
    return replace(server.load(script), digest=digest_of([prompt]))


def render_by_rest(bench, messages):
    return post_chat(bench, bench.service(CHECKPOINTS), messages)


def render_by_flask(bench, messages):
    return post_chat(bench, bench.peer_server(peers.rendering_app, MODEL=bench.real_model), messages)


ROWS = [
    Row("`check`", "templates", (1, 100), check_files, "chatlint", lint_files),
    Row("`check --data`", "rows", (ROWS_OF_DATA,), check_data, "`datasets.map`", map_data),
    Row("`render`", "rows", (1, ROWS_OF_DATA), render_file, "a transformers script", render_file_by_script),
    python_row("`chatplate.render`, a call for each", 1000, library.render_each, peers.render_each),
    python_row("`chatplate.render_all`", 10_000, library.render_batch, peers.render_batch),
    Row("REST render", "messages", (2, 200), render_by_rest, "Flask with transformers", render_by_flask),
]
