"""One examination of a checkpoint's weights, from loading them to the report. This is where torch comes in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from chatplate.chat.shape import LostTextError
from chatplate.chat.template import Template
from chatplate.errors import ChatplateError, InvalidInputError, UnavailableError
from chatplate.hub.checkpoint import Checkpoint
from chatplate.report import BosRule, Verdict
from chatplate_workers.runtime.loading import load_base, load_model
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.tooldec.trial import run_trial
from chatplate_workers.verify import candidates, explanation
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.clues import Clues, Options, Subject
from chatplate_workers.verify.contest import read_contest
from chatplate_workers.verify.fits import Fit
from chatplate_workers.verify.generation import generate_under
from chatplate_workers.verify.identify import Finding, identify
from chatplate_workers.verify.imprint import Imprint, UnrelatedBaseError
from chatplate_workers.verify.scorer import Base, Scorer
from chatplate_workers.verify.subject import judge


def examine(
    checkpoint: Checkpoint,
    subject: Subject | None,
    clues: Clues,
    options: Options,
    model: LanguageModel | None,
) -> dict[str, Any]:
    """The report's fields."""
    try:
        model = model or load_model(checkpoint)
        return {"device": str(model.device), **Examination(model, clues, options).run(subject)}
    except torch.OutOfMemoryError as error:
        message = f"{checkpoint.name} ran out of GPU memory. Free some, or use a larger GPU."
        raise ChatplateError(message, code="out_of_memory") from error


@dataclass(frozen=True)
class _Outcome:
    finding: Finding
    verdict: Verdict
    summary: str = ""  # why it is not verified
    verified: Fit | None = None


class Examination:
    def __init__(self, model: LanguageModel, clues: Clues, options: Options) -> None:
        self._model = model
        self._clues = clues
        self._options = options
        self._notes = list(explanation.lineage(clues.parents))
        self._compared_with: str | None = None

    def run(self, subject: Subject | None) -> dict[str, Any]:
        try:
            tested = (
                candidates.make_candidate(subject.template, subject.origin, self._model.vocabulary) if subject else None
            )
        except LostTextError as error:
            return {
                "verdict": Verdict.MISMATCH,
                "reasons": [f"No model was trained on this template. {error}"],
            }
        base = self._compare_with_parent()
        pool = self._gather(tested)
        self._options.progress(f"Scoring {len(pool)} formats", 0.3)
        scorer = Scorer(self._model, pool, base)
        finding = identify(scorer, self._options.progress, parents_compared=bool(self._compared_with))
        outcome = self._judge(scorer, tested, finding) if tested else self._adopt(finding)
        finding, fit = outcome.finding, outcome.verified
        winner = finding.winner.candidate if finding.winner else None
        reasons = [outcome.summary or (explanation.headline(fit.candidate) if fit else "")]
        if winner and not fit and winner is not tested:
            reasons.append(explanation.headline(winner))
        reasons += [
            *explanation.weights(scorer, finding),
            *explanation.card(scorer.candidates, winner),
            *self._notes,
        ]
        refuted = tested if outcome.verdict == Verdict.MISMATCH else None
        return {
            "verdict": outcome.verdict,
            "base_model": self._compared_with,
            "reasons": reasons,
            "candidates": scorer.results(fit.candidate if fit else winner),
            "contest": read_contest(scorer, finding, fit or finding.winner, refuted),
            "samples": finding.generation.samples if finding.generation else [],
            **(self._verified(scorer, finding, fit) if fit else {}),
        }

    def _compare_with_parent(self) -> Base | None:
        parents = self._clues.parents
        if len(parents) != 1 or parents[0].checkpoint is None:
            return None
        name = parents[0].name
        self._options.progress(f"Comparing with {name}", 0.2)
        try:
            base = load_base(parents[0].checkpoint, self._model.vocabulary)
            imprint = Imprint(self._model, base)
        except UnrelatedBaseError:
            problem = f"The weights do not descend from those of {name}."
        except UnavailableError:
            raise
        except ChatplateError as error:
            problem = f"The weights of {name} could not be compared. {error}"
        else:
            self._compared_with = name
            if imprint.weights_changed:
                return Base(base, imprint)
            self._notes.append(f"Its weights are those of {name}.")
            return None
        if self._options.base:
            raise InvalidInputError(f"{problem} Check --base.")
        self._notes.append(problem)
        return None

    def _gather(self, tested: Candidate | None) -> list[Candidate]:
        """In order of preference. The template under test stays apart, so that a known twin can vouch for it."""
        vocabulary = self._model.vocabulary

        def each(templates: Sequence[Template], origin: Any) -> list[Candidate | None]:
            return [candidates.from_template(template, origin, vocabulary) for template in templates]

        known = [
            *each(self._clues.parent_templates, "parent"),
            *candidates.from_catalogue(vocabulary),
            *each(self._options.published, "registry"),
        ]
        # Of those that render alike, one that is not yanked stands for all.
        usable = [one for one in known if one]
        pool = candidates.distinct(sorted(usable, key=self._is_yanked))
        pool = [tested, *pool] if tested else pool
        return pool + candidates.from_card(self._clues.claims, pool, vocabulary)

    def _is_yanked(self, candidate: Candidate) -> bool:
        return (candidate.name, candidate.template.sha256) in self._options.yanked

    def _adopt(self, finding: Finding) -> _Outcome:
        # A yanked template stays among the candidates, or a lesser one could win in its place.
        if finding.winner and self._is_yanked(finding.winner.candidate):
            return _Outcome(finding, Verdict.INCONCLUSIVE, f"{finding.winner.candidate.name} fits, but it is yanked.")
        return _Outcome(finding, finding.verdict, finding.obstacle, finding.winner)

    def _judge(self, scorer: Scorer, tested: Candidate, finding: Finding) -> _Outcome:
        judgement = judge(scorer, tested, finding)
        if judgement.verdict != Verdict.VERIFIED:
            scorer.objections[tested] = judgement.reason
            return _Outcome(finding, judgement.verdict, judgement.reason)
        assert finding.winner
        if tested.shape != finding.winner.candidate.shape:
            generation = generate_under(self._model, tested, may_sample=finding.road == "markers")
            if generation.veto:
                return _Outcome(finding, Verdict.INCONCLUSIVE, f"Its markers fit, but under it {generation.veto}.")
            finding = replace(finding, generation=generation)
        return _Outcome(finding, Verdict.VERIFIED, verified=scorer.measure([tested])[0])

    def _verified(self, scorer: Scorer, finding: Finding, fit: Fit) -> dict[str, Any]:
        assert finding.generation
        model, candidate = self._model, fit.candidate
        stops = {candidate.stop.text: candidate.stop.token_id}
        stops |= {model.vocabulary.decode([token]): token for token in sorted(finding.generation.other_stop_ids)}
        trial = None
        if self._options.tool_trial:
            self._options.progress("Trying tool calls", 0.82)
            trial = run_trial(model, candidate.template.source, self._options.tools)
        return {
            "template": candidate.template,
            "template_origin": candidate.origin,
            "stop_tokens": list(stops),
            "stop_token_ids": list(stops.values()),
            "bos": BosRule(
                token=candidate.bos or None,
                written_by_template=bool(candidate.bos) and candidate.shape.opening.startswith(candidate.bos),
                added_by_tokenizer=model.vocabulary.adds_bos,
            ),
            "unconfigured_stop_tokens": [
                text for text, token in stops.items() if token not in model.configured_stop_ids
            ],
            "undetermined": list(explanation.undetermined(scorer, finding, fit)),
            "tool_trial": trial,
        }
