"""Runs `infer` under every condition and `verify` on the true and a nearly true template, and counts their verdicts.

python -m benchmarks.verdicts.evaluate frozen|tuning|real [PATTERN...]     (only the names that match)

Results are kept in the cache, so several processes can share the work. Delete the folder `results` to score again.
"""

import json
import math
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from fnmatch import fnmatch
from unittest.mock import patch

from benchmarks import CACHE
from benchmarks.verdicts.cache import remembering
from benchmarks.verdicts.checkpoints import Checkpoint, fine_tunes, real_models, unseen_models
from benchmarks.verdicts.conditions import conditions, staged
from benchmarks.verdicts.grading import Grader
from chatplate.chat.template import Template
from chatplate.hub.checkpoint import open_folder
from chatplate.report import Report
from chatplate_workers.runtime.loading import load_model
from chatplate_workers.verify import examination, pipeline

FOLDER = CACHE / "results"


def evaluate(checkpoint: Checkpoint) -> list[dict]:
    model = load_model(open_folder(checkpoint.folder()))
    grader, results, deltas = Grader(checkpoint, model.vocabulary), [], []
    compare = examination._compare_with_parent

    def compare_once(opened, model, metadata, options, notes):
        if options.base and not deltas:
            deltas.append(compare(opened, model, metadata, options, notes))
        return deltas[0] if options.base else None

    def record(condition: str, report: Report, tested: Template | None = None) -> None:
        result = grader.grade(report.template) if report.template else str(report.verdict)
        is_wrong = {"not_chat": checkpoint.format, "mismatch": tested and grader.grade(tested) == "exact"}
        results.append(
            {
                "name": checkpoint.name,
                "kind": checkpoint.kind,
                "condition": condition,
                "result": f"wrong {result}" if is_wrong.get(result) else result,
                "confidence": report.confidence,
                "reason": report.reasons[0],
            }
        )

    with (
        remembering(checkpoint.weights, model),
        patch.object(examination, "load_model", lambda _: model),
        patch.object(examination, "_compare_with_parent", compare_once),
        patch.object(examination, "compare", lambda *_: None),  # an illustration only
    ):
        for condition in conditions(checkpoint):
            with staged(checkpoint, condition, model.vocabulary.special_tokens) as (opened, options):
                record(condition.name, pipeline.infer(opened, options))
                if condition.card in ("truthful card", "nearly true card"):
                    tested = (condition.claim.with_bos() if model.vocabulary.adds_bos else condition.claim).template()
                    report = pipeline.verify(opened, tested, replace(options, weights_only=True))
                    record(f"verify, {condition.name.removesuffix(' card')}", report, tested)
    return results


def upper_bound(errors: int, trials: int) -> float:
    """Clopper-Pearson, one-sided, at 95%."""

    def at_most(rate: float) -> float:
        return sum(math.comb(trials, k) * rate**k * (1 - rate) ** (trials - k) for k in range(errors + 1))

    return next(step / 1000 for step in range(1001) if at_most(step / 1000) <= 0.05 or step == 1000)


def summarize(results: list[dict]) -> None:
    counts = defaultdict(Counter)
    for one in results:
        counts[one["condition"], one["kind"]][one["result"]] += 1
    for (condition, kind), found in sorted(counts.items()):
        print(f"{condition:30}{kind:18}", ", ".join(f"{count} {name}" for name, count in sorted(found.items())))
    # A checkpoint's conditions are not independent, so it is the unit.
    names = {one["name"] for one in results}
    for label in ("wrong", "wrong not_chat", "wrong mismatch", "blank space"):
        failed = sorted({one["name"] for one in results if one["result"] == label})
        bound = upper_bound(len(failed), len(names))
        print(f"{label}: {len(failed)} of {len(names)} checkpoints in any condition, at most {bound:.1%}", *failed)


def main(split: str, *patterns: str) -> None:
    FOLDER.mkdir(exist_ok=True, parents=True)
    results = []
    for checkpoint in (*real_models(), *unseen_models()) if split == "real" else fine_tunes(split):
        if any(fnmatch(checkpoint.name, pattern) for pattern in patterns or ["*"]):
            if not (file := FOLDER / f"{checkpoint.name}.json").exists():
                file.write_text(json.dumps(evaluate(checkpoint), indent=1))
            results += json.loads(file.read_text())
    summarize(results)


if __name__ == "__main__":
    main(*sys.argv[1:])
