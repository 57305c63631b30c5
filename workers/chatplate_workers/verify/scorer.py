"""Scores candidates on one model, each at most once, and keeps what speaks against each."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from chatplate.report import CandidateResult
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.verify import fits
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.fits import Fit
from chatplate_workers.verify.imprint import Imprint


@dataclass(frozen=True)
class Base:
    """The model that this one was trained from, when their weights differ."""

    model: LanguageModel
    imprint: Imprint


class Scorer:
    def __init__(self, model: LanguageModel, candidates: Sequence[Candidate], base: Base | None) -> None:
        self.model = model
        self.base = base
        self._sensor = base.imprint.sense if base else None
        self.candidates = list(candidates)
        self.objections: dict[Candidate, str] = {}
        self.shares: dict[Candidate, float] = {}  # of the weights' change, for those that were compared by it
        self._fits: dict[Candidate, Fit] = {}
        self._base_fits: dict[Candidate, Fit | None] = {}
        self.screened = self._screen()

    def _screen(self) -> list[Fit]:
        return fits.screen(self.model, self.candidates, self._sensor)

    @property
    def measured(self) -> list[Fit]:
        """In the candidates' order, which is the order of preference."""
        return [self._fits[candidate] for candidate in self.candidates if candidate in self._fits]

    def measure(self, candidates: Iterable[Candidate]) -> list[Fit]:
        wanted = list(dict.fromkeys(candidates))
        self.candidates += [candidate for candidate in wanted if candidate not in self.candidates]
        new = [candidate for candidate in wanted if candidate not in self._fits]
        self._fits |= {fit.candidate: fit for fit in fits.measure(self.model, new, self._sensor)}
        return [fit for fit in self.measured if fit.candidate in wanted]

    def on_base(self, candidate: Candidate) -> Fit | None:
        """None when there is no base, or when it lacks the candidate's tokens."""
        if self.base and candidate not in self._base_fits:
            self._base_fits[candidate] = next(iter(fits.measure(self.base.model, [candidate])), None)
        return self._base_fits.get(candidate)

    def gain(self, fit: Fit) -> float:
        """How much better than its base the model predicts the markers that no reply's loss would teach."""
        before = self.on_base(fit.candidate)
        if before is None:
            return math.inf
        # Training on single exchanges makes a second turn less likely, which says nothing against a format.
        return fit.header_roles - before.header_roles + max(fit.next_turn_roles - before.next_turn_roles, 0)

    def results(self, winner: Candidate | None) -> list[CandidateResult]:
        known = {fit.candidate: fit for fit in self.screened} | self._fits
        by_imprint = bool(self.base) and not any(fit.writes_header for fit in self.measured)

        def rank(candidate: Candidate) -> tuple[bool, float, float]:
            fit = known.get(candidate)
            strength = -math.inf if fit is None else fit.imprint if by_imprint else fit.header + fit.end_of_turn
            return candidate is not winner, -self.shares.get(candidate, 0) * by_imprint, -strength

        return [self._result(one, known.get(one), winner) for one in sorted(self.candidates, key=rank)]

    def _result(self, candidate: Candidate, fit: Fit | None, winner: Candidate | None) -> CandidateResult:
        result = CandidateResult(name=candidate.name, origin=candidate.origin, aliases=candidate.aliases)
        if fit is None:
            result.objection = "Untested: its prompt is too long for the model, or has a token that it lacks."
            return result
        result.conversations = fit.conversations
        result.score, result.end_of_turn = round(fit.header, 2), round(fit.end_of_turn, 2)
        result.imprint = round(fit.imprint, 2) if self.base else None
        result.share = round(self.shares[candidate], 2) if candidate in self.shares else None
        if candidate is not winner:
            result.objection = self.objections.get(candidate) or self._objection(fit, winner)
        return result

    def _objection(self, fit: Fit, winner: Candidate | None) -> str | None:
        if winner and fit.candidate.markers == winner.markers:
            return f"The same turns as {winner.name}, with another opening or separator."
        if not fit.ends_turn:
            return f"The model does not end its turn with {fit.candidate.stop.text!r}."
        if wanted := fit.wants_before_reply:
            return f"The model expects {wanted!r} before its reply."
        if not fit.writes_header:
            if self.base and winner is None and fit.conversations > 1 and fit.candidate in self.shares:
                return None  # one of those that tie
            imprint = ", and their imprint does not stand out" if self.base else ""
            return f"The model does not predict its markers{imprint}."
        return None if fit.writes_next_turn else "The model does not predict how its next turn opens."
