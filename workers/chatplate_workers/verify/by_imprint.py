"""The second road to a format, for models trained on replies alone: its markers bear the imprint of training."""

from collections.abc import Sequence

from chatplate_workers.verify import thresholds
from chatplate_workers.verify.controls import objection_from_controls
from chatplate_workers.verify.fits import Fit
from chatplate_workers.verify.scorer import Scorer

SCREEN_SLACK = 0.75  # one short exchange is noisier than the probes that follow it
SHORTLIST = 12


def imprinted_formats(scorer: Scorer) -> list[Fit]:
    """The candidates that lead by imprint, or nearly, and that no control explains. They may tie.

    A format further down never steps in when the leaders fail: then the true one is likely not among them.
    """
    assert scorer.sensor
    contenders = _contenders(scorer)
    survivors: list[Fit] = []
    for markers in dict.fromkeys(fit.candidate.markers for fit in contenders):
        alike = [fit for fit in contenders if fit.candidate.markers == markers]
        best, is_in_card = alike[0], any(fit.candidate.in_card for fit in alike)
        margin = thresholds.NEAR_LEAD if is_in_card else thresholds.IMPRINT_MARGIN
        trails_leader = _leader(scorer, best, contenders).imprint > best.imprint * thresholds.NEAR_LEAD
        trails_survivor = any(fit.imprint > best.imprint * margin for fit in survivors)
        if best.imprint < thresholds.IMPRINT or trails_leader or trails_survivor:
            scorer.objections |= {fit.candidate: "Its imprint does not stand out." for fit in alike}
            continue
        # An inherited format needs no controls: the model spells it out. The imprint shows that it is still in use.
        if best.writes_whole_turn and best is contenders[0]:
            survivors += alike
        elif objection := objection_from_controls(scorer.model, scorer.sensor, best.candidate, is_backed=is_in_card):
            scorer.objections |= {fit.candidate: objection for fit in alike}
        else:
            survivors += alike
    return [fit for fit in scorer.measured if fit in survivors]


def _leader(scorer: Scorer, fit: Fit, others: Sequence[Fit]) -> Fit:
    """Training on several turns leaves an imprint on whatever follows EOS, so headers that hold it are flattered."""

    def holds_eos(one: Fit) -> bool:
        return scorer.model.vocabulary.special_tokens.get("eos_token", "\0") in one.candidate.shape.header

    return max((other for other in others if holds_eos(fit) or not holds_eos(other)), key=lambda other: other.imprint)


def _contenders(scorer: Scorer) -> list[Fit]:
    """The strongest first."""
    ending = [fit for fit in scorer.screened if fit.end_of_turn >= 2 * thresholds.END_OF_TURN]
    likely = [
        fit
        for fit in sorted(ending, key=lambda fit: -fit.imprint)
        if fit.imprint >= SCREEN_SLACK * max(thresholds.IMPRINT, _leader(scorer, fit, ending).imprint)
    ]
    markers = {fit.candidate.markers for fit in likely[:SHORTLIST]}
    measured = scorer.measure(candidate for candidate in scorer.candidates if candidate.markers in markers)
    return sorted((fit for fit in measured if _behaves(scorer, fit, measured)), key=lambda fit: -fit.imprint)


def _behaves(scorer: Scorer, fit: Fit, others: Sequence[Fit]) -> bool:
    """Replies were in the loss, so how they start and end must agree with the format."""
    candidate = fit.candidate
    same_prompt = [other for other in others if other.candidate.markers[:2] == candidate.markers[:2]]
    best_ending = max(same_prompt, key=lambda other: other.end_of_turn)
    ends_otherwise = best_ending.candidate.markers != candidate.markers
    if fit.end_of_turn < thresholds.IMPRINT_END_OF_TURN or (
        ends_otherwise and fit.end_of_turn < best_ending.end_of_turn - thresholds.END_OF_TURN_MARGIN
    ):
        scorer.objections[candidate] = f"The model does not end its turn with {candidate.markers[2]!r}."
        return False
    return not fit.wants_before_reply
