"""What is measured of one candidate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from chatplate_workers.verify.alignment import Alignment
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.layout import Role
from chatplate_workers.verify.likelihood import FLOOR, FirstToken, Likelihood, predicted
from chatplate_workers.verify.role_words import WordScores
from chatplate_workers.verify.variance import Variance


@dataclass(frozen=True)
class AgainstBase:
    alignment: Alignment
    variance: Variance
    chance: float  # the variance that a wrong word's token explains
    width: int  # the model's hidden size

    @property
    def excess(self) -> float:
        """The variance that is explained beyond chance, in wrong tokens' worth."""
        return self.variance.excess(self.chance) / self.chance

    @property
    def chance_cosine(self) -> float:
        return 1 / (4 * math.sqrt(self.width))  # a narrow model aligns more by chance


@dataclass
class Measurement:
    likelihood: Likelihood
    first_token: FirstToken | None = None  # without a base
    against_base: AgainstBase | None = None  # with one
    base_likelihood: Likelihood | None = None  # with one, where the header is predicted at all
    word_scores: dict[Role, WordScores] = field(default_factory=dict)  # with one, as taken in a leader's format

    @property
    def before(self) -> Likelihood:
        """The base model's likelihoods. Where they were not measured, nothing counts as learned."""
        return self.base_likelihood or self.likelihood

    @property
    def learned(self) -> float:
        """From 0 to 1, how well the model predicts both headers, as far as its base did not."""
        before, after = self.before, self.likelihood
        gain = sum(after.first_user + after.header) - sum(before.first_user + before.header)
        return predicted(after.both_headers) * clip(gain / FLOOR)

    @property
    def is_learned(self) -> bool:
        return self.learned > 1 / 4

    def refutes(self, rival: Likelihood) -> bool:
        """Whether the model writes one of these delimiters, and will not write the rival's in its place."""
        its = self.likelihood
        if sum(its.header) <= -FLOOR / 4 or (self.against_base and not self.is_learned):
            return False
        pairs = ((its.header, rival.header), (its.first_user, rival.first_user), (its.next_turn, rival.next_turn))
        return any(ours and sum(ours) > -FLOOR / 4 and sum(theirs) < sum(ours) - FLOOR / 2 for ours, theirs in pairs)


Measured = Mapping[Candidate, Measurement]


def clip(value: float, low: float = 0, high: float = 1) -> float:
    return min(max(value, low), high)
