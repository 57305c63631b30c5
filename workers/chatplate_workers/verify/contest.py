"""The leading format and its closest rival, token by token. It only reads the scorer, so it cannot sway a verdict."""

from typing import Literal

from chatplate.errors import TemplateError, UnsupportedModelError
from chatplate.report import Contest, Reading, ReadToken, Verdict
from chatplate_workers.runtime.model import LanguageModel, Prediction, Query
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.verify import conversations
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.fits import Fit
from chatplate_workers.verify.identify import Finding
from chatplate_workers.verify.layout import Layout, lay_out
from chatplate_workers.verify.scorer import Scorer

MAX_OPENING_TOKENS = 60  # a default system prompt can run to thousands
Measure = Literal["score", "imprint", "share"]


def rivals_of(scorer: Scorer, candidate: Candidate) -> list[Fit]:
    """Those with other headers."""
    return [fit for fit in _fits(scorer) if fit.candidate.markers[:2] != candidate.markers[:2]]


def read_contest(scorer: Scorer, finding: Finding, winner: Fit | None, refuted: Candidate | None) -> Contest | None:
    fits = _fits(scorer)
    if finding.verdict == Verdict.NOT_CHAT or not fits:
        return None
    measure = _measure(scorer, finding, winner)

    def strength(fit: Fit) -> float:
        values = {"score": fit.header, "imprint": fit.imprint, "share": scorer.shares.get(fit.candidate, 0.0)}
        return values[measure]

    leader = winner or max(fits, key=strength)
    rivals = rivals_of(scorer, leader.candidate)
    tested = [fit for fit in fits if fit.candidate is refuted and refuted is not leader.candidate]
    rival = max(tested or rivals, key=strength, default=None)
    first, second = (_read(scorer.model, fit.candidate, strength(fit)) if fit else None for fit in (leader, rival))
    variants = [fit.candidate.name for fit in fits if fit not in (*rivals, leader, rival)]
    return Contest(measure=measure, variants=variants, leader=first, rival=second) if first else None


def _fits(scorer: Scorer) -> list[Fit]:
    """Each candidate's fullest."""
    return list({fit.candidate: fit for fit in (*scorer.screened, *scorer.measured)}.values())


def _measure(scorer: Scorer, finding: Finding, winner: Fit | None) -> Measure:
    writes_markers = finding.road == "markers" if winner else any(fit.writes_header for fit in scorer.measured)
    if writes_markers or not scorer.base:
        return "score"
    return "share" if scorer.shares and (winner is None or winner.candidate in scorer.shares) else "imprint"


def _read(model: LanguageModel, candidate: Candidate, strength: float) -> Reading | None:
    try:
        layout = lay_out(model.vocabulary, candidate.template.source, conversations.chat(*conversations.PROBES[0]))
    except TemplateError:
        return None
    # The second header is left off: any model can copy it from the first.
    opening, header, between, last_header = layout.gaps
    ids = layout.ids[: last_header.start]
    if not model.can_read(ids):
        return None
    try:
        [prediction] = model.predict([Query(ids, [*header, *between])])
    except UnsupportedModelError:  # a prompt that the verdict never needed must not overturn it
        return None
    start = max(len(opening) - MAX_OPENING_TOKENS, 0)
    tokens = [_token(model.vocabulary, layout, prediction, position) for position in range(start, len(ids))]
    return Reading(
        candidate=candidate.name,
        origin=candidate.origin,
        strength=round(strength, 2),
        skipped_tokens=start,
        tokens=tokens,
    )


def _token(vocabulary: Vocabulary, layout: Layout, prediction: Prediction, position: int) -> ReadToken:
    token, before = layout.ids[position], layout.ids[:position]
    text = vocabulary.decode_after(before, [token])
    if not any(position in gap for gap in layout.gaps):
        return ReadToken(text=text, kind="message")
    read = ReadToken(text=text, kind="control" if token in vocabulary.control_ids else "marker")
    if position in prediction.log_probs:
        favourite = next(iter(prediction.favourites[position]))
        read.surprise = round(abs(prediction.log_probs[position]), 3)
        read.expected = None if favourite == token else vocabulary.decode_after(before, [favourite])
    return read
