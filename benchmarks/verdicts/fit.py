"""Fits the decision's weights to the collected cases, cross-validates them, and writes them.

python -m benchmarks.verdicts.fit [--dry-run] [--errors]
"""

import gc
import json
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.verdicts.checkpoints import Checkpoint
from benchmarks.verdicts.examples import Example, load_examples
from chatplate_workers.verify import decision
from chatplate_workers.verify.decision import THRESHOLD, NearMiss, Outcome

# Priors are drawn towards rough counts: an edit is one of about twenty, and a tenth of the formats have one.
PRIOR_PENALTY = 0.5
PRIOR_CENTRES = {
    "prior_rare": -2.7,
    "prior_extracted": -5,
    "prior_edit_of_extracted": -7,
    "prior_edit": -5,
    "prior_edit_word": -2,
    "prior_preamble": -1,
    "prior_claimed": 1.5,
    "prior_card_alone": -4,  # a card seldom shows every slot, so some of it is guessed
    "prior_parent": 1,
    "delta_prior_parent_if_faint": 7,  # no recipe is trained as little as some LoRAs are
    # A model that is sure of some header was not trained on one that it finds unlikely. Few cases show this, since
    # extraction then nearly always finds the true one.
    "delta_other_taught": 4,
    "preamble": 6,
    "user_header_unseen": 5,  # no case has another word in a text's first token and a predicted header
    "delta_preamble": 8,  # few cases have one, and a model that knows one by heart was trained with it
    "delta_reworded_predicted": 8,  # a wrong word is never predicted, so no case shows how far this counts
    "delta_stop_eos": 8,
    "delta_reworded_faint": 8,
    "delta_reworded_special_token": 6.5,
    "delta_reworded_prior_parent": -5.5,  # few change one word of the format that they inherit
    "wrong_stop_bias": 2.5,  # in few cases is the true stop missing from the candidates
    "wrong_stop_written": 9,
    "header_inherited": 9,
    "other_header": 4,
    "not_chat_header": 8,
    "not_chat_user_header": 8,
    "not_chat_information": 8,
    "not_chat_stop": 8,
    "not_chat_special_stop": 10,
    "not_chat_claimed": 2,
    "stop_contradicted": 7,
    "next_turn_contradicted": 7,
}
# There are few cases for each feature, so its weight is drawn towards a usual one.
CENTRE, PENALTY, BIAS_PENALTY = 5, 0.1, 0.01
FOLDS = 5
TOLERANCE = 1e-3  # of the loss, in nats
RISKY, RISKY_WEIGHT, RISKY_ROUNDS = 0.6, 3, 3
# What `other` is worth when a candidate was right. It caps the pull of hopeless cases.
ABSTENTION = {False: 0.03, True: 0.15}


def regularization(name: str) -> tuple[float, float]:
    """The value that a weight is drawn towards, and the penalty on its squared distance from that."""
    centre = PRIOR_CENTRES.get(name, PRIOR_CENTRES.get(name.removeprefix("delta_")))
    if "prior" in name or centre:
        return centre or 0, PRIOR_PENALTY
    return (0, BIAS_PENALTY) if "bias" in name else (CENTRE, PENALTY)


class Regression:
    """The examples as tensors, with a row for each outcome."""

    def __init__(self, examples: list[Example]) -> None:
        self.examples = examples
        self.names = sorted({name for example in examples for row in example.rows.values() for name in row})
        self.outcomes = [(example, one) for example in examples for one in example.rows]
        columns = {name: column for column, name in enumerate(self.names)}
        cells = [
            (row, columns[name], value)
            for row, (example, one) in enumerate(self.outcomes)
            for name, value in example.rows[one].items()
            if value
        ]
        rows, columns, values = map(torch.tensor, zip(*cells, strict=True))
        self.values = torch.zeros(len(self.outcomes), len(self.names)).index_put_((rows, columns), values.float())
        self.owners = torch.arange(len(examples)).repeat_interleave(torch.tensor([len(one.rows) for one in examples]))
        self.credit = torch.tensor([credit(*one) for one in self.outcomes])
        self.is_wrong = torch.tensor(
            [not each.is_simulated and grade(each, one) == "wrong" for each, one in self.outcomes]
        )
        self.centres, self.penalties = torch.tensor([regularization(name) for name in self.names]).T
        # Each feature is defined so that more of it speaks for its outcome.
        self.floors = torch.tensor([-torch.inf if "prior" in name or "bias" in name else 0 for name in self.names])

    def total(self, rows: torch.Tensor) -> torch.Tensor:
        """For each example, the sum over its outcomes."""
        return rows.new_zeros(len(self.examples), *rows.shape[1:]).index_add(0, self.owners, rows)

    def probabilities(self, weights: torch.Tensor) -> torch.Tensor:
        odds = (self.values @ weights).double().clamp(-300, 300).exp()
        return odds / self.total(odds)[self.owners]

    def fit(self, is_used: Callable[[Checkpoint], bool], start: torch.Tensor) -> torch.Tensor:
        """A wrong verdict is the worst outcome, so the cases that come near one count for more in the next fit."""
        importance = torch.tensor([one.weight * is_used(one.case.checkpoint) for one in self.examples])
        for _ in range(RISKY_ROUNDS + 1):
            start = self.maximize_likelihood(importance, start)
            is_risky = self.total((self.probabilities(start) > RISKY).float() * self.is_wrong) > 0
            importance = importance.where(~is_risky, importance * RISKY_WEIGHT)
            if not importance[is_risky].any():
                break
        return start

    def maximize_likelihood(self, importance: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """By Fisher scoring, with an L2 penalty. Where several outcomes are right, their probabilities add up."""

        def loss(weights: torch.Tensor) -> float:
            right = self.total(self.probabilities(weights) * self.credit)
            return float((self.penalties * (weights - self.centres).square()).sum() - (importance * right.log()).sum())

        gain, shares = torch.inf, importance[self.owners]
        while gain > TOLERANCE:
            expected = self.probabilities(weights)
            right = expected * self.credit / self.total(expected * self.credit)[self.owners]
            gradient = (shares * (expected - right)).float() @ self.values + 2 * self.penalties * (
                weights - self.centres
            )
            weighted = self.values * expected.float()[:, None]
            means = self.total(weighted)
            information = weighted.T * shares @ self.values - means.T * importance @ means + 2 * self.penalties.diag()
            free, step = (weights > self.floors) | (gradient < 0), torch.zeros_like(weights)
            step[free] = torch.linalg.solve(information[free][:, free], gradient[free])
            before = loss(weights)
            trials = ((weights - step / 2**halvings).maximum(self.floors) for halvings in range(20))
            weights = next((one for one in trials if loss(one) < before), weights)
            gain = before - loss(weights)
        return weights

    def results(self, weights: torch.Tensor) -> list[tuple[Example, str, float]]:
        """What the threshold alone makes of each example, before the model writes freely."""
        probabilities = self.probabilities(weights)
        found = {
            id(self.outcomes[row][0]): (grade(*self.outcomes[row]), float(probabilities[row]))
            for row in (probabilities >= THRESHOLD).nonzero()[:, 0].tolist()
        }
        return [(one, *found.get(id(one), ("inconclusive", 0))) for one in self.examples]


def credit(example: Example, outcome: Outcome) -> float:
    return float(outcome in example.right or ABSTENTION[example.case.condition.has_base] * (outcome == "other"))


def grade(example: Example, outcome: Outcome) -> str:
    if outcome == "other" or isinstance(outcome, NearMiss):
        return "inconclusive"
    if outcome == "unchanged":  # which leaves the verdict to the evidence without a base
        return outcome
    return "exact" if outcome in example.right else example.case.grades.get(outcome, "wrong")


def show(title: str, results: list[tuple[Example, str, float]]) -> None:
    counts, failed = defaultdict(Counter), set()
    for example, result, probability in results:
        case = example.case
        counts[case.condition.name, "simulated" if example.is_simulated else case.checkpoint.kind][result] += 1
        failed |= {case.checkpoint.name} if result == "wrong" and not example.is_simulated else set()
        if "--errors" in sys.argv and result in ("wrong", "blank space") and not example.is_simulated:
            print(f"  {result}: {case.checkpoint.name}, {case.condition.name}, {probability:.3f}")
    print(f"{title}: a wrong outcome, in some condition, for {len(failed)} checkpoints")
    for (condition, kind), results in sorted(counts.items()):
        print(f"  {condition:27}{kind:21}", ", ".join(f"{count} {name}" for name, count in sorted(results.items())))


def cross_validate(regression: Regression, start: torch.Tensor, group_of: Callable[[Checkpoint], object]) -> list:
    """A checkpoint whose group is None is always in the fit."""
    results = []
    for group in {group_of(one.case.checkpoint) for one in regression.examples} - {None}:
        weights = regression.fit(lambda checkpoint, group=group: group_of(checkpoint) != group, start)
        results += [one for one in regression.results(weights) if group_of(one[0].case.checkpoint) == group]
    return results


def fit_weights(*, has_base: bool) -> dict[str, float]:
    """The weights with a base and those without one have no feature in common."""
    regression = Regression(load_examples(has_base=has_base))
    weights = regression.fit(lambda _: True, regression.centres)
    show("Fitted on all", regression.results(weights))
    names = sorted({one.case.checkpoint.name for one in regression.examples if one.case.checkpoint.recipe})
    folds = {name: index % FOLDS for index, name in enumerate(random.Random(0).sample(names, len(names)))}
    show(f"Fine-tunes in {FOLDS} folds", cross_validate(regression, weights, lambda one: folds.get(one.name)))
    show("With its base family left out", cross_validate(regression, weights, lambda one: one.family))
    return {name: round(one, 3) for name, one in zip(regression.names, weights.tolist(), strict=True)}


def main() -> None:
    gc.disable()  # the examples are millions of objects, and all are kept
    torch.set_flush_denormal(True)  # most outcomes are that unlikely, and such numbers are slow
    weights = fit_weights(has_base=True) | fit_weights(has_base=False)
    if "--dry-run" not in sys.argv:
        Path(decision.__file__).with_name("weights.json").write_text(json.dumps(weights, indent=2) + "\n")


if __name__ == "__main__":
    main()
