"""The rows that run a model. The tiny one shows the fixed costs, and SmolLM2-135M-Instruct the rest."""

import json
from functools import cache, partial

from benchmarks import CACHE, bfcl, library
from benchmarks.stores import CHECKPOINTS_FOR_A_TEMPLATE
from benchmarks.timing import Row
from chatplate.chat.catalogue import formats

TINY = "tiny model"


@cache
def tiny_model():
    """Trained once, in seconds."""
    if not (CACHE / "tiny-chatml/tokenizer.json").exists():
        from tests.support import tiny

        tiny.tune(tiny.pretrain(CACHE / "tiny-base"), CACHE / "tiny-chatml", formats()["chatml"])
    return CACHE / "tiny-chatml"


def infer_real(bench, _):
    return bench.chatplate("infer", bench.stripped_model)


def infer_among(bench, published):
    return bench.chatplate("infer", tiny_model(), home=bench.home(published * CHECKPOINTS_FOR_A_TEMPLATE))


def verify_by_command(bench, _):
    return bench.chatplate("verify", tiny_model(), "--template", "chatml")


def verify_as_a_job(bench, _):
    with bench.serving(bench.new_path() / "home") as server:

        def work():
            job = server.client.verify(bench.hub.add(tiny_model()).id, template="chatml")
            assert server.client.wait(job.id).verdict == "verified"

        return server.time(work)


def cases(bench, count):
    return bench.inputs.chooser("questions", count).sample(bfcl.load("simple_python"), count)


def call_by_command(bench, count):
    lines = [
        {"question": one.question, "tools": [tool.as_openai() for tool in one.tools]} for one in cases(bench, count)
    ]
    file = bench.inputs.file("\n".join(map(json.dumps, lines)), ".jsonl")
    return bench.chatplate("call", bench.real_model, "--batch", file, "--max-new-tokens=128", statuses=(0, 1))


def call_in_python(bench, count, *, with_xgrammar):
    return bench.apart(library.calling, bench.real_model, cases(bench, count), with_xgrammar)


def rows():
    yield Row("infer", "command", "SmolLM2-135M", (1,), infer_real)
    yield Row("infer on a tiny model", "command", "published templates", (20, 200), infer_among)
    yield Row("verify", "command", TINY, (1,), verify_by_command)
    yield Row("verify", "client and REST, on a worker", TINY, (1,), verify_as_a_job)
    yield Row("call", "command", "questions", (1, 10), call_by_command)
    ours, theirs = (partial(call_in_python, with_xgrammar=peer) for peer in (False, True))
    yield Row("call", "Python", "questions", (5,), ours, "generate with xgrammar", theirs)
