"""Models, and templates whose right verdict on each is known. Each pair is measured once, and kept on disk."""

import json
from dataclasses import dataclass, replace
from functools import cache

from benchmarks import DATA, SMOL_CHAT
from benchmarks.tool_calls import GRANITE as GRANITE_4
from benchmarks.tool_calls import UNTRAINED
from benchmarks.tool_verdicts import training
from chatplate.chat.template import sha256_of
from chatplate.hub.checkpoint import open_checkpoint
from chatplate_workers.runtime.loading import load_model
from chatplate_workers.tooldec.decoder import ToolDecoder
from chatplate_workers.tooldec.examiner import Examiner
from chatplate_workers.tooldec.features import baseline_features, template_features
from tests.support.tool_formats import GRANITE, ToolFormat

MEASURED = training.FOLDER / "measured.json"


@dataclass(frozen=True)
class Case:
    model: str | ToolFormat  # a Hub id, or what a fine-tune is taught
    name: str
    source: str | None  # None for the baseline, which says whether the model is tool-trained
    truth: str

    @property
    def model_name(self):
        return getattr(self.model, "name", self.model)


def vendors(name):
    return (DATA / f"templates/llama.cpp/{name}.jinja").read_text(encoding="utf-8")


def made_up(model, formats, truth):
    return [Case(model, one.name, one.source, truth) for one in formats]


def granite(*, held_out):
    own = open_checkpoint(GRANITE_4).shipped_template

    def retagged(name, tag):
        return own.replace(f"{name}>", f"{tag}>")

    if held_out:
        wrong = {
            "calls in <invoke>": retagged("tool_call", "invoke"),
            "calls in brackets": own.replace("<tool_call>", "[TOOL_CALL]").replace("</tool_call>", "[/TOOL_CALL]"),
            "calls with `args`": own.replace('"arguments', '"args').replace('\\"arguments', '\\"args'),
            "results in <tool_output>": retagged("tool_response", "tool_output"),
        }
        others = [ToolFormat("function", "array", "tagged", True, GRANITE)]
        return [Case(GRANITE_4, *pair, "mismatch") for pair in wrong.items()] + made_up(GRANITE_4, others, "mismatch")
    wrong = {
        "baseline": None,
        "Granite 3.3": vendors("ibm-granite-granite-3.3-2B-Instruct"),
        "calls in <function_call>": retagged("tool_call", "function_call"),
        "calls in <call>, untold": own.replace("'<tool_call>\\n{", "'<call>\\n{").replace(
            "\\n</tool_call>'", "\\n</call>'"
        ),
        "results in <function_result>": retagged("tool_response", "function_result"),
        "results dropped": own.replace("        {{- content.val }}\n", ""),
    }
    others = [
        ToolFormat("bare", "tagged", "tagged", True, GRANITE),
        ToolFormat("python", "lines", "role", True, GRANITE),
        ToolFormat("hermes", "dropped", "tagged", False, GRANITE),
    ]
    return [
        Case(GRANITE_4, "own", own, "verified"),
        *(Case(GRANITE_4, *pair, "mismatch") for pair in wrong.items()),
        *made_up(GRANITE_4, others, "mismatch"),
    ]


def fine_tune(taught, rivals):
    others = [replace(taught, call=call) for call in rivals if call != taught.call]
    others[0] = replace(others[0], says_how=True)
    others += [ToolFormat("retagged", "lines" if taught.listing == "array" else "array", "role", says_how=True)]
    others += [replace(taught, result="dropped"), replace(taught, listing="dropped")]
    return [
        Case(taught, "baseline", None, "mismatch"),
        *made_up(taught, [taught], "verified"),
        *made_up(taught, others, "mismatch"),
    ]


def untrained(model, formats, names):
    cases = [Case(model, name, vendors(name), "not_trained") for name in names]
    return [Case(model, "baseline", None, "not_trained"), *cases, *made_up(model, formats, "not_trained")]


def tuning():
    formats = [*training.TUNING, ToolFormat("hermes", "dropped"), ToolFormat("function", result="dropped")]
    return [
        *granite(held_out=False),
        *(case for one in training.TUNING for case in fine_tune(one, ["hermes", "rekeyed", "listed", "bare"])),
        *untrained(SMOL_CHAT, formats, ["Qwen-Qwen2.5-7B-Instruct"]),
        *untrained(UNTRAINED, formats[::3], ["Qwen-Qwen2.5-7B-Instruct"]),
    ]


def held_out():
    """Scored once, after the fit."""
    return [
        *granite(held_out=True),
        *(case for one in training.HELD_OUT for case in fine_tune(one, ["hermes", "named", "python"])),
        *untrained(SMOL_CHAT, [replace(one, says_how=True) for one in training.HELD_OUT], ["Qwen3-Coder"])[1:],
    ]


@cache
def _measured():
    return json.loads(MEASURED.read_text()) if MEASURED.exists() else {}


_loaded = {}


def _examiner(model):
    if model not in _loaded:
        _loaded.clear()
        checkpoint = open_checkpoint(model if isinstance(model, str) else str(training.tuned(model)))
        source = checkpoint.shipped_template if isinstance(model, str) else model.source
        _loaded[model] = Examiner(ToolDecoder(load_model(checkpoint), source, spares_memory=True), source)
    return _loaded[model]


def measure(case):
    """Its features, and the model's free replies. Delete measured.json after changing how these are found."""
    if (key := f"{case.model_name} {sha256_of(case.source or '')}") not in _measured():
        examiner = _examiner(case.model)
        trial, features = examiner.baseline, baseline_features(examiner.baseline)
        if case.source:
            trial = (tester := examiner.tester(case.source)).run()
            features = template_features(tester, examiner.baseline, examiner.vocabulary)
        answers = [one.answer for one in trial.round_trips]
        _measured()[key] = {"features": features, "free": trial.free, "answers": answers}
        MEASURED.parent.mkdir(parents=True, exist_ok=True)
        MEASURED.write_text(json.dumps(_measured()))
    return _measured()[key]
