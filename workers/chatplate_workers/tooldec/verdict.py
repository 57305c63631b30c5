"""Where `tools_verdict` is made: a multinomial logit model over a template's features, and one threshold.

`python -m benchmarks.tool_verdicts.evaluate` regenerates weights.json.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files

from chatplate.report import ToolsVerdict

THRESHOLD = 0.85  # the probability that a verdict needs

Weights = Mapping[str, Mapping[str, float]]  # by verdict, then by feature


@cache
def fitted_weights() -> Weights:
    weights: Weights = json.loads(files(__package__).joinpath("weights.json").read_bytes())
    return weights


@dataclass(frozen=True)
class ToolsDecision:
    features: Mapping[str, float]
    weights: Weights

    @cached_property
    def probabilities(self) -> dict[ToolsVerdict, float]:
        odds = {
            ToolsVerdict(verdict): math.exp(sum(weights[name] * value for name, value in self.features.items()))
            for verdict, weights in self.weights.items()
        }
        return {verdict: one / sum(odds.values()) for verdict, one in odds.items()}

    @property
    def confidence(self) -> float:
        return max(self.probabilities.values())

    @property
    def is_tool_trained(self) -> bool:
        return self.probabilities[ToolsVerdict.NOT_TRAINED] < 1 / 2

    @property
    def verdict(self) -> ToolsVerdict:
        likeliest = max(self.probabilities, key=self.probabilities.__getitem__)
        # `verified` vouches for the list, the call and the result, so it needs a whole round trip.
        has_round_trip = self.features.get("used_result") and not self.features.get("drops_part")
        is_unproved = likeliest == ToolsVerdict.VERIFIED and not has_round_trip
        return ToolsVerdict.INCONCLUSIVE if self.confidence < THRESHOLD or is_unproved else likeliest
