"""The rows for checking and rendering."""

import json
from functools import partial

from benchmarks import DATA, library, peers
from benchmarks.bench import program
from benchmarks.inputs import unseen
from benchmarks.timing import Row

LINES, ROWS, MESSAGES = (10, 100, 1000), (1, 5000, 50_000), (2, 20, 200)
RENDERED = {"Llama 3.1": "trl/llama3_1", "Qwen3": "trl/qwen3", "gpt-oss": "llama.cpp/openai-gpt-oss-120b"}


def check_files(bench, count):
    return bench.chatplate("check", *bench.inputs.vendors_templates(count), statuses=(0, 1))


def lint_files(bench, count):
    return bench.run(program("chatlint"), "check", *bench.inputs.vendors_templates(count), statuses=(0, 1))


def check_in_python(bench, lines):
    return bench.apart(library.checking, bench.inputs.template(lines))


def check_by_rest(bench, lines):
    server, source = bench.service(), bench.inputs.template(lines)
    return server.time(lambda: server.post("/api/v1/check", source=unseen(source)))


def check_data(bench, rows):
    return bench.chatplate("check", bench.real_model, "--data", bench.inputs.training_set(rows))


def prompts_in(output):
    return [json.loads(line)["prompt"] for line in output.splitlines()]


def render_file(bench, rows):
    return bench.chatplate("render", bench.real_model, bench.inputs.training_set(rows), read=prompts_in)


def render_file_by_script(bench, rows):
    return bench.script(peers.render_file, bench.real_model, bench.inputs.training_set(rows), read=prompts_in)


def vendors_source(name):
    return (DATA / f"templates/{RENDERED[name]}.jinja").read_text(encoding="utf-8")


def render_in_python(prepare, name, bench, chats):
    return bench.apart(prepare, bench.real_model, vendors_source(name), bench.inputs.chats(chats))


def render_by_rest(bench, messages, server=None):
    server, body = (
        server or bench.service(),
        {"source": vendors_source("Qwen3"), "messages": bench.inputs.chat(messages)},
    )
    return server.time(lambda: server.post("/api/v1/render", **body))


def render_by_flask(bench, messages):
    return render_by_rest(bench, messages, bench.plain_server("rendering_app", MODEL=str(bench.real_model)))


def render_by_client(bench, messages):
    server, chat = bench.service(purpose="writing"), bench.inputs.chat(messages)
    server.client.templates.push("rendered", vendors_source("Qwen3"))
    return server.time(lambda: server.client.render("rendered", chat))


def render_in_the_playground(bench, messages):
    server, chat = bench.service(), bench.inputs.chat(messages)

    def work():
        page = server.submit("/playground/result", source=vendors_source("Qwen3"), messages=json.dumps(chat))
        assert chat[0]["content"].split()[1] in page.text  # a fault is a page too

    return server.time(work)


def rows():
    script, route = "a transformers script", "a Flask route with transformers"
    yield Row("check", "command", "templates", (1, 10, 100), check_files, "chatlint", lint_files)
    yield Row("check", "Python", "lines", LINES, check_in_python)
    yield Row("check", "REST", "lines", LINES, check_by_rest)
    yield Row("check --data", "command", "rows", ROWS, check_data, f"{script} that only renders", render_file_by_script)
    yield Row("render", "command", "rows", ROWS, render_file, script, render_file_by_script)
    for name in RENDERED:
        ours, theirs = (partial(render_in_python, side.rendering, name) for side in (library, peers))
        yield Row(f"render {name}", "Python", "chats", (1, 1000, 10_000), ours, "apply_chat_template", theirs)
    yield Row("render Qwen3", "REST", "messages", MESSAGES, render_by_rest, route, render_by_flask)
    yield Row("render Qwen3", "client", "messages", MESSAGES, render_by_client, route, render_by_flask)
    yield Row("render Qwen3", "page", "messages", MESSAGES, render_in_the_playground)
