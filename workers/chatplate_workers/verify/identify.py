"""Weighs the evidence. A format wins only when a road singles it out and nothing vetoes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from chatplate.report import Verdict
from chatplate_workers.verify import by_markers, thresholds
from chatplate_workers.verify.by_imprint import imprinted_formats
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.clues import Progress
from chatplate_workers.verify.fits import Fit
from chatplate_workers.verify.generation import Generation, generate_under
from chatplate_workers.verify.scorer import Scorer
from chatplate_workers.verify.variants import choose_variant

Road = Literal["markers", "imprint"]
_PLAIN_FORMATS = ("alpaca-no-preamble", "guanaco", "tulu")


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    obstacle: str = ""  # why there is no winner
    winner: Fit | None = None
    road: Road = "markers"
    generation: Generation | None = None


def identify(scorer: Scorer, progress: Progress, *, parents_compared: bool) -> Finding:
    is_chat = _ends_turns(scorer)
    group = by_markers.written_formats(scorer)
    # With no base to compare with, a written format may be an old one that a new one has replaced.
    is_settled = any(fit.header >= thresholds.CERTAIN_HEADER for fit in group)
    if scorer.screened and (not is_settled if scorer.base else is_chat):
        progress("Letting the model write out its format", 0.55)
        group += by_markers.dictated_formats(scorer, group)
    group = by_markers.drop_clearly_worse(scorer, group)
    road: Road = "markers" if group else "imprint"
    if scorer.base and (not group or _is_outshone(scorer, group)):
        progress("Reading the imprint of training", 0.62)
        group += [fit for fit in imprinted_formats(scorer) if fit not in group]
    if not group:
        return _nothing_stands_out(scorer, is_chat)

    if len(_marker_sets(group)) > 1:
        backed = _marker_sets([fit for fit in group if fit.candidate.in_card])
        if len(backed) != 1:
            names = {fit.candidate.markers: fit.candidate.name for fit in reversed(group)}
            return _inconclusive(f"The evidence cannot tell these apart: {', '.join(sorted(names.values()))}.")
        group = [fit for fit in group if fit.candidate.markers in backed]
    winner = choose_variant(scorer, group, by_imprint=road == "imprint")
    if winner is None:
        return _inconclusive(f"The turns of {group[0].candidate.name} fit, but its preamble is not the model's.")
    if not scorer.base and (doubt := _doubt_without_base(scorer, winner, group, parents_compared)):
        return _inconclusive(doubt)

    progress(f"Letting the model answer in {winner.candidate.name}", 0.72)
    generation = generate_under(scorer.model, winner.candidate, may_sample=road == "markers")
    if generation.veto:
        scorer.objections[winner.candidate] = f"Vetoed: {generation.veto}."
        obstacle = f"{winner.candidate.name} fits best, but under it {generation.veto}."
        return Finding(Verdict.INCONCLUSIVE, obstacle, generation=generation)
    return Finding(Verdict.VERIFIED, winner=winner, road=road, generation=generation)


def _inconclusive(obstacle: str) -> Finding:
    return Finding(Verdict.INCONCLUSIVE, obstacle)


def _marker_sets(group: Sequence[Fit]) -> set[tuple[str, str, str]]:
    return {fit.candidate.markers for fit in group}


def _ends_turns(scorer: Scorer) -> bool:
    """A chat model ends its turn after a reply under many formats, and a base model under none."""
    by_ending = sorted(scorer.screened, key=lambda fit: -fit.end_of_turn)
    with_token = [fit.candidate for fit in by_ending if fit.candidate.stop.token_id is not None]
    as_text = [
        fit.candidate for fit in by_ending if fit.candidate.stop.is_artificial and fit.candidate not in with_token
    ]
    for group, level in (
        (with_token[:1], thresholds.CHAT_END_OF_TURN),
        (with_token[1:3], thresholds.CHAT_END_OF_TURN),
        (as_text[:2], thresholds.CHAT_END_OF_TURN_AS_TEXT),
    ):
        if any(fit.end_of_turn >= level for fit in scorer.measure(group)):
            return True
    # Its stop may be a token of its own, which no candidate writes.
    likeliest = max(scorer.screened, key=lambda fit: fit.any_stop, default=None)
    measured = scorer.measure([likeliest.candidate] if likeliest else [])
    return any(fit.any_stop >= thresholds.CHAT_END_OF_TURN for fit in measured)


def _is_outshone(scorer: Scorer, written: Sequence[Fit]) -> bool:
    """A base that is really the grandparent makes an inherited format look learned."""
    strongest = max(fit.imprint for fit in scorer.screened)
    return strongest >= thresholds.OUTSHONE * max(fit.imprint for fit in written)


def _nothing_stands_out(scorer: Scorer, is_chat: bool) -> Finding:
    if not scorer.screened:
        return _inconclusive("No candidate's prompt could be run on this model.")
    if not is_chat and (taught := _taught_without_a_stop(scorer)):
        return _inconclusive(
            f"It was trained towards ending its turn with {taught.stop.text!r}, but seldom does. That is usual when "
            "the stop is new to the model and was trained too little."
        )
    if not is_chat:
        return Finding(Verdict.NOT_CHAT, "This is a base model: it does not end its turn after a reply.")
    if scorer.base:
        return _inconclusive("This is a chat model, but no format stands out from the others and its controls.")
    return _inconclusive(
        "This is a chat model, but it predicts no format's markers well enough, as is usual after training on "
        "replies alone. A comparison with its base model (--base, or base_model in the card) may settle it."
    )


def _taught_without_a_stop(scorer: Scorer) -> Candidate | None:
    for fit in sorted(scorer.measured if scorer.base else [], key=lambda fit: -fit.end_of_turn):
        if fit.candidate.stop.is_artificial and fit.end_of_turn >= thresholds.TAUGHT_END_OF_TURN:
            before = scorer.on_base(fit.candidate)
            if before is None or fit.end_of_turn >= before.end_of_turn + thresholds.CLEAR_MARGIN:
                return fit.candidate
    return None


def _doubt_without_base(scorer: Scorer, winner: Fit, group: Sequence[Fit], parents_compared: bool) -> str | None:
    """A chat model that was tuned again in a new format still writes its old one. Only its base can tell."""
    if any(fit.candidate.in_card for fit in group):
        return None
    name = winner.candidate.name
    for fit in scorer.measured:
        if fit.candidate.in_card and fit.end_of_turn >= thresholds.IMPRINT_END_OF_TURN:
            return (
                f"The model writes {name}, but its card describes {fit.candidate.name}, in which it also ends its "
                "turn. A comparison with its base model (--base) can tell which it was trained on last."
            )
    if not parents_compared and any(fit.candidate.origin == "parent" for fit in group):
        return (
            f"The model writes its parent's format ({name}), but may have been tuned in another since. Their "
            "weights could not be compared, and the card does not describe the format."
        )
    if not parents_compared and (other := _surer_ending(scorer, group)):
        return (
            f"The model writes {name}, but ends its turn more surely under {other.candidate.name}, as after further "
            "training on replies in another format. A comparison with its base model (--base) can tell."
        )
    return None


def _surer_ending(scorer: Scorer, group: Sequence[Fit]) -> Fit | None:
    """Such training sharpens the ending in any plain format, so a few stand for all."""
    own = max(fit.end_of_turn for fit in group)
    bar = max(thresholds.RETUNED_END_OF_TURN, own * thresholds.RETUNED_RATIO, own + thresholds.RETUNED_MARGIN)
    headers = {fit.candidate.shape.header.strip() for fit in group}
    plain = [one for one in scorer.candidates if one.name.removesuffix("-bos") in _PLAIN_FORMATS]
    rivals = scorer.measure(one for one in plain if one.shape.header.strip() not in headers) if bar < 0 else []
    return next((fit for fit in rivals if fit.end_of_turn > bar), None)
