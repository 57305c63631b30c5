"""Tries templates' tools on one model, each beside a baseline: a bare list of tools in the same turns."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from chatplate.chat.checks.suite import security_findings
from chatplate.errors import InvalidInputError
from chatplate.report import ToolsVerdict
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.tooldec.decoder import ToolDecoder
from chatplate_workers.tooldec.features import baseline_features, template_features
from chatplate_workers.tooldec.signs import opened_reasoning
from chatplate_workers.tooldec.trial import Tester, Trial
from chatplate_workers.tooldec.verdict import ToolsDecision, fitted_weights
from chatplate_workers.tooldec.whole_templates import WholeTemplate

MAX_MEASURED = 8  # templates that write tools differently from one another
PRIOR_ODDS = {"parent": 4, "reference": 2}  # against any other; rivals that the weights cannot part go by these


@dataclass(frozen=True)
class Tried:
    whole: WholeTemplate
    trial: Trial
    decision: ToolsDecision

    @property
    def is_verified(self) -> bool:
        return self.decision.verdict == ToolsVerdict.VERIFIED

    @property
    def is_sure(self) -> bool:
        """Whether it is verified by calls that the model cannot have copied from the prompt."""
        return self.is_verified and self.decision.features["own_syntax_unshown"] > 0

    @property
    def probability(self) -> float:
        return self.decision.probabilities[ToolsVerdict.VERIFIED]

    @property
    def odds(self) -> float:
        return PRIOR_ODDS.get(self.whole.origin, 1) * self.probability / max(1 - self.probability, 1e-9)


class Examiner:
    def __init__(self, decoder: ToolDecoder, template: str) -> None:
        self._decoder, plain = decoder, decoder.under(template, native=False)
        self.vocabulary: Vocabulary = decoder.guide.vocabulary
        self.baseline_tester = Tester(plain, bare=True)
        self.baseline = self.baseline_tester.run()
        self.thought = opened_reasoning(self.baseline.free[0])  # around reasoning that the model opens by itself
        if self.thought:
            self.baseline_tester = Tester(plain, self.thought, bare=True)
            self.baseline = self.baseline_tester.run()
        self.tried: list[Tried] = []
        self._measured: dict[object, tuple[Trial, ToolsDecision]] = {}

    @property
    def is_tool_trained(self) -> bool:
        baseline = ToolsDecision(baseline_features(self.baseline), fitted_weights())
        return baseline.is_tool_trained or any(one.decision.is_tool_trained for one in self.tried)

    def tester(self, template: str) -> Tester:
        return Tester(self._decoder.under(template), self.thought)

    def try_one(self, whole: WholeTemplate, tester: Tester) -> Tried:
        """Measures one template. Templates that write tools alike share a measurement."""
        if tester.trial.key not in self._measured:
            trial = tester.run()
            features = template_features(tester, self.baseline, self.vocabulary)
            self._measured[trial.key] = trial, ToolsDecision(features, fitted_weights())
        self.tried.append(Tried(whole, *self._measured[tester.trial.key]))
        return self.tried[-1]

    def _likeness(self, tester: Tester) -> int:
        return sum(tester.syntax_of(text, self.baseline.prompt) in ("own", "opened") for text in self.baseline.free)

    def try_all(self, wholes: Iterable[WholeTemplate]) -> None:
        """Measures templates, those in the model's own call syntax first. Once one is sure, others are skipped."""
        testers = []
        for whole in wholes:
            with suppress(InvalidInputError):
                tester = self.tester(whole.template.source)
                testers += [(whole, tester)] * tester.trial.is_whole
        for whole, tester in sorted(testers, key=lambda pair: -self._likeness(pair[1])):
            confirmed = [one.trial.written for one in self.tried if one.is_sure and one.trial.written]
            is_beaten = confirmed and not any(map(tester.is_own_call, confirmed))
            is_worth_it = tester.trial.key in self._measured or (len(self._measured) < MAX_MEASURED and not is_beaten)
            with suppress(InvalidInputError):  # such as a token that the weights lack
                if is_worth_it and not security_findings(whole.template.source):
                    self.try_one(whole, tester)
