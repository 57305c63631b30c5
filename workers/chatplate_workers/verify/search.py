"""Chooses which candidates to measure: a cheap screen of all, then the likely ones, then the leaders' neighbours."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from chatplate_workers.runtime.model import LanguageModel, Query
from chatplate_workers.verify import features
from chatplate_workers.verify.alignment import WeightDelta
from chatplate_workers.verify.candidates import Candidate, Pool, from_format, tokenizations
from chatplate_workers.verify.conversations import SCREEN
from chatplate_workers.verify.decision import THRESHOLD, Decision, decide
from chatplate_workers.verify.edits import neighbours
from chatplate_workers.verify.extraction import extract
from chatplate_workers.verify.features import COMMON_FORMATS, Measurement
from chatplate_workers.verify.layout import lay_out
from chatplate_workers.verify.likelihood import FLOOR, Likelihood, measure_first_tokens, measure_likelihoods
from chatplate_workers.verify.metadata import Progress
from chatplate_workers.verify.targets import Targets

# How much is measured. More costs time, and can only bring more rivals to the decision.
BY_OVERLAP, BY_TOKENS, BY_LIKELIHOOD, TRAINED_TOKENS, TRAINED_WORDS = 3, 3, 3, 32, 1
WORTH_EDITING = (0.06, 0.4)  # the probability that a first leader needs, and a second
ENDS_TURN = -2  # a stop's log-probability, below which other stops are tried
PLAIN_FORMATS = ("alpaca-no-preamble", "vicuna-no-preamble", "tulu", "deepseek-chat", "mistral")


@dataclass(frozen=True)
class Screening:
    header: float  # the log-probability of the delimiters after a question
    overlap: float  # the mean overlap of those with the weight delta
    tokens: list[int]  # the distinct tokens of both headers


def screen(model: LanguageModel, candidates: Sequence[Candidate], delta: WeightDelta | None) -> list[Screening]:
    layouts = [lay_out(model.vocabulary, replace(one.delimiters, preamble=""), SCREEN) for one in candidates]
    queries = [Query(layout.ids, layout.positions("header")) for layout in layouts]
    results = []
    predictions = model.predict(queries, delta.record_overlap if delta else None)
    for layout, prediction in zip(layouts, predictions, strict=True):
        overlaps = [prediction.recorded[at] for at in layout.positions("header") if delta]
        tokens = sorted({layout.ids[at] for at in layout.positions("user", "header")})
        results.append(Screening(sum(prediction.log_probs.values()), fmean(overlaps or [0]), tokens))
    return results


class Search:
    """Measures candidates: against the base model if there is a `delta`, and else by the model's own predictions."""

    def __init__(self, model: LanguageModel, pool: Pool, delta: WeightDelta | None) -> None:
        self._model, self._pool, self._delta = model, pool, delta
        self.measured: dict[Candidate, Measurement] = {}
        self._likelihoods: dict[Candidate, Likelihood] = {}
        # Those with the same two headers are screened as one.
        self._families: dict[tuple[str, str], list[Candidate]] = {}
        listed = [one for one in pool if one.origin not in ("edited", "dictated") and self._can_read(one)]
        for candidate in sorted(listed, key=lambda one: bool(one.delimiters.preamble)):
            self._families.setdefault(_family(candidate), []).append(candidate)
        firsts = [members[0] for members in self._families.values()]
        self.screened = dict(zip(firsts, screen(model, firsts, delta), strict=True))

    def without_base(self) -> "Search":
        """A new search that keeps the screening and the likelihoods, which do not depend on a base."""
        search = copy(self)
        search._delta, search.measured = None, {}
        return search

    def run(self, progress: Progress) -> Decision:
        if promising := self._promising():
            progress("Letting the model write out its format", 0.45)
            # Extraction can take a question for a reply. A known format with its roles swapped is that mistake.
            swapped = {(one.format.assistant[0].strip(), one.format.user[0].strip()) for one in self.screened}
            for chat_format in extract(self._model, promising[0].delimiters.first_user):
                if (chat_format.user[0].strip(), chat_format.assistant[0].strip()) not in swapped:
                    promising += self._pool.add(tokenizations(chat_format, "dictated", self._model.vocabulary))
        nominated = [one for one in self._pool if one.is_claimed or one.comes_from("parent", "given", "shipped")]
        self._measure([*nominated, *promising])
        stops = [its.likelihood.stop for one, its in self.measured.items() if one.stop.is_artificial]
        if not self._delta and max(stops, default=-FLOOR) <= ENDS_TURN:
            self._measure(self._likeliest_text_stops())
        expanded: set[Candidate] = set()
        while len(expanded) < len(WORTH_EDITING) and (leader := (decision := self._decide()).leader):
            rivals = [one for one in self.measured if decision.probabilities[one] > 1 - THRESHOLD]
            for one in (leader, *rivals):
                self._measure(self._families.get(_family(one), []), beside=self.measured[one])
            decision = self._decide()
            leader = decision.leader
            if not leader or leader in expanded or decision.probabilities[leader] < WORTH_EDITING[len(expanded)]:
                break
            progress(f"Comparing {leader.name} with its neighbours", 0.55)
            expanded.add(leader)
            self._measure(self._neighbours(leader), beside=self.measured[leader])
        return self._decide()

    def _decide(self) -> Decision:
        return decide(features.compute(self.measured, self._delta.width if self._delta else None))

    @cached_property
    def _targets(self) -> Targets:
        return Targets(self._model, max(self.screened, key=lambda one: self.screened[one].overlap).delimiters)

    def _can_read(self, candidate: Candidate) -> bool:
        return self._model.can_read(candidate.key)

    def _promising(self) -> list[Candidate]:
        def best(count: int, score: Callable[[Screening], float]) -> list[Candidate]:
            return sorted(self.screened, key=lambda one: -score(self.screened[one]))[:count]

        if delta := self._delta:
            scores = delta.token_scores
            by_tokens = best(BY_TOKENS, lambda one: float(scores[one.tokens].sum()) / len(one.tokens or [0]) ** 0.5)
            likely = best(BY_OVERLAP if scores.any() else BY_OVERLAP + BY_TOKENS, lambda one: one.overlap)
            likely += by_tokens if scores.any() else []
        else:  # an unlikely delimiter does not count against a format, so the usual ones are always measured
            likely = [one for one in self.screened if one.plain_name in PLAIN_FORMATS]
            # After training with a preamble, a header may be predicted only behind it.
            wordy = [one for first in likely for one in self._families[_family(first)] if one.rarity < COMMON_FORMATS]
            likelihoods = self._with_likelihoods(wordy)
            likely += [one for one in wordy if fmean(likelihoods[one].preamble or [-FLOOR]) > -1]
        by_header = best(BY_LIKELIHOOD, lambda one: one.header)
        by_header[1:] = [one for one in by_header[1:] if self.screened[one].header > -FLOOR / (4 if delta else 1)]
        return [
            *(likely + by_header if delta else by_header + likely),
            *(one for one in self.screened if one.dedicated),
        ]

    def _likeliest_text_stops(self) -> list[Candidate]:
        """A model whose stop is ordinary text to its tokenizer may end its turn under no other format."""
        spelled = [one for one in self.screened if one.stop.token_id is None and one.stop.is_artificial]
        spelled = [one for one in spelled if one.delimiters.closing.strip()]
        likelihoods = self._with_likelihoods(spelled)
        return sorted(spelled, key=lambda one: -likelihoods[one].stop)[:BY_LIKELIHOOD]

    def _with_likelihoods(self, candidates: Sequence[Candidate]) -> dict[Candidate, Likelihood]:
        new = [one for one in candidates if one not in self._likelihoods]
        self._likelihoods.update(zip(new, measure_likelihoods(self._model, new), strict=True))
        return self._likelihoods

    def _neighbours(self, leader: Candidate) -> list[Candidate]:
        vocabulary = self._model.vocabulary
        top = self._delta.token_scores.topk(TRAINED_TOKENS) if self._delta else None
        trained = top.indices[top.values > 0].tolist() if top else []
        texts = (vocabulary.decode([token]).strip() for token in trained)
        known = (leader.delimiters.user + leader.delimiters.header).lower()
        words = [text for text in texts if text.isalpha() and len(text) > 2 and text.lower() not in known]
        made, rank = [], leader.rarity if leader.is_listed else leader.rank
        for kind, chat_format in neighbours(leader.format, words[:TRAINED_WORDS]):
            if candidate := from_format(chat_format, "edited", vocabulary):
                candidate.edit, candidate.rank = kind, rank
                made.append(candidate)
        return self._pool.add(made)

    def _measure(self, candidates: Iterable[Candidate], beside: Measurement | None = None) -> None:
        """Measures candidates. Those whose likelihood is far below `beside` are spared the costlier measurements."""
        new = [one for one in dict.fromkeys(candidates) if one not in self.measured and self._can_read(one)]
        model, delta = self._model, self._delta
        likelihoods = self._with_likelihoods(new)
        if beside and (beside.learned > 1 / 4 or not delta) and sum(beside.likelihood.header) > -FLOOR / 4:
            new = [one for one in new if not beside.likelihood.refutes(likelihoods[one])]
        self.measured |= {one: Measurement(likelihoods[one]) for one in new}
        if not new:
            return
        if delta is None:
            for candidate, first_token in zip(new, measure_first_tokens(model, new), strict=True):
                self.measured[candidate].first_token = first_token
            return
        for candidate, alignment in zip(new, delta.align(new, self._targets), strict=True):
            self.measured[candidate].alignment = alignment
        predicted = [one for one in new if self.measured[one].likelihood.header_predicted]
        for candidate, likelihood in zip(predicted, measure_likelihoods(delta.base, predicted), strict=True):
            self.measured[candidate].base_likelihood = likelihood


def _family(candidate: Candidate) -> tuple[str, str]:
    return candidate.delimiters.user, candidate.delimiters.header
