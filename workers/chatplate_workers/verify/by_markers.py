"""The first road to a format: the model itself predicts the markers, because its loss covered them."""

from collections.abc import Sequence

from chatplate_workers.verify import candidates, thresholds
from chatplate_workers.verify.dictation import dictate
from chatplate_workers.verify.fits import Fit
from chatplate_workers.verify.scorer import Scorer

SCREEN_SLACK = 1.5  # one short exchange is noisier than the probes that follow it
SHORTLIST = 10


def written_formats(scorer: Scorer) -> list[Fit]:
    """The known candidates that the model writes."""
    likely = [fit for fit in scorer.screened if fit.header_is_likely(slack=SCREEN_SLACK + _allowance(scorer))]
    likely.sort(key=lambda fit: -fit.score)
    nominated = [candidate for candidate in scorer.candidates if candidate.is_nominated]
    measured = scorer.measure([*nominated[:SHORTLIST], *(fit.candidate for fit in likely[:SHORTLIST])])
    return [fit for fit in measured if _is_written(scorer, fit)]


def dictated_formats(scorer: Scorer, written: Sequence[Fit]) -> list[Fit]:
    """What the model writes beyond those."""
    closest = max(scorer.screened, key=lambda fit: fit.imprint if scorer.base else fit.score)
    readiest_to_stop = max(scorer.screened, key=lambda fit: fit.any_stop)
    seeds = [] if written else list(dict.fromkeys([closest.candidate, readiest_to_stop.candidate]))
    found = candidates.distinct(
        candidates.from_format(chat_format, "dictated", scorer.model.vocabulary)
        for chat_format in dictate(scorer.model, seeds)
    )
    headers = {fit.candidate.shape.header for fit in written}
    known = {(fit.candidate.shape.header, fit.candidate.shape.between) for fit in scorer.measured}
    new = [
        one for one in found if one.shape.header not in headers and (one.shape.header, one.shape.between) not in known
    ]
    return [fit for fit in scorer.measure(new) if _is_written(scorer, fit)]


def drop_clearly_worse(scorer: Scorer, written: Sequence[Fit]) -> list[Fit]:
    """With no base, only formats with one header are compared: of two others, the fainter may be the newer."""

    def best(header: str) -> float:
        return max(fit.score for fit in written if scorer.base or fit.candidate.shape.header == header)

    kept = [fit for fit in written if fit.score > best(fit.candidate.shape.header) - thresholds.CLEAR_MARGIN]
    strongest = max((fit.imprint for fit in kept), default=0.0)
    markers = {fit.candidate.markers for fit in kept if fit.imprint * thresholds.WRITTEN_IMPRINT_MARGIN >= strongest}
    kept = [fit for fit in kept if fit.candidate.markers in markers]
    return [fit for fit in kept if not any(_is_part_of(fit, other) for other in kept)]


def _is_part_of(fit: Fit, other: Fit) -> bool:
    """A weak model may skip a marker. One that it was never taught, it would not write as readily."""
    short, long = (one.candidate.shape.header.strip() for one in (fit, other))
    is_same_otherwise = fit.candidate.user_header == other.candidate.user_header
    return is_same_otherwise and short != long and long.endswith(short) and other.header > fit.header - 1


def _allowance(scorer: Scorer) -> float:
    return thresholds.WEAK_MODEL_ALLOWANCE if scorer.base else 0.0


def _is_written(scorer: Scorer, fit: Fit) -> bool:
    is_contradicted = fit.wants_in_header or fit.wants_before_reply or fit.wants_in_next_turn
    if is_contradicted or not fit.ends_turn or not fit.header_is_likely(slack=_allowance(scorer)):
        return False
    # A weak model is unsure even of its own markers. Then their gain and their imprint must both be plain.
    if not fit.writes_header and (fit.imprint < thresholds.IMPRINT or scorer.gain(fit) < 2 * thresholds.LEARNED):
        return False
    objection = _objection(scorer, fit)
    if objection:
        scorer.objections[fit.candidate] = objection
    return not objection


def _objection(scorer: Scorer, fit: Fit) -> str | None:
    candidate = fit.candidate
    is_learned = bool(scorer.base) and scorer.gain(fit) >= thresholds.LEARNED
    if scorer.base and not is_learned:
        return "The base model predicts its markers as well, so they may only be inherited."
    if scorer.base and candidate.origin == "dictated" and fit.imprint < thresholds.DICTATED_IMPRINT:
        return "Its markers bear no imprint of training, so it may be a blend of two formats."
    if not (candidate.stop.is_artificial or is_learned or candidate.in_card):
        return "Its markers are ordinary text, which a base model can predict too."
    # Pretraining can teach a well-known header, but not what follows a stop token.
    is_vouched_for = (is_learned or candidate.in_card) and (fit.opening is None or fit.recites_opening)
    if not (fit.writes_next_turn or is_vouched_for):
        return "The model does not predict how a user's turn opens in it."
    return None
