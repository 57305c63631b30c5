"""How well `auto` chooses between a call and words, and the shortlist among many tools; and the grammar's validity.

python -m benchmarks.tool_calls [fit|auto|selection|walks]...
"""

import json
import random
import sys
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from importlib.resources import files
from statistics import fmean

from huggingface_hub.utils.tqdm import disable_progress_bars
from jsonschema import validate

from benchmarks import DATA, SMOL_CHAT, bfcl
from benchmarks.tool_call_cases import everyday
from benchmarks.tool_verdicts.fit import fit as fit_logits
from chatplate.hub.checkpoint import open_checkpoint
from chatplate.tools.requests import ToolRequest
from chatplate.tools.schemas import parse_tools
from chatplate_workers.runtime.loading import load_model
from chatplate_workers.tooldec.auto import call_features
from chatplate_workers.tooldec.decoder import ToolDecoder
from chatplate_workers.tooldec.reply import Decoding
from tests.support.walks import random_walk

UNTRAINED, GRANITE = "HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-4.0-350m"
BOUNDED = Decoding(max_new_tokens=128)
QUESTIONS = 50


@lru_cache(maxsize=1)
def load_decoder(name):
    disable_progress_bars()
    checkpoint = open_checkpoint(str(name))
    model = load_model(checkpoint)
    return model, ToolDecoder(model, checkpoint.shipped_template)


def requests_for(cases, choice="required"):
    return [ToolRequest.asking(case.question, case.tools, choice) for case in cases]


def report(label, cases, completions):
    for case, completion in zip(cases, completions, strict=True):
        for call in completion.tool_calls:  # by jsonschema itself, not by our own check
            validate(call.arguments, next(tool.parameters for tool in case.tools if tool.name == call.name))
    right = sum(bfcl.is_right(case, one.tool_calls) for case, one in zip(cases, completions, strict=True))
    reasons = dict(Counter(one.finish_reason for one in completions))
    print(f"{label}: {right} of {len(cases)} right; {reasons}", flush=True)


def fit():
    """Regenerates the weights with which `auto` keeps or drops a forced call."""
    cases = everyday() + [
        case for name in ("simple_python", "irrelevance") for case in bfcl.load(name, tuning=True)[:20]
    ]
    rows, truths = [], []
    for name in (SMOL_CHAT, UNTRAINED):
        decoder, requests = load_decoder(name)[1], requests_for(cases, "auto")
        forced = decoder.force_calls(requests, Decoding(max_new_tokens=64))
        for case, request, completion in zip(cases, requests, forced, strict=True):
            if completion.tool_calls:
                rows.append(call_features(request, completion, fmean(decoder.openings)))
                truths.append(bool(case.accepted))
    both = fit_logits(rows, truths, [False, True], penalty=0.2)
    weights = {name: round(weight - both[False][name], 3) for name, weight in both[True].items()}
    files("chatplate_workers.tooldec").joinpath("auto_weights.json").write_text(json.dumps(weights, indent=2) + "\n")
    said = [sum(weights[name] * value for name, value in row.items()) > 0 for row in rows]
    print("needed and said:", dict(Counter(zip(truths, said, strict=True))), weights)


def auto():
    """An answer in words is cut short, since only the choice is counted."""
    decoder, decoding = load_decoder(UNTRAINED)[1], replace(BOUNDED, stop_when=lambda text, _: "{" not in text)
    for name in ("simple_python", "irrelevance"):
        cases = bfcl.load(name)[:40]
        completions = decoder.complete(requests_for(cases, "auto"), decoding)
        report(f"{name}, with a call in {sum(bool(one.tool_calls) for one in completions)}", cases, completions)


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


def selection(counts=(10, 100, 1000)):
    """A reply is cut short once it has named its tool."""
    (cases, tools), decoder = distinct_tools(), load_decoder(GRANITE)[1]
    decoding = Decoding(max_new_tokens=32, stop_when=lambda text, _: '"arguments"' in text)
    for count in counts:
        sets = [tools[at // count * count :][:count] for at in range(QUESTIONS)]
        sets = [random.Random(0).sample(one, count) for one in sets]  # so that a tool's place says nothing
        requests = [ToolRequest.asking(case.question, one, "required") for case, one in zip(cases, sets, strict=False)]
        names = [case.tools[0].name for case in cases[:QUESTIONS]]
        listed = sum(name in [tool.name for tool in one.offered] for name, one in zip(names, requests, strict=True))
        texts = [one.text for one in decoder.complete(requests, decoding)]
        right = sum(f'"name": "{name}"' in text for name, text in zip(names, texts, strict=True))
        print(f"{count} tools: the right one is listed for {listed} of {QUESTIONS}, and called for {right}", flush=True)


def walks():
    decoder = load_decoder(UNTRAINED)[1]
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
            walk = random_walk(decoder.guide, ToolRequest.asking("?", tools, "required"), chooser)
            for call in walk.tool_calls:
                validate(call.arguments, next(tool.parameters for tool in tools if tool.name == call.name))
            outcomes[walk.finish_reason, walk.error and ((walk.unenforced and "unenforced") or walk.error[-11:])] += 1
    print(f"walks through {len(sets)} tool sets: {dict(outcomes)}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (auto, selection, walks)}
    for name in sys.argv[1:] or parts:
        (parts | {"fit": fit})[name]()
