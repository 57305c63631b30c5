"""Chooses which candidates to measure: a cheap screen of all, then the likely ones, then the leaders' neighbours."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from statistics import fmean

from chatplate_workers.runtime.model import LanguageModel, Query
from chatplate_workers.verify import features
from chatplate_workers.verify.alignment import measure_alignments
from chatplate_workers.verify.candidates import Candidate, Pool, from_format, tokenizations
from chatplate_workers.verify.conversations import PROBES, SCREEN
from chatplate_workers.verify.decision import THRESHOLD, Decision, decide
from chatplate_workers.verify.delta import WeightDelta
from chatplate_workers.verify.edits import Edit, common_rewordings, neighbours, toggle_eos, with_word
from chatplate_workers.verify.extraction import extract
from chatplate_workers.verify.features import COMMON_FORMATS
from chatplate_workers.verify.layout import Role, lay_out
from chatplate_workers.verify.likelihood import FLOOR, Likelihood, measure_first_tokens, measure_likelihoods
from chatplate_workers.verify.measurement import AgainstBase, Measurement
from chatplate_workers.verify.metadata import Progress
from chatplate_workers.verify.role_words import WordScores, score_words
from chatplate_workers.verify.targets import Targets
from chatplate_workers.verify.variance import Variance, chance_level, measure_variances, screen_variances

# How much is measured. More costs time, and can only bring more rivals to the decision.
BY_VARIANCE, BY_TOKENS, BY_LIKELIHOOD, BY_WORDS, TRAINED_STARTS = 3, 2, 3, 3, 3
CHANCE_MARGIN = 2  # a wrong token shares a little with the true one in its place
WORTH_EDITING = (0.06, 0.4)  # the probability that a first leader needs, and a second
ENDS_TURN = -2  # a stop's log-probability, below which other stops are tried
PLAIN_FORMATS = ("alpaca-no-preamble", "vicuna-no-preamble", "tulu", "deepseek-chat", "mistral")


def screen(model: LanguageModel, candidates: Sequence[Candidate]) -> list[float]:
    """The log-probability of each one's delimiters after a question."""
    layouts = [lay_out(model.vocabulary, replace(one.delimiters, preamble=""), SCREEN) for one in candidates]
    predictions = model.predict([Query(layout.ids, layout.positions("header")) for layout in layouts])
    return [sum(prediction.log_probs.values()) for prediction in predictions]


class Search:
    """Measures candidates: against the base model if there is a `delta`, and else by the model's own predictions."""

    def __init__(self, model: LanguageModel, pool: Pool, delta: WeightDelta | None) -> None:
        self._model, self._pool, self._delta = model, pool, delta
        self.measured: dict[Candidate, Measurement] = {}
        self._word_scores: dict[Role, WordScores] = {}
        self._scored_words: dict[Role, str] = {}
        self._likelihoods: dict[Candidate, Likelihood] = {}
        # Those with the same two headers are screened as one.
        self._families: dict[tuple[str, str], list[Candidate]] = {}
        listed = [one for one in pool if one.origin not in ("edited", "dictated") and self._can_read(one)]
        for candidate in sorted(listed, key=lambda one: bool(one.delimiters.preamble)):
            self._families.setdefault(_family(candidate), []).append(candidate)
        firsts = [members[0] for members in self._families.values()]
        self.screened = dict(zip(firsts, screen(model, firsts), strict=True))

    def without_base(self) -> "Search":
        """A new search that keeps the screening and the likelihoods, which do not depend on a base."""
        search = copy(self)
        search._delta, search.measured = None, {}
        return search

    def run(self, progress: Progress) -> Decision:
        if promising := self._promising_with_base(self._delta) if self._delta else self._promising_without_base():
            progress("Letting the model write out its format", 0.45)
            promising = self._as_trained(promising) + self._extracted(promising[0])
        nominated = [one for one in self._pool if one.is_claimed or one.comes_from("parent", "given", "shipped")]
        self._measure([*nominated, *promising])
        stops = [its.likelihood.stop for one, its in self.measured.items() if one.stop.is_artificial]
        if not self._delta and max(stops, default=-FLOOR) <= ENDS_TURN:
            self._measure(self._likeliest_text_stops())
        expanded: set[Candidate] = set()
        while len(expanded) < len(WORTH_EDITING) and (leader := (decision := self._decide()).leader):
            if decision.probabilities.get("unchanged", 0) > 1 - (1 - THRESHOLD) / 2:
                break
            rivals = [one for one in self.measured if decision.probabilities[one] > 1 - THRESHOLD]
            for one in (leader, *rivals):
                self._measure(self._as_trained(self._relatives(one)), beside=self.measured[one])
            if self._delta:
                self._try_words(self._delta, self._decide())
            decision = self._decide()
            leader = decision.leader
            if not leader or leader in expanded or decision.probabilities[leader] < WORTH_EDITING[len(expanded)]:
                break
            progress(f"Comparing {leader.name} with its neighbours", 0.55)
            expanded.add(leader)
            edits = [*neighbours(leader.format), *([] if self._delta else common_rewordings(leader.format))]
            self._measure(self._edited(leader, edits), beside=self.measured[leader])
        return self._decide()

    def _relatives(self, candidate: Candidate) -> list[Candidate]:
        """Its family. With a base, any format with its words too, since the screen hardly sees punctuation."""
        alike = [one for one in self.screened if self._delta and one.role_words == candidate.role_words]
        alike.sort(key=lambda one: -self._variances[one].excess(self._chance))
        preamble = candidate.delimiters.preamble
        alike = [
            min(self._families[_family(one)], key=lambda each: each.delimiters.preamble != preamble) for one in alike
        ]
        return self._families.get(_family(candidate), []) + alike[:BY_WORDS]

    def _as_trained(self, candidates: list[Candidate]) -> list[Candidate]:
        """With a base, each whose EOS the model never writes gives way to its twin with none."""
        if not self._delta:
            return candidates
        candidates = list(filter(self._can_read, candidates))
        likelihoods = self._with_likelihoods(candidates)
        lacking = [one for one in candidates if one.stops_with_eos and likelihoods[one].stop < -FLOOR / 4]
        twins = {one: self._edited(one, [toggle_eos(one.format, "assistant")]) for one in lacking}
        return [each for one in candidates for each in twins.get(one) or [one]]

    def _try_words(self, delta: WeightDelta, decision: Decision) -> None:
        """Scores the leader's words. One that does better is tried in the likeliest formats that have the same."""
        leader, *others = (one for one in decision.probabilities if isinstance(one, Candidate))
        if leader.reworded_roles:
            return
        if leader.role_words != self._scored_words:
            self._scored_words = leader.role_words
            system_prompt = next((one.system_prompt for one in leader.members if one.origin == "parent"), "")
            self._word_scores.update(score_words(delta, leader.delimiters, self._targets, system_prompt))
        likely = [one for one in others[:2] if decision.probabilities[one] > decision.probabilities[leader] / 20]
        for role, own in leader.role_words.items():
            frames = [leader, *(one for one in likely if one.role_words.get(role) == own)]
            for word in self._word_scores[role].better_than(own):
                self._measure([new for one in frames for new in self._edited(one, [with_word(one.format, role, word)])])

    def _decide(self) -> Decision:
        return decide(features.compute(self.measured))

    @cached_property
    def _variances(self) -> dict[Candidate, Variance]:
        assert self._delta
        variances = screen_variances(self._delta, [one.delimiters for one in self.screened])
        return dict(zip(self.screened, variances, strict=True))

    def _by_variance(self, chance: float) -> list[Candidate]:
        return self._best(BY_VARIANCE, lambda one: self._variances[one].excess(chance))

    @cached_property
    def _targets(self) -> Targets:
        return Targets(self._model, self._by_variance(CHANCE_MARGIN)[0].delimiters)

    @cached_property
    def _chance(self) -> float:
        assert self._delta
        return chance_level(self._delta, self._by_variance(CHANCE_MARGIN)[0].delimiters)

    def _can_read(self, candidate: Candidate) -> bool:
        return self._model.can_read(candidate.key)

    def _best(self, count: int, score: Callable[[Candidate], float]) -> list[Candidate]:
        return sorted(self.screened, key=score, reverse=True)[:count]

    def _predicted(self, floor: float) -> list[Candidate]:
        """Those whose header the model predicts best, and those that have special tokens of their own."""
        likeliest = self._best(BY_LIKELIHOOD, self.screened.__getitem__)
        likeliest[1:] = [one for one in likeliest[1:] if self.screened[one] > floor]
        return likeliest + [one for one in self.screened if one.dedicated]

    def _promising_with_base(self, delta: WeightDelta) -> list[Candidate]:
        def by_tokens(candidate: Candidate) -> float:
            tokens = sorted(set(self._model.vocabulary.encode("".join(_family(candidate)))))
            return float(delta.token_scores[tokens].sum() / len(tokens or [0]) ** 0.5)

        # With a margin over chance, short formats lead. Without one, long ones do.
        by_variance = self._by_variance(CHANCE_MARGIN) + self._by_variance(1)
        return by_variance + self._best(BY_TOKENS, by_tokens) + self._predicted(-FLOOR / 4)

    def _promising_without_base(self) -> list[Candidate]:
        """An unlikely delimiter does not count against a format, so the usual ones are always measured."""
        plain = [one for one in self.screened if one.plain_name in PLAIN_FORMATS]
        # After training with a preamble, a header may be predicted only behind it.
        wordy = [one for first in plain for one in self._families[_family(first)] if one.rarity < COMMON_FORMATS]
        likelihoods = self._with_likelihoods(wordy)
        wordy = [one for one in wordy if fmean(likelihoods[one].preamble or [-FLOOR]) > -1]
        return self._predicted(-FLOOR) + plain + wordy

    def _extracted(self, guess: Candidate) -> list[Candidate]:
        vocabulary, starts = self._model.vocabulary, self._delta.trained_texts(TRAINED_STARTS) if self._delta else []
        # A header's opening mark may not lead the model to its word, nor the word alone to the rest.
        starts += [mark + word for mark in starts for word in starts if word.isalpha() and not mark.strip().isalnum()]
        bos, eos = (vocabulary.special_tokens.get(name, "{eos}") for name in ("bos_token", "eos_token"))
        swapped = {(one.format.assistant[0].strip(), one.format.user[0].strip()) for one in self.screened}
        found = []
        for chat_format in extract(self._model, guess.delimiters.first_user, starts):
            user, assistant = chat_format.user[0], chat_format.assistant[0]
            # Extraction can take a question for a reply. A known format with its roles swapped is that mistake.
            is_swapped = (user.strip(), assistant.strip()) in swapped
            # A header that holds a whole system turn would explain more of the delta than the true one does.
            if not is_swapped and not (self._delta and eos in user.removeprefix(bos)):
                found += self._pool.add(tokenizations(chat_format, "dictated", vocabulary))
        return found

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

    def _edited(self, original: Candidate, edits: Iterable[Edit]) -> list[Candidate]:
        rank, earlier = (original.rarity, ()) if original.is_listed else (original.rank, original.edits)
        made = []
        for kind, chat_format in edits:
            if candidate := from_format(chat_format, "edited", self._model.vocabulary):
                candidate.edits, candidate.rank = (*earlier, kind), rank
                made.append(candidate)
        return self._pool.add(made)

    def _measure(self, candidates: Iterable[Candidate], beside: Measurement | None = None) -> None:
        """Measures candidates. Those whose likelihood is far below `beside` are spared the costlier measurements."""
        new = [one for one in dict.fromkeys(candidates) if one not in self.measured and self._can_read(one)]
        model, delta = self._model, self._delta
        likelihoods = self._with_likelihoods(new)
        if beside and (beside.is_learned or not delta) and sum(beside.likelihood.header) > -FLOOR / 4:
            new = [one for one in new if not beside.likelihood.refutes(likelihoods[one])]
        self.measured |= {one: Measurement(likelihoods[one], word_scores=self._word_scores) for one in new}
        if not new:
            return
        if delta is None:
            for candidate, first_token in zip(new, measure_first_tokens(model, new), strict=True):
                self.measured[candidate].first_token = first_token
            return
        alignments = measure_alignments(delta, new, self._targets)
        variances = measure_variances(delta, [one.delimiters for one in new], PROBES)
        for one, alignment, variance in zip(new, alignments, variances, strict=True):
            share = delta.trained_share(one.delimiters)
            self.measured[one].against_base = AgainstBase(alignment, variance, share, self._chance, delta.width)
        predicted = [one for one in new if self.measured[one].likelihood.header_predicted]
        for candidate, likelihood in zip(predicted, measure_likelihoods(delta.base, predicted), strict=True):
            self.measured[candidate].base_likelihood = likelihood


def _family(candidate: Candidate) -> tuple[str, str]:
    return candidate.delimiters.user, candidate.delimiters.header
