"""The second road to a format, for models trained on replies alone: its markers bear the imprint of training."""

from collections.abc import Sequence

from chatplate_workers.verify import thresholds
from chatplate_workers.verify.controls import failed_control
from chatplate_workers.verify.fits import Fit
from chatplate_workers.verify.scorer import Scorer

SCREEN_SLACK = 0.8  # one short exchange is noisier than the probes that follow it
SHORTLIST = 12


def imprinted_formats(scorer: Scorer) -> list[Fit]:
    """The candidates with the strongest imprint that no control explains. They may tie."""
    contenders = _contenders(scorer)
    survivors: list[Fit] = []
    passed: dict[tuple[str, str, str], bool] = {}
    for fit in contenders:
        markers = fit.candidate.markers
        if markers not in passed:
            is_in_card = any(other.candidate.in_card for other in contenders if other.candidate.markers == markers)
            margin = thresholds.CARD_MARGIN if is_in_card else thresholds.IMPRINT_MARGIN
            is_outdone = bool(survivors) and survivors[0].imprint > fit.imprint * margin
            passed[markers] = not is_outdone and _beats_controls(scorer, fit, contenders)
        if passed[markers]:
            survivors.append(fit)
    return [fit for fit in scorer.measured if fit in survivors]


def _contenders(scorer: Scorer) -> list[Fit]:
    ending = sorted(
        (fit for fit in scorer.screened if fit.end_of_turn >= 2 * thresholds.END_OF_TURN),
        key=lambda fit: -fit.imprint,
    )
    floor = max(thresholds.IMPRINT, thresholds.IMPRINT_SHARE * ending[0].imprint) if ending else 0.0
    markers = {fit.candidate.markers for fit in ending[:SHORTLIST] if fit.imprint >= SCREEN_SLACK * floor}
    measured = scorer.measure(candidate for candidate in scorer.candidates if candidate.markers in markers)
    strong = {fit.candidate.markers for fit in measured if fit.imprint >= floor}
    contenders = [fit for fit in measured if fit.candidate.markers in strong and _behaves(scorer, fit, measured)]
    return sorted(contenders, key=lambda fit: -fit.imprint)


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


def _beats_controls(scorer: Scorer, fit: Fit, contenders: Sequence[Fit]) -> bool:
    assert scorer.sensor
    # An inherited format needs no controls: the model spells it out. The imprint shows that it is still in use.
    if fit.writes_whole_turn and fit is contenders[0]:
        return True
    alike = [other for other in contenders if other.candidate.markers == fit.candidate.markers]
    is_backed = any(other.candidate.in_card for other in alike)
    # A card lowers the bar only for a format that leads, or nearly.
    is_backed &= fit.imprint * thresholds.CARD_MARGIN >= contenders[0].imprint
    if control := failed_control(scorer.model, scorer.sensor, fit.candidate, is_backed=is_backed):
        for other in alike:
            scorer.objections[other.candidate] = f"A control, {control.text!r}, has as strong an imprint."
    return control is None
