"""How valid and how right tool calls are, with and without ToolDec.

python -m benchmarks.tool_calls [accuracy|irrelevance|selection|walks]...
"""

import json
import random
import sys
import time
from collections import Counter
from dataclasses import replace
from functools import cache

from huggingface_hub.utils.tqdm import disable_progress_bars
from jsonschema import validate

from benchmarks import DATA, bfcl
from chatplate.hub.checkpoint import open_checkpoint
from chatplate.tools.schemas import parse_tools
from chatplate_workers.runtime.loading import load_model
from chatplate_workers.tooldec.decoder import ToolDecoder
from chatplate_workers.tooldec.guide import Request
from chatplate_workers.tooldec.reply import Decoding
from tests.support.walks import random_walk

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FREE = Decoding(constrained=False, max_new_tokens=96)
BOUNDED = Decoding(max_new_tokens=128)  # for the timings


@cache
def load_decoder(name=MODEL):
    disable_progress_bars()
    checkpoint = open_checkpoint(str(name))
    model = load_model(checkpoint)
    return model, ToolDecoder(model, checkpoint.shipped_template)


def requests_for(cases, **options):
    return [Request.asking(case.question, case.tools, **options) for case in cases]


def warmed(complete):
    complete([Request.asking("What time is it?", parse_tools({"name": "clock"}))])
    return complete


def report(label, cases, completions):
    for case, completion in zip(cases, completions, strict=True):
        for call in completion.tool_calls:  # by jsonschema itself, not by our own check
            validate(call.arguments, next(tool.parameters for tool in case.tools if tool.name == call.name))
    right = sum(bfcl.is_right(case, one.tool_calls) for case, one in zip(cases, completions, strict=True))
    reasons = dict(Counter(one.finish_reason for one in completions))
    print(f"{label}: {right} of {len(cases)} right; {reasons}", flush=True)


def run(decoder, label, cases, decoding=None, **options):
    report(label, cases, decoder.complete(requests_for(cases, **options), decoding or Decoding()))


def accuracy(decoder):
    cases = bfcl.load("simple_python")[:200]
    run(decoder, "simple, a call required", cases)
    run(decoder, "simple, unconstrained", cases[:60], FREE)


def irrelevance(decoder):
    run(decoder, "irrelevance, auto", bfcl.load("irrelevance")[:40], Decoding(max_new_tokens=96), choice="auto")
    run(decoder, "simple, auto", bfcl.load("simple_python")[:20], Decoding(max_new_tokens=96), choice="auto")


def distinct_tools():
    """The simple cases with a tool name of their own first, then every other tool in BFCL and copies of them."""
    cases = list({case.tools[0].name: case for case in bfcl.load("simple_python")}.values())
    others = [
        tool for name in ("multiple", "parallel", "irrelevance") for case in bfcl.load(name) for tool in case.tools
    ]
    tools = list({tool.name: tool for tool in reversed([*(case.tools[0] for case in cases), *others])}.values())
    by_name = {tool.name: tool for tool in tools}
    ordered = [by_name.pop(case.tools[0].name) for case in cases] + list(by_name.values())
    copies = parse_tools([tool.as_function() | {"name": f"{tool.name}_v2"} for tool in ordered])
    return cases, ordered + copies


def selection(decoder):
    cases, tools = distinct_tools()
    guide = decoder.guide
    guide.matcher(Request.asking("?", tools[:1]), "\n")
    for count in (10, 100, 1000):
        asked = [replace(case, tools=tools[:count]) for case in cases[:count][:: max(count // 20, 1)]]
        requests = requests_for(asked)
        started = time.perf_counter()
        guide.matcher(requests[0], guide.prompt(requests[0])).compute_logit_bias()
        print(f"{count} tools: prompt and grammar in {(time.perf_counter() - started) * 1000:.0f} ms", flush=True)
        if len(guide.vocabulary.encode(guide.prompt(requests[0], brief=True))) < decoder.context_length:
            completions = decoder.complete(requests, Decoding())
            pairs = zip(asked, completions, strict=True)
            chosen = sum(call.name in case.accepted[0] for case, one in pairs for call in one.tool_calls)
            report(f"  the right tool for {chosen}", asked, completions)


def walks(decoder):
    sets = [
        case.tools
        for name in ("simple_python", "multiple", "parallel", "irrelevance")
        for tuning in (False, True)
        for case in bfcl.load(name, tuning=tuning)
    ]
    sets += [parse_tools(json.loads(path.read_bytes())) for path in sorted(DATA.glob("schemas/*.json"))]
    chooser, outcomes = random.Random(0), Counter()
    for tools in sets:
        for _ in range(3):
            walk = random_walk(decoder.guide, Request.asking("?", tools), chooser)
            for call in walk.tool_calls:
                validate(call.arguments, next(tool.parameters for tool in tools if tool.name == call.name))
            outcomes[walk.finish_reason, walk.error and ((walk.unenforced and "unenforced") or walk.error[-11:])] += 1
    print(f"walks through {len(sets)} tool sets: {dict(outcomes)}", flush=True)


if __name__ == "__main__":
    _, loaded = load_decoder()
    parts = {part.__name__: part for part in (accuracy, irrelevance, selection, walks)}
    for name in sys.argv[1:] or parts:
        parts[name](loaded)
