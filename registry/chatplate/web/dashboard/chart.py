"""The candidates as bars, by the measure that set them apart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from chatplate.report import CandidateResult, Comparison, Report
from chatplate.web.dashboard.wording import candidate_name, percent, probability

BARS = 7
_SURPRISE_LEVELS = (0.7, 2.3, 4.6)  # nats: a probability of a half, a tenth and a hundredth
_CAPTIONS = {
    "probability": "The probability that the model was trained on each format. The rest goes to formats that are not "
    "shown or were not tried, and to its being no chat model.",
    "score": "How likely the model finds each format's delimiters between a question and the reply. Nothing "
    "earlier in the text gives them away.",
    "imprint": "How strongly the change from the base model's weights lines up with each format's delimiters, "
    "as a multiple of ordinary text.",
    "share": "How much of the change from the base model's weights each format's delimiters explain, beside the "
    "one that explains most.",
}


@dataclass(frozen=True)
class Bar:
    name: str
    length: float  # from 0 to 1
    label: str
    is_leader: bool


@dataclass(frozen=True)
class Chart:
    caption: str
    bars: Sequence[Bar]
    margin: str | None


def chart_of(report: Report) -> Chart | None:
    comparison = report.contest
    measure = comparison.measure if comparison else _likely_measure(report.candidates)
    values: dict[tuple[str, str], float] = {}
    for candidate in report.candidates:
        if (value := getattr(candidate, measure)) is not None:
            values.setdefault((candidate.name, candidate.origin), value)
    if not values:
        return None
    # The verdict says which leads, even where another is longer by this one measure.
    compared = filter(None, (comparison.leader, comparison.rival)) if comparison else ()
    named: dict[tuple[str, str], float] = {(one.candidate, one.origin): one.strength for one in compared}
    values = named | values  # a template under test is among the candidates only by its catalogue name
    leader, *rival = named or list(values)[:1]
    repeats = {name for name, _ in (leader, *rival)}.union(comparison.variants if comparison else ())
    others = sorted((key for key in values if key[0] not in repeats), key=lambda key: -values[key])
    kept = [leader, *sorted([*rival, *others][: BARS - 1], key=lambda key: -values[key])]
    top = max(values[key] for key in kept)
    bars = [Bar(candidate_name(*key), *_scaled(measure, values[key], top), key == leader) for key in kept]
    return Chart(_CAPTIONS[measure], bars, _margin(comparison) if comparison else None)


def _likely_measure(candidates: Sequence[CandidateResult]) -> str:
    """For a report that does not say."""
    if any(candidate.probability is not None for candidate in candidates):
        return "probability"
    return "share" if candidates and candidates[0].share is not None else "score"


def _scaled(measure: str, value: float, top: float) -> tuple[float, str]:
    if measure == "probability":
        return value, percent(value)
    if measure == "score":
        return math.exp(value), probability(value)
    length = max(value, 0) / top if top > 0 else 0
    return length, f"{value:.1f}\N{MULTIPLICATION SIGN}" if measure == "imprint" else f"{length:.0%}"


def _margin(comparison: Comparison) -> str | None:
    if comparison.rival is None:
        return None
    leader, rival = (candidate_name(one.candidate, one.origin) for one in (comparison.leader, comparison.rival))
    ahead, behind = comparison.leader.strength, comparison.rival.strength
    if comparison.measure == "probability":
        return f"The probability of {leader} is {percent(ahead)}, and that of {rival} is {percent(behind)}."
    if ahead <= behind or (comparison.measure != "score" and ahead <= 0):
        return f"This measure does not put {leader} ahead of {rival}. See the other evidence."
    if comparison.measure != "score":
        return f"By this measure, {rival} reaches {max(behind, 0) / ahead:.0%} of {leader}."
    ratio = math.exp(min(ahead - behind, 20))
    times = "over a million" if ratio > 1e6 else f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.1f}"
    return f"The delimiters of {leader} are {times} times as likely as those of {rival}."


def surprise_level(nats: float) -> int:
    return sum(nats > level for level in _SURPRISE_LEVELS)
