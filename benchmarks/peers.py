"""What a user would write without Chatplate. Each imports only what it needs, since its start-up may be timed.

python -P benchmarks/peers.py FUNCTION ARGUMENT...
"""

import json
import os
import sys
from functools import cache, partial
from itertools import islice
from pathlib import Path

THREADS = 8  # as in huggingface_hub's snapshot_download, and in Chatplate's scan


@cache
def _tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def render_file(model, path):
    with Path(path).open(encoding="utf-8") as rows:
        while chats := [json.loads(row)["messages"] for row in islice(rows, 1000)]:
            prompts = _tokenizer(model).apply_chat_template(chats, tokenize=False)
            print("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))


def _warm_renderer(model, source, chat):
    render = partial(_tokenizer(model).apply_chat_template, chat_template=source, tokenize=False)
    render(chat)
    return render


def render_each(model, source, chats):
    render = _warm_renderer(model, source, chats[0])
    return lambda: list(map(render, chats))


def render_batch(model, source, chats):
    return partial(_warm_renderer(model, source, chats[0]), chats)


def _read_json(model, file, cache_folder, revision=None):
    from huggingface_hub import hf_hub_download

    return json.loads(Path(hf_hub_download(model, file, revision=revision, cache_dir=cache_folder)).read_bytes())


def _on_threads(function, items):
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(function, items))


def fetch_templates(cache_folder, *models):
    """Prints the template that each model ships."""
    for config in _on_threads(lambda model: _read_json(model, "tokenizer_config.json", cache_folder), models):
        sys.stdout.write(config["chat_template"])


def find_without_template(owner, cache_folder):
    """Prints the decoder-only models that have no template. The listing shortlists them, and their files decide."""
    from huggingface_hub import list_models

    def lacking(model):
        read = partial(_read_json, model.id, cache_folder=cache_folder, revision=model.sha)
        if "chat_template" not in read("tokenizer_config.json") and not read("config.json").get("is_encoder_decoder"):
            return model.id
        return None

    listed = list_models(author=owner, sort="downloads", limit=10**6, expand=["config", "siblings", "sha"])
    shortlisted = (model for model in listed if not model.config["tokenizer_config"].get("chat_template"))
    print(*filter(None, _on_threads(lacking, shortlisted)))


def rendering_app():
    """It renders in the web process, with no bound on time or memory."""
    from flask import Flask, request

    app, tokenizer = Flask(__name__), _tokenizer(os.environ["MODEL"])

    @app.post("/api/v1/render")
    def render():
        messages, source = request.json["messages"], request.json["source"]
        return {"prompt": tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False)}

    return app


def lookup_app():
    """It reads one row of Chatplate's own store, and answers with constant bytes, as many as Chatplate's."""
    from flask import Flask
    from sqlalchemy import select

    from chatplate.db.models import Model
    from chatplate.services.registry import Registry

    app, store, body = Flask(__name__), Registry().store, b"x" * int(os.environ["BODY_BYTES"])

    def look_up(owner, name):
        with store.read() as session:
            return body if session.scalar(select(Model).filter_by(key=f"{owner}/{name}")) else b""

    app.add_url_rule("/plain/<owner>/<name>/template", "plain", look_up)
    app.add_url_rule("/cached/<owner>/<name>/template", "cached", cache(look_up))
    return app


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
