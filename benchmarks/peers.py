"""What a user would write without Chatplate. Each imports only what it needs, since its start-up may be timed.

python -m benchmarks.peers FUNCTION ARGUMENT...
"""

import json
import os
import sys
from functools import cache
from itertools import islice
from pathlib import Path

FETCHING_THREADS = 8  # as in huggingface_hub's own snapshot_download


@cache
def _tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def render_file(model, path):
    with Path(path).open(encoding="utf-8") as rows:
        while chats := [json.loads(row)["messages"] for row in islice(rows, 1000)]:
            prompts = _tokenizer(model).apply_chat_template(chats, tokenize=False)
            print("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))


def rendering(model, source, chats):
    tokenizer = _tokenizer(model)
    tokenizer.apply_chat_template(chats[0], chat_template=source, tokenize=False)
    return lambda: tokenizer.apply_chat_template(chats, chat_template=source, tokenize=False)


def fetching(models, cache_folder):
    """Each model's own template, from the Hub into an empty cache."""
    from concurrent.futures import ThreadPoolExecutor

    from huggingface_hub import hf_hub_download

    def template_of(model):
        path = hf_hub_download(model, "tokenizer_config.json", cache_dir=cache_folder)
        return json.loads(Path(path).read_bytes())["chat_template"]

    def work():
        with ThreadPoolExecutor(FETCHING_THREADS) as pool:
            assert all(pool.map(template_of, models))

    return work


def fetch_listed(path, cache_folder):
    fetching(Path(path).read_text().split(), cache_folder)()


def find_lacking(owner, count, cache_folder):
    """The listing shortlists, and the file decides. It queues nothing and remembers nothing."""
    from huggingface_hub import hf_hub_download, list_models

    for model in list_models(author=owner, sort="downloads", limit=int(count), expand=["config", "siblings", "sha"]):
        if not model.config["tokenizer_config"].get("chat_template"):
            path = hf_hub_download(model.id, "tokenizer_config.json", revision=model.sha, cache_dir=cache_folder)
            if "chat_template" not in json.loads(Path(path).read_bytes()):
                print(model.id)


def dump_database(database, path):
    import gzip
    import sqlite3

    with gzip.open(path, "wt", compresslevel=3, encoding="utf-8") as file:
        file.writelines(f"{statement}\n" for statement in sqlite3.connect(database).iterdump())


def restore_database(path, database):
    import gzip
    import sqlite3

    sqlite3.connect(database).executescript(gzip.decompress(Path(path).read_bytes()).decode())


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
    """Its answers are constant bytes, as many as Chatplate's."""
    from flask import Flask, request
    from sqlalchemy import select

    from chatplate.db.models import Model
    from chatplate.services.registry import Registry

    app, store, body = Flask(__name__), Registry().store, b"x" * int(os.environ["BODY_BYTES"])

    @app.get("/bare/<owner>/<name>")
    def bare(owner, name):
        return body

    @app.get("/orm/<owner>/<name>")
    def orm(owner, name):
        with store.read() as session:
            return body if session.scalar(select(Model).filter_by(key=f"{owner}/{name}")) else b""

    @app.get("/api/v1/models")
    def listed():
        with store.read() as session:
            rows = session.scalars(select(Model).order_by(Model.key).offset(int(request.args["page"]) - 1).limit(100))
            return {"items": [{"model": row.hub_id, "revision": row.head} for row in rows]}

    return app


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
