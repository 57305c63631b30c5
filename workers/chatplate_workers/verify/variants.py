"""Chooses among templates with the same turns, which differ in preamble, separator or system turn."""

from collections.abc import Sequence

from chatplate_workers.verify import thresholds
from chatplate_workers.verify.fits import Fit, system_turn_score
from chatplate_workers.verify.scorer import Scorer


def choose_variant(scorer: Scorer, group: Sequence[Fit], *, by_imprint: bool) -> Fit | None:
    """None when each adds a preamble that nothing vouches for: we invent no default system prompt."""
    best = max(group, key=lambda fit: fit.next_turn)
    if best.writes_next_turn:
        group = [fit for fit in group if fit.next_turn > best.next_turn - thresholds.CLEAR_MARGIN]
    # The template under test is judged against the winner, so it wins only when it stands alone.
    known = [fit for fit in group if fit.candidate.origin not in ("given", "shipped")]
    if not known:
        return group[0]
    bare = [fit for fit in known if not fit.candidate.preamble]
    worded = [fit for fit in known if fit.candidate.preamble]
    recited = [fit for fit in worded if fit.recites_opening]
    in_card = [fit for fit in known if fit.candidate.in_card]
    options = (
        sorted(recited, key=lambda fit: -len(fit.candidate.preamble))[:1]
        or [fit for fit in known if fit.candidate.origin == "parent"]
        or (_imprinted_preambles(scorer, in_card or known) if by_imprint else [])
        or [fit for fit in in_card if fit in bare]
        or in_card
        or bare
    )
    return _by_system_turn(scorer, options) if options else None


def _imprinted_preambles(scorer: Scorer, group: Sequence[Fit]) -> list[Fit]:
    """A preamble that training saw in every example explains its own part of the change in the weights."""

    def share(fit: Fit) -> float:
        return scorer.shares.get(fit.candidate, 0.0)

    plain = max((share(fit) for fit in group if not fit.candidate.preamble), default=0.0)
    worded = [fit for fit in group if fit.candidate.preamble and fit.candidate.origin == "catalogue"]
    strong = [fit for fit in worded if plain and share(fit) >= thresholds.PREAMBLE_SHARE * plain]
    return sorted(strong, key=share)[-1:]


def knows_system_turn(scorer: Scorer, fit: Fit) -> bool:
    """Whether the model predicts markers that only a system turn has."""
    system = fit.candidate.shape.system
    if system is None or not system[0].removeprefix(fit.candidate.bos).strip():
        return False
    score = system_turn_score(scorer.model, fit.candidate)
    return score is not None and score >= thresholds.SYSTEM_TURN


def _by_system_turn(scorer: Scorer, options: Sequence[Fit]) -> Fit:
    if len({fit.candidate.shape.system for fit in options}) > 1:
        return next((fit for fit in options if knows_system_turn(scorer, fit)), options[0])
    return options[0]
