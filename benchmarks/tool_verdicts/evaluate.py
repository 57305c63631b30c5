"""Regenerates the weights behind `tools_verdict`, and says how often it is right.

python -m benchmarks.tool_verdicts.evaluate [--held-out]
"""

import argparse
import json
from collections import Counter
from importlib.resources import files

from benchmarks.tool_verdicts import cases
from benchmarks.tool_verdicts.fit import fit
from chatplate_workers.tooldec.verdict import ToolsDecision, fitted_weights

OUTCOMES = ["verified", "mismatch", "not_trained"]
PENALTY = 0.005


def fitted(chosen):
    rows = [(cases.measure(case)["features"], case.truth) for case in chosen]
    # Some models call only after a list of tools like their own, so each such case counts without the baseline too.
    rows += [(row | {"other_syntax_bare": 0}, truth) for row, truth in rows if row["other_syntax"] > 1 / 2]
    return fit(*zip(*rows, strict=True), OUTCOMES, PENALTY)


def score(label, chosen, weights_for):
    counts = Counter()
    for case in chosen:
        decision = ToolsDecision(cases.measure(case)["features"], weights_for(case))
        said = decision.verdict if case.source else "mismatch" if decision.is_tool_trained else "not_trained"
        counts[case.truth, "right" if said == case.truth else str(said)] += 1
        if said != case.truth:
            print(f"  {case.model_name}, {case.name}: {said} ({decision.confidence:.2f}), in truth {case.truth}")
    print(f"{label}:", "; ".join(f"{truth}: {said} {count}" for (truth, said), count in sorted(counts.items())))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-out", action="store_true", help="score the held-out cases, and fit nothing")
    if parser.parse_args().held_out:
        return score("Held out", cases.held_out(), lambda _: fitted_weights())
    tuning = cases.tuning()
    weights = fitted(tuning)
    files("chatplate_workers.tooldec").joinpath("weights.json").write_text(json.dumps(weights, indent=2) + "\n")
    score("Fitted", tuning, lambda _: weights)
    without = {one: fitted([case for case in tuning if case.model != one]) for one in {case.model for case in tuning}}
    return score("With its model left out", tuning, lambda case: without[case.model])


if __name__ == "__main__":
    main()
