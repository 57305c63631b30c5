"""Judges a given or shipped template against what the weights were found to know."""

import re
from dataclasses import dataclass

from chatplate.report import Verdict
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.verify import thresholds
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.fits import Fit
from chatplate_workers.verify.identify import Finding
from chatplate_workers.verify.scorer import Scorer
from chatplate_workers.verify.variants import knows_system_turn


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str = ""


def judge(scorer: Scorer, subject: Candidate, finding: Finding) -> Judgement:
    if finding.verdict == Verdict.NOT_CHAT:
        return Judgement(finding.verdict, finding.obstacle)
    fit = next(iter(scorer.measure([subject])), None)
    if fit is None:
        return _mismatch("its prompt is too long for the model, or has a token that the weights lack")
    if fault := _structural_fault(subject, scorer.model.vocabulary):
        return _mismatch(fault)
    if finding.winner is None:
        if fit.end_of_turn <= thresholds.NEVER_ENDS:
            return _mismatch(f"the model does not end its turn with {subject.stop.text!r}")
        return Judgement(finding.verdict, finding.obstacle)
    return _compare_turns(fit, finding) or _compare_openings(scorer, fit, finding.winner) or Judgement(Verdict.VERIFIED)


def _mismatch(cause: str) -> Judgement:
    return Judgement(Verdict.MISMATCH, f"This is not the template that the model was trained on: {cause}.")


def _unsure(cause: str) -> Judgement:
    return Judgement(Verdict.INCONCLUSIVE, f"Its turns are close to the model's, but {cause}.")


def _structural_fault(subject: Candidate, vocabulary: Vocabulary) -> str | None:
    """What the weights do not reveal, but is wrong for any model."""
    shape = subject.shape
    if vocabulary.encode(shape.opening)[:2] == [vocabulary.bos_id] * 2:
        return "it writes the BOS token twice"
    if not shape.prompt_header.strip() and shape.header.strip():
        return "it writes no generation prompt"
    if shape.header.startswith(shape.prompt_header) and shape.header.removeprefix(shape.prompt_header).strip():
        return "its generation prompt stops short of the reply's header"
    return None


def _compare_turns(fit: Fit, finding: Finding) -> Judgement | None:
    assert finding.winner
    ours, theirs = fit.candidate, finding.winner.candidate
    differences = [
        (mine, other, where)
        for mine, other, where in zip(
            ours.markers,
            theirs.markers,
            ("before a question", "before a reply", "after a reply"),
            strict=True,
        )
        if mine != other
    ]
    if differences:
        mine, other, where = differences[0]
        cause = f"it writes {mine!r} {where}, where {theirs.name} has {other!r}"
        only_spacing = all(mine.split() == other.split() for mine, other, _ in differences)
        return _unsure(cause) if only_spacing and finding.road == "imprint" else _mismatch(cause)
    if ours.shape.prompt_header != theirs.shape.prompt_header:
        cause = f"its generation prompt is {ours.shape.prompt_header!r}, not {theirs.shape.prompt_header!r}"
        if fit.wants_before_reply or fit.header < finding.winner.header - thresholds.CLEAR_MARGIN:
            return _mismatch(cause)
        if not fit.writes_header:
            return _unsure(cause)
    if ours.shape.between != theirs.shape.between:
        cause = f"it writes {ours.shape.between!r} between turns, where {theirs.name} has {theirs.shape.between!r}"
        if finding.winner.writes_next_turn:
            return None if fit.writes_next_turn and fit.next_turn >= finding.winner.next_turn else _mismatch(cause)
        if "".join(ours.shape.between.split()) != "".join(theirs.shape.between.split()):
            return _unsure(cause)
    return None


def _compare_openings(scorer: Scorer, fit: Fit, winner: Fit) -> Judgement | None:
    ours, theirs = fit.candidate, winner.candidate
    if _without_numbers(ours.user_header.strip()) not in _without_numbers(ours.shape.opening):
        return _mismatch(f"it does not open the first user turn with {ours.user_header!r}")
    if theirs.preamble and winner.recites_opening and ours.preamble != theirs.preamble:
        return _mismatch(f"the model knows this opening by heart: {theirs.preamble!r}")
    has_system_turn = knows_system_turn(scorer, fit)
    if _system_markers(ours) != _system_markers(theirs):
        if knows_system_turn(scorer, winner):
            cause = f"it does not write a system message as {theirs.name} does, which the model knows"
            return _unsure(cause) if has_system_turn else _mismatch(cause)
        if not has_system_turn and ours.shape.system and ours.shape.system[0].removeprefix(ours.bos).strip():
            return _unsure("the model does not confirm its system markers")
    openings = {candidate.shape.opening.removeprefix(candidate.bos) for candidate in (ours, theirs)}
    # Any text may stand in a system turn that the model knows. Elsewhere, added text changes the format.
    is_default_prompt = ours.shape.default_system_prompt and (has_system_turn or ours.in_card)
    is_plain = ours.shape.opening.removeprefix(ours.bos) == ours.user_header
    if len(openings) > 1 and not (is_default_prompt or is_plain or fit.recites_opening):
        return _unsure(f"the weights do not confirm its opening, {ours.shape.opening[:200]!r}")
    return None


def _system_markers(candidate: Candidate) -> tuple[str, str] | None:
    system = candidate.shape.system
    return system and (system[0].removeprefix(candidate.bos), system[1])


def _without_numbers(text: str) -> str:
    return re.sub(r"\d+", "", text)  # some formats count their rounds
