"""The rows for reading a registry: lookups and locks."""

import json
from functools import partial

import httpx2

from benchmarks import peers
from benchmarks.stores import LUA_MODEL_ID, model_id
from benchmarks.timing import Row
from chatplate.chat.catalogue import find_template

CHECKPOINTS = 100_000
POPULAR = 100  # the models of a repeated lookup


def draw(bench, count, checkpoints):
    """Other models at each call, so that few are in a cache."""
    return [model_id(number) for number in bench.chooser.sample(range(1, checkpoints + 1), count)]


def warm_answer(bench, checkpoints):
    """A lookup's bytes. The first makes the registry check the template, which it does only once."""
    url = f"{bench.service(checkpoints).url}/api/v1/models/{model_id(1)}/template"
    return httpx2.get(url, timeout=60).raise_for_status().content


def look_up(bench, checkpoints, *, is_local):
    warm_answer(bench, checkpoints)
    place = {"home": bench.home(checkpoints)} if is_local else {"CHATPLATE_URL": bench.service(checkpoints).url}
    return bench.chatplate("lookup", *draw(bench, 1, checkpoints), "--raw", read=str.split, **place)


def lock(bench, count):
    models = bench.inputs.file("\n".join(draw(bench, count, CHECKPOINTS)), ".txt")
    return bench.chatplate("lock", models, CHATPLATE_URL=bench.service(CHECKPOINTS).url)


def fetch(bench, count, **options):
    """Each model ships its template, which is the peer's best case."""
    config = json.loads((bench.real_model / "tokenizer_config.json").read_bytes())
    files = {"tokenizer_config.json": json.dumps(config | {"chat_template": find_template("chatml").source}).encode()}
    models = [bench.hub.add(files, model).id for model in draw(bench, count, CHECKPOINTS)]
    return bench.script(peers.fetch_templates, bench.new_path(), *models, **options)


def fetch_one(bench, _checkpoints):
    return fetch(bench, 1, read=str.split)


def load(bench, server, start, checkpoints, *, repeated):
    """Repeats the popular models on 16 connections, or else asks on one for URLs that no cache has seen."""
    path = f"'{start}/' .. id(math.random(1, {POPULAR if repeated else checkpoints})) .. '/template'"
    path += "" if repeated else f" .. '?unique={bench.chooser.random()}' .. math.random(1e9)"
    script = bench.inputs.file(f"{LUA_MODEL_ID}\nfunction request() return wrk.format('GET', {path}) end")
    return server.load(script, 16 if repeated else 1)


def by_rest(bench, checkpoints, *, repeated):
    warm_answer(bench, checkpoints)
    return load(bench, bench.service(checkpoints), "/api/v1/models", checkpoints, repeated=repeated)


def by_flask(bench, checkpoints, *, repeated):
    size = len(warm_answer(bench, checkpoints))
    server = bench.peer_server(peers.lookup_app, BODY_BYTES=size, CHATPLATE_HOME=bench.home(checkpoints))
    return load(bench, server, "/cached" if repeated else "/plain", checkpoints, repeated=repeated)


def command_row(name, **options):
    return Row(name, "stored", (CHECKPOINTS,), partial(look_up, **options), "a huggingface_hub script", fetch_one)


def rest_row(name, peer_name, **options):
    return Row(name, "stored", (CHECKPOINTS,), partial(by_rest, **options), peer_name, partial(by_flask, **options))


ROWS = [
    command_row("`lookup`, local store", is_local=True),
    command_row("`lookup`, from a server", is_local=False),
    Row("`lock`, from a server", "models", (10, 200), lock, "a huggingface_hub script", fetch),
    rest_row("REST lookup, first", "Flask with one ORM query", repeated=False),
    rest_row("REST lookup, from its cache", "the same with `functools.cache`", repeated=True),
]
