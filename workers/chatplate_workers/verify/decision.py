"""The one decision: a multinomial logit model over the candidates and the other outcomes, and one threshold.

`python -m benchmarks.verdicts.fit` regenerates weights.json.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from typing import Literal

from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.layout import Role

THRESHOLD = 0.9  # the probability that a verdict needs


@dataclass(frozen=True)
class NearMiss:
    """The format is a candidate's but for its stop or, with a base, one role's word.

    It shares the candidate's evidence, so a slot that does not show cannot be made up for by the others.
    """

    candidate: Candidate
    slot: Role | Literal["stop"]


# `unchanged` is an outcome only with a base: the fine-tune taught no chat format.
Outcome = Candidate | NearMiss | Literal["other", "not_chat", "unchanged"]
Features = dict[str, float]


@cache
def fitted_weights() -> dict[str, float]:
    weights: dict[str, float] = json.loads(files(__package__).joinpath("weights.json").read_bytes())
    return weights


@dataclass(frozen=True)
class Decision:
    contributions: dict[Outcome, Features]  # each feature times its weight

    @cached_property
    def probabilities(self) -> dict[Outcome, float]:
        """Each outcome's probability, the likeliest first."""
        logits = {outcome: sum(terms.values()) for outcome, terms in self.contributions.items()}
        top = max(logits.values())
        total = sum(math.exp(logit - top) for logit in logits.values())
        return {one: math.exp(logits[one] - top) / total for one in sorted(logits, key=lambda one: -logits[one])}

    @property
    def leader(self) -> Candidate | None:
        return next((one for one in self.probabilities if isinstance(one, Candidate)), None)

    def evidence(self, candidate: Candidate, topics: tuple[str, ...] = ("",)) -> float:
        """Its log-odds from the weights alone, by the features whose name starts with one of the topics."""
        terms = self.contributions[candidate].items()
        return sum(term for name, term in terms if name.startswith(topics) and "prior" not in name)


def decide(rows: Mapping[Outcome, Features], weights: Mapping[str, float] | None = None) -> Decision:
    weights = weights or fitted_weights()
    return Decision({one: {name: weights[name] * value for name, value in row.items()} for one, row in rows.items()})
