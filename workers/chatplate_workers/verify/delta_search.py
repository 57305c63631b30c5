"""The search when there is a base model: the weight delta says which candidates are promising, and which words."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from chatplate.chat.formats import ChatFormat
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.verify.alignment import measure_alignments
from chatplate_workers.verify.candidates import Candidate, Pool
from chatplate_workers.verify.conversations import PROBES
from chatplate_workers.verify.delta import WeightDelta
from chatplate_workers.verify.edits import Edit, neighbours, toggle_eos, with_word
from chatplate_workers.verify.layout import Delimiters, Role
from chatplate_workers.verify.likelihood import FLOOR, WRITES_STOP, measure_headers
from chatplate_workers.verify.measurement import AgainstBase, Measurement
from chatplate_workers.verify.role_words import WordScores, score_words
from chatplate_workers.verify.search import Search
from chatplate_workers.verify.targets import Targets
from chatplate_workers.verify.variance import chance_level, measure_variances, screen_variances

BY_VARIANCE, BY_TOKENS, BY_WORDS, TRAINED_STARTS = 3, 2, 3, 3
CHANCE_MARGIN = 2  # a wrong token shares a little with the true one in its place


class DeltaSearch(Search):
    worth_editing = (0, 0.4)  # an unlikely leader is often one edit from the truth

    def __init__(self, model: LanguageModel, pool: Pool, delta: WeightDelta) -> None:
        super().__init__(model, pool)
        self._delta = delta
        self._word_scores: dict[Role, WordScores] = {}
        self._scored_words: dict[Role, str] = {}
        variances = screen_variances(delta, [one.delimiters for one in self.screened])
        self._variances = dict(zip(self.screened, variances, strict=True))

    def _by_variance(self, chance: float) -> list[Candidate]:
        return self._best(BY_VARIANCE, lambda one: self._variances[one].excess(chance))

    @property
    def _reference(self) -> Delimiters:
        return self._by_variance(CHANCE_MARGIN)[0].delimiters

    @cached_property
    def _targets(self) -> Targets:
        return Targets(self._model, self._reference)

    @cached_property
    def _chance(self) -> float:
        return chance_level(self._delta, self._reference)

    def _promising(self) -> list[Candidate]:
        def by_tokens(candidate: Candidate) -> float:
            tokens = sorted(set(self._model.vocabulary.encode("".join(candidate.headers))))
            return float(self._delta.token_scores[tokens].sum() / len(tokens or [0]) ** 0.5)

        # With a margin over chance, short formats lead. Without one, long ones do.
        by_variance = self._by_variance(CHANCE_MARGIN) + self._by_variance(1)
        return by_variance + self._best(BY_TOKENS, by_tokens) + self._predicted(-FLOOR / 4)

    def _as_trained(self, candidates: list[Candidate]) -> list[Candidate]:
        """Each whose EOS the model never writes gives way to its twin with none."""
        likelihoods = self._with_likelihoods(candidates)
        lacking = [one for one in candidates if one.stops_with_eos and likelihoods[one].stop < WRITES_STOP]
        twins = {one: self._edited(one, [toggle_eos(one.format, "assistant")]) for one in lacking}
        return [each for one in candidates for each in twins.get(one) or [one]]

    def _runners_up(self) -> list[Candidate]:
        return []

    def _first_tokens(self) -> list[str]:
        starts = self._delta.trained_texts(TRAINED_STARTS)
        # A header's opening mark may not lead the model to its word, nor the word alone to the rest.
        marks, words = [one for one in starts if not one.strip().isalnum()], list(filter(str.isalpha, starts))
        return starts + [mark + word for mark in marks for word in words]

    def _measure_relatives(self, leaders: Sequence[Candidate]) -> None:
        """Beside a leader's family, any format with its words, since the screen hardly sees punctuation."""
        for leader in leaders:
            alike = [one for one in self.screened if one.role_words == leader.role_words]
            alike.sort(key=lambda one: -self._variances[one].excess(self._chance))
            relatives = self._families.get(leader.headers, [])[:]
            for family in (self._families[one.headers] for one in alike[:BY_WORDS]):
                same = (one for one in family if one.delimiters.preamble == leader.delimiters.preamble)
                relatives.append(next(same, family[0]))
            self._measure(self._as_trained(relatives), beside=self.measured[leader])
        self._try_words()

    def _try_words(self) -> None:
        """Scores the leader's words. One that does better is tried in the likeliest formats that have the same."""
        probabilities = self._decide().probabilities
        leader, *others = (one for one in probabilities if isinstance(one, Candidate))
        if leader.reworded_roles:
            return
        if leader.role_words != self._scored_words:
            self._scored_words = leader.role_words
            system_prompt = next((one.system_prompt for one in leader.members if one.origin == "parent"), "")
            self._word_scores.update(score_words(self._delta, leader.delimiters, self._targets, system_prompt))
        likely = [one for one in others[:2] if probabilities[one] > probabilities[leader] / 20]
        for role, own in leader.role_words.items():
            frames = [leader, *(one for one in likely if one.role_words.get(role) == own)]
            for word in self._word_scores[role].better_than(own):
                self._measure([new for one in frames for new in self._edited(one, [with_word(one.format, role, word)])])

    def _edits(self, chat_format: ChatFormat) -> Iterable[Edit]:
        return neighbours(chat_format)

    def _measurements(self, candidates: Sequence[Candidate]) -> list[Measurement]:
        delta = self._delta
        predicted = [one for one in candidates if self._likelihoods[one].header_predicted]
        before = dict(zip(predicted, measure_headers(delta.base, predicted), strict=True))
        alignments = measure_alignments(delta, candidates, self._targets)
        variances = measure_variances(delta, [one.delimiters for one in candidates], PROBES)
        return [
            Measurement(
                self._likelihoods[one],
                against_base=AgainstBase(alignment, variance, self._chance, delta.width),
                base_likelihood=before.get(one),
                word_scores=self._word_scores,
            )
            for one, alignment, variance in zip(candidates, alignments, variances, strict=True)
        ]
