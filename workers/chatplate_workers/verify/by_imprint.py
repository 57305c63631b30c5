"""The second road to a format, for models trained on replies alone: its markers bear the imprint of training."""

from collections.abc import Sequence

from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.verify import thresholds
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.controls import objection_from_controls
from chatplate_workers.verify.conversations import DECOY_PREAMBLE
from chatplate_workers.verify.fits import Fit
from chatplate_workers.verify.imprint import Imprint, Markup
from chatplate_workers.verify.scorer import Scorer

SCREEN_SLACK = 0.55  # single tokens in one short exchange are a rough guide
SHORTLIST = 12
MEASURED_SHARE = 0.72  # of the lead
_FAINT = "Its imprint does not stand out."


def imprinted_formats(scorer: Scorer) -> list[Fit]:
    """The candidates that explain most of the change in the weights, and that beat their controls. They may tie.

    A format further down never steps in when the leaders fail: then the true one is likely not among them.
    """
    assert scorer.base
    shortlist = _shortlist(scorer)
    scorer.shares = _shares(scorer.base.imprint, scorer.model.vocabulary, shortlist)
    rough = {fit.candidate: scorer.shares.get(fit.candidate, 0) * fit.imprint for fit in scorer.screened}
    lead = max(rough.values(), default=0.0)
    near = {one.markers for one in shortlist if rough[one] >= MEASURED_SHARE * lead}
    measured = scorer.measure(candidate for candidate in shortlist if candidate.markers in near)
    contenders = [fit for fit in measured if _behaves(scorer, fit, measured)]
    contenders.sort(key=lambda fit: -scorer.shares[fit.candidate])
    groups = [
        [fit for fit in contenders if fit.candidate.markers == markers]
        for markers in dict.fromkeys(fit.candidate.markers for fit in contenders)
    ]
    groups.sort(key=lambda alike: -_strength(scorer, alike))
    survivors: list[Fit] = []
    for alike in groups:
        is_outdone = _strength(scorer, alike) * thresholds.NEAR_LEAD < max(_strength(scorer, [fit]) for fit in measured)
        if objection := _FAINT if is_outdone else _objection(scorer, alike, groups[0]):
            scorer.objections |= {fit.candidate: objection for fit in alike}
        else:
            survivors += alike
    return [fit for fit in scorer.measured if fit in survivors]


def _shortlist(scorer: Scorer) -> list[Candidate]:
    ending = [fit for fit in scorer.screened if fit.end_of_turn >= 2 * thresholds.END_OF_TURN]
    ending.sort(key=lambda fit: -fit.imprint)
    floor = SCREEN_SLACK * max([thresholds.IMPRINT, *(fit.imprint for fit in ending[:1])])
    likely = [fit.candidate for fit in ending if fit.imprint >= floor]
    markers = {*list(dict.fromkeys(one.markers for one in likely))[:SHORTLIST]}
    markers |= {one.markers for one in likely if one.is_nominated}
    return [fit.candidate for fit in scorer.screened if fit.candidate.markers in markers]


def _shares(imprint: Imprint, vocabulary: Vocabulary, shortlist: Sequence[Candidate]) -> dict[Candidate, float]:
    """Any text explains a little, so a preamble counts only for what it adds beyond a decoy of its length."""
    worded = {one: (one.markup, *_without_preamble(vocabulary, one)) for one in shortlist if one.preamble}
    markups = [markup for one in shortlist for markup in worded.get(one, [one.markup])]
    overall = {markup: share.overall for markup, share in zip(markups, imprint.shares(markups), strict=True)}
    shares = {one: overall[one.markup] for one in shortlist}
    for candidate, (own, decoy, bare) in worded.items():
        shares[candidate] = min(overall[own], overall[bare] + overall[own] - overall[decoy])
    return shares


def _without_preamble(vocabulary: Vocabulary, candidate: Candidate) -> tuple[Markup, Markup]:
    own, words = candidate.markup, candidate.preamble.strip()
    decoy = vocabulary.decode(vocabulary.encode(DECOY_PREAMBLE)[: len(vocabulary.encode(words)) - 1]) + "."
    return own._replace(opening=own.opening.replace(words, decoy)), candidate.bare_markup


def _strength(scorer: Scorer, alike: Sequence[Fit]) -> float:
    """The share flatters long markers, and the header's own imprint short ones. A true format has both."""
    return max(scorer.shares[fit.candidate] * fit.imprint for fit in alike)


def _objection(scorer: Scorer, alike: Sequence[Fit], leaders: Sequence[Fit]) -> str | None:
    assert scorer.base
    best, is_in_card = alike[0], any(fit.candidate.in_card for fit in alike)
    margin = thresholds.NEAR_LEAD if is_in_card else thresholds.STRENGTH_MARGIN
    trails = _strength(scorer, alike) * margin < _strength(scorer, leaders)
    if trails or max(fit.imprint for fit in alike) < thresholds.IMPRINT:
        return _FAINT
    # An inherited format needs no controls: the model spells it out. The imprint shows that it is still in use.
    if best.writes_whole_turn and alike is leaders:
        return None
    return objection_from_controls(scorer.base.imprint, best.candidate, is_backed=is_in_card)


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
