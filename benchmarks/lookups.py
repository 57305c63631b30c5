"""The rows for reading a registry: lookups, locks, lists, and moving it through a file."""

import json
import time
from dataclasses import replace
from functools import cache, partial
from uuid import uuid4

from benchmarks import peers
from benchmarks.stores import CHECKPOINTS_FOR_A_TEMPLATE, model_id
from benchmarks.timing import Row
from chatplate.chat.catalogue import find_template

USUAL = 10_000
STORES = 100, USUAL, 10 * USUAL
MODELS, TEMPLATES = (1, 50, 500), tuple(size // CHECKPOINTS_FOR_A_TEMPLATE for size in STORES)
MOVED = 100, 2000, 20_000
HOT = "id(math.random(1, 100))"


def draw(bench, count, checkpoints=USUAL):
    """Others at each call, so that few are in a cache."""
    return [model_id(number) for number in bench.chooser.sample(range(1, checkpoints + 1), count)]


def on_the_hub(bench, count):
    """Each ships its template, which is the peer's best case."""
    config = json.loads((bench.real_model / "tokenizer_config.json").read_bytes())
    files = {"tokenizer_config.json": json.dumps(config | {"chat_template": find_template("chatml").source}).encode()}
    return [bench.hub.add(files, model).id for model in draw(bench, count)]


def fetch_by_script(bench, count):
    return bench.script(peers.fetch_listed, bench.inputs.file("\n".join(on_the_hub(bench, count))), bench.new_path())


def fetch_in_python(bench, count):
    bench.apart(peers.fetching, on_the_hub(bench, 1), bench.new_path())  # its first call imports more
    return bench.apart(peers.fetching, on_the_hub(bench, count), bench.new_path())


@cache
def one(fetch):
    return lambda bench, _checkpoints: fetch(bench, 1)


def look_up_locally(bench, checkpoints):
    bench.service(checkpoints).client.lookup(model_id(1))  # a registry has checked the templates that it serves
    return bench.chatplate("lookup", *draw(bench, 1, checkpoints), home=bench.home(checkpoints))


def look_up_remotely(bench, checkpoints):
    return bench.chatplate("lookup", *draw(bench, 1, checkpoints), CHATPLATE_URL=bench.service(checkpoints).url)


def look_up_by_client(bench, checkpoints):
    server = bench.service(checkpoints)  # its token takes it past the cache
    return server.time(lambda: server.client.lookup(*draw(bench, 1, checkpoints)))


def cold(checkpoints):
    return f"id(math.random(1, {checkpoints}))"


def look_up_hot(bench, checkpoints):
    return bench.load(bench.service(checkpoints), f"'/api/v1/models/' .. {HOT} .. '/template'", 16)


def look_up_cold(bench, checkpoints):
    path = (
        f"'/api/v1/models/' .. {cold(checkpoints)} .. '/template?unique={bench.chooser.random()}' .. math.random(1e9)"
    )
    return bench.load(bench.service(checkpoints), path, 1)


def plain(bench, checkpoints):
    size = len(bench.service().get(f"/api/v1/models/{model_id(1)}/template").content)
    return bench.plain_server("lookup_app", BODY_BYTES=str(size), CHATPLATE_HOME=str(bench.home(checkpoints)))


def bare_route(bench, checkpoints):
    return bench.load(plain(bench, checkpoints), f"'/bare/' .. {HOT}", 16)


def orm_route(bench, checkpoints):
    return bench.load(plain(bench, checkpoints), f"'/orm/' .. {cold(checkpoints)}", 1)


def staleness(bench, processes):
    """The longest, in four changes, to the last answer that is as before. A connection lands on any process."""
    with bench.serving(bench.home(purpose=uuid4().hex), "--no-workers", f"--processes={processes}") as server:

        def is_served():
            return server.http.get(f"/api/v1/models/{model_id(1)}/template", headers={"Connection": "close"}).is_success

        def delay(change, was_served):
            change("chatml@1")
            started = stale = time.perf_counter()
            while time.perf_counter() - started < 0.75:
                stale = time.perf_counter() if is_served() == was_served else stale
            assert is_served() != was_served
            return stale - started

        timing, collection = server.time(lambda: [is_served() for _ in range(60)]), server.client.templates
        return replace(
            timing, seconds=max(delay(*pair) for pair in [(collection.yank, True), (collection.restore, False)] * 2)
        )


def model_page(bench, checkpoints):
    server = bench.service(checkpoints)
    return server.time(lambda: server.get(f"/models/{draw(bench, 1, checkpoints)[0]}"))


def look_up_many_by_rest(bench, count):
    server = bench.service(USUAL)
    return server.time(lambda: server.post("/api/v1/lookup", models=draw(bench, count)))


def look_up_many_by_client(bench, count):
    server = bench.service(USUAL)
    return server.time(lambda: server.client.lookup_many(draw(bench, count)))


def lock(bench, count):
    models = bench.inputs.file("\n".join(draw(bench, count)), ".txt")
    return bench.chatplate("lock", models, CHATPLATE_URL=bench.service(USUAL).url)


def random_page(path, bench, checkpoints, server=None):
    server = server or bench.service(checkpoints)
    return server.time(lambda: server.get(path, page=bench.chooser.randint(2, checkpoints)))


def page_by_offset(bench, checkpoints):
    return random_page("/api/v1/models", bench, checkpoints, plain(bench, checkpoints))


def first_page(path, bench, checkpoints):
    server = bench.service(checkpoints)
    return server.time(lambda: server.get(path))


def first_templates(path, bench, templates):
    return first_page(path, bench, templates * CHECKPOINTS_FOR_A_TEMPLATE)


def list_by_command(bench, templates):
    return bench.chatplate("templates", "list", home=bench.home(templates * CHECKPOINTS_FOR_A_TEMPLATE))


def list_by_client(bench, templates):
    server = bench.service(templates * CHECKPOINTS_FOR_A_TEMPLATE)
    return server.time(lambda: list(server.client.templates.latest()))


def export(bench, checkpoints):
    return bench.chatplate("export", bench.folder / f"{checkpoints}.jsonl.gz", home=bench.home(checkpoints))


def dump(bench, checkpoints):
    database = bench.home(checkpoints) / "store.sqlite"
    return bench.script(peers.dump_database, database, bench.folder / f"{checkpoints}.sql.gz")


def import_(bench, checkpoints):
    if not (file := bench.folder / f"{checkpoints}.jsonl.gz").exists():
        export(bench, checkpoints)
    return bench.chatplate("import", file, home=bench.new_path())


def restore(bench, checkpoints):
    if not (file := bench.folder / f"{checkpoints}.sql.gz").exists():
        dump(bench, checkpoints)
    return bench.script(peers.restore_database, file, bench.new_path())


def rows():
    script, library = "a huggingface_hub script", "huggingface_hub"
    for feature, interface, ours, *peer in (
        ("lookup", "command, local store", look_up_locally, script, one(fetch_by_script)),
        ("lookup", "command, server", look_up_remotely, script, one(fetch_by_script)),
        ("lookup", "REST, repeated", look_up_hot, "a bare Flask route", bare_route),
        ("lookup", "REST, first", look_up_cold, "a Flask route with one ORM query", orm_route),
        ("lookup", "client", look_up_by_client, library, one(fetch_in_python)),
        ("lookup", "page", model_page),
        ("list models", "REST", partial(random_page, "/api/v1/models"), "a Flask route with OFFSET", page_by_offset),
        ("list models", "page", partial(random_page, "/models")),
        ("list pull requests", "REST", partial(first_page, "/api/v1/pull-requests")),
        ("list pull requests", "page", partial(first_page, "/pull-requests")),
        ("overview", "page", partial(first_page, "/")),
    ):
        yield Row(feature, interface, "checkpoints", STORES, ours, *peer)
    yield Row("lookup", "REST, stale after a yank", "web processes", (2,), staleness)
    yield Row("export", "command", "checkpoints", MOVED, export, "sqlite3's dump", dump)
    yield Row("import", "command", "checkpoints", MOVED, import_, "sqlite3's restore", restore)
    yield Row("bulk lookup", "REST", "models", MODELS, look_up_many_by_rest)
    yield Row("bulk lookup", "client", "models", MODELS, look_up_many_by_client, library, fetch_in_python)
    yield Row("lock", "command, server", "models", MODELS, lock, script, fetch_by_script)
    for interface, ours in (
        ("command", list_by_command),
        ("REST", partial(first_templates, "/api/v1/templates")),
        ("client", list_by_client),
        ("page", partial(first_templates, "/templates")),
    ):
        yield Row("list templates", interface, "published", TEMPLATES, ours)
