"""Chooses what to measure: screens every candidate, measures the promising ones, then the leaders' neighbours."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from chatplate.chat.formats import ChatFormat
from chatplate_workers.runtime.model import LanguageModel, Query
from chatplate_workers.verify import features
from chatplate_workers.verify.candidates import Candidate, Pool, from_format, tokenizations
from chatplate_workers.verify.conversations import SCREEN
from chatplate_workers.verify.decision import THRESHOLD, Decision, decide
from chatplate_workers.verify.edits import Edit, common_rewordings, neighbours
from chatplate_workers.verify.extraction import extract
from chatplate_workers.verify.layout import lay_out
from chatplate_workers.verify.likelihood import FLOOR, Likelihood, measure_first_tokens, measure_likelihoods
from chatplate_workers.verify.measurement import Measurement
from chatplate_workers.verify.metadata import Progress

BY_LIKELIHOOD = 3  # more costs time, and can only bring more rivals to the decision
ENDS_TURN = -2  # a stop's log-probability, below which other stops are tried


def screen(model: LanguageModel, candidates: Sequence[Candidate]) -> list[float]:
    """The log-probability of each one's delimiters after a question."""
    layouts = [lay_out(model.vocabulary, replace(one.delimiters, preamble=""), SCREEN) for one in candidates]
    predictions = model.predict([Query(layout.ids, layout.positions("header")) for layout in layouts])
    return [sum(prediction.log_probs.values()) for prediction in predictions]


class Search:
    """Measures candidates by the model's own predictions. `DeltaSearch` measures them against a base model."""

    worth_editing: tuple[float, ...] = (0.06, 0.4)  # the probability that a first leader needs, and a second

    def __init__(self, model: LanguageModel, pool: Pool, earlier: "Search | None" = None) -> None:
        """What does not depend on a base is taken from an `earlier` search."""
        self._model, self._pool = model, pool
        self.measured: dict[Candidate, Measurement] = {}
        self._likelihoods: dict[Candidate, Likelihood] = earlier._likelihoods if earlier else {}
        # Those with the same two headers are screened as one.
        self._families: dict[tuple[str, str], list[Candidate]] = {}
        listed = [one for one in pool if one.origin not in ("edited", "dictated") and model.can_read(one.key)]
        for candidate in sorted(listed, key=lambda one: bool(one.delimiters.preamble)):
            self._families.setdefault(candidate.headers, []).append(candidate)
        firsts = [members[0] for members in self._families.values()]
        self.screened: dict[Candidate, float] = (
            earlier.screened if earlier else dict(zip(firsts, screen(model, firsts), strict=True))
        )

    def run(self, progress: Progress) -> Decision:
        if promising := self._promising():
            progress("Letting the model write out its format", 0.45)
            promising = self._as_trained(promising) + self._extracted(promising[0])
        nominated = [one for one in self._pool if one.is_claimed or one.comes_from("parent", "given", "shipped")]
        self._measure([*nominated, *promising])
        self._measure(self._runners_up())
        edited: list[Candidate] = []
        for needed in self.worth_editing:
            decision = self._decide()
            if not decision.leader or decision.probabilities.get("unchanged", 0) > 1 - (1 - THRESHOLD) / 2:
                break
            rivals = [one for one in self.measured if decision.probabilities[one] > 1 - THRESHOLD]
            self._measure_relatives([decision.leader, *rivals])
            leader = (decision := self._decide()).leader
            if not leader or leader in edited or decision.probabilities[leader] < needed:
                break
            progress(f"Comparing {leader.name} with its neighbours", 0.55)
            edited.append(leader)
            self._measure(self._edited(leader, self._edits(leader.format)), beside=self.measured[leader])
        return self._decide()

    def _decide(self) -> Decision:
        return decide(features.compute(self.measured))

    def _promising(self) -> list[Candidate]:
        """An unlikely delimiter does not count against a format, so the usual ones are always measured."""
        plain = [one for one in self.screened if one.is_plain]
        # After training with a preamble, a header may be predicted only behind it.
        wordy = [one for first in plain for one in self._families[first.headers] if one.is_common]
        likelihoods = self._with_likelihoods(wordy)
        wordy = [one for one in wordy if fmean(likelihoods[one].preamble or [-FLOOR]) > -1]
        return self._predicted(-FLOOR) + plain + wordy

    def _predicted(self, floor: float) -> list[Candidate]:
        """Those whose header the model predicts best, and those that have special tokens of their own."""
        likeliest = self._best(BY_LIKELIHOOD, self.screened.__getitem__)
        likeliest[1:] = [one for one in likeliest[1:] if self.screened[one] > floor]
        return likeliest + [one for one in self.screened if one.dedicated]

    def _best(self, count: int, score: Callable[[Candidate], float]) -> list[Candidate]:
        return sorted(self.screened, key=score, reverse=True)[:count]

    def _as_trained(self, candidates: list[Candidate]) -> list[Candidate]:
        return candidates

    def _runners_up(self) -> list[Candidate]:
        """A model whose stop is ordinary text to its tokenizer may end its turn under no other format."""
        if any(one.stop.is_artificial and its.likelihood.stop > ENDS_TURN for one, its in self.measured.items()):
            return []
        spelled = [one for one in self.screened if one.stop.is_spelled and one.delimiters.closing.strip()]
        likelihoods = self._with_likelihoods(spelled)
        return sorted(spelled, key=lambda one: -likelihoods[one].stop)[:BY_LIKELIHOOD]

    def _extracted(self, guess: Candidate) -> list[Candidate]:
        # Extraction can take a question for a reply. A known format with its roles swapped is that mistake.
        swapped = {(one.format.assistant[0].strip(), one.format.user[0].strip()) for one in self.screened}
        found = extract(self._model, guess.delimiters.first_user, self._first_tokens())
        return self._pool.add(
            candidate
            for one in map(self._without_earlier_turns, found)
            if one.user[0] and (one.user[0].strip(), one.assistant[0].strip()) not in swapped
            for candidate in tokenizations(one, "dictated", self._model.vocabulary)
        )

    def _without_earlier_turns(self, found: ChatFormat) -> ChatFormat:
        """A model may write out a whole system turn before the user's header."""
        bos, eos = (self._model.vocabulary.special_tokens.get(name, "{eos}") for name in ("bos_token", "eos_token"))
        _, has_turn, header = found.user[0].removeprefix(bos).rpartition(eos)
        return found.model_copy(update={"user": (header.lstrip(), found.user[1])}) if has_turn else found

    def _first_tokens(self) -> list[str]:
        """Guesses at how the user's header starts."""
        return []

    def _measure_relatives(self, leaders: Sequence[Candidate]) -> None:
        for leader in leaders:
            self._measure(self._families.get(leader.headers, []), beside=self.measured[leader])

    def _edits(self, chat_format: ChatFormat) -> Iterable[Edit]:
        return [*neighbours(chat_format), *common_rewordings(chat_format)]

    def _edited(self, original: Candidate, edits: Iterable[Edit]) -> list[Candidate]:
        rank, earlier = (original.rarity, ()) if original.is_listed else (original.rank, original.edits)
        made = []
        for kind, chat_format in edits:
            if candidate := from_format(chat_format, "edited", self._model.vocabulary):
                candidate.edits, candidate.rank = (*earlier, kind), rank
                made.append(candidate)
        return self._pool.add(made)

    def _with_likelihoods(self, candidates: Sequence[Candidate]) -> dict[Candidate, Likelihood]:
        new = [one for one in candidates if one not in self._likelihoods]
        self._likelihoods.update(zip(new, measure_likelihoods(self._model, new), strict=True))
        return self._likelihoods

    def _measure(self, candidates: Iterable[Candidate], beside: Measurement | None = None) -> None:
        """Measures candidates. Those whose likelihood is far below `beside` are spared the costlier measurements."""
        new = [one for one in dict.fromkeys(candidates) if one not in self.measured and self._model.can_read(one.key)]
        likelihoods = self._with_likelihoods(new)
        if new := [one for one in new if not (beside and beside.refutes(likelihoods[one]))]:
            self.measured.update(zip(new, self._measurements(new), strict=True))

    def _measurements(self, candidates: Sequence[Candidate]) -> list[Measurement]:
        starts = measure_first_tokens(self._model, candidates)
        return [Measurement(self._likelihoods[one], start) for one, start in zip(candidates, starts, strict=True)]
