"""The leading format and its closest rival, token by token. It illustrates a verdict, and has no part in it."""

from chatplate.report import Comparison, ScoredConversation, ScoredToken, Verdict
from chatplate_workers.runtime.model import LanguageModel, Query
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.conversations import PROBES
from chatplate_workers.verify.layout import lay_out
from chatplate_workers.verify.verdict import Conclusion, Verifier

MAX_OPENING_TOKENS = 60  # a preamble can run to thousands


def compare(
    model: LanguageModel,
    verifier: Verifier,
    conclusion: Conclusion,
    tested: Candidate | None,
    representative: Candidate | None,
) -> Comparison | None:
    """Scores the leading format and a rival, token by token. After a `mismatch`, the rival is the tested template."""
    if conclusion.verdict == Verdict.NOT_CHAT or not (ranked := verifier.ranked):
        return None
    leader = representative if representative and conclusion.verified else ranked[0]
    rival = verifier.rival_of(leader, is_verified=conclusion.verified is not None)
    first = _score(model, conclusion.verified or leader, verifier.probabilities[leader])
    second = rival and _score(model, rival, verifier.probabilities[rival])
    if tested and representative and conclusion.verdict == Verdict.MISMATCH and representative in ranked[1:]:
        second = _score(model, tested, verifier.probabilities[representative])
    return Comparison(measure="probability", leader=first, rival=second)


def _score(model: LanguageModel, candidate: Candidate, probability: float) -> ScoredConversation:
    vocabulary = model.vocabulary
    layout = lay_out(vocabulary, candidate.delimiters, PROBES[0])
    # The second header is left off: any model can copy it from the first.
    ids = layout.ids[: min(layout.positions("header", turn=1), default=None)]
    scored = [*layout.positions("header", "closing", turn=0), *layout.positions("user", turn=1)]
    [prediction] = model.predict([Query(ids, scored)])
    start, tokens = max(layout.parts.index("question") - MAX_OPENING_TOKENS, 0), []
    for at in range(start, len(ids)):
        token = ScoredToken(text=vocabulary.decode_after(ids[:at], [ids[at]]), kind="message")
        if layout.parts[at] not in ("question", "reply"):
            token.kind = "control" if ids[at] in vocabulary.control_ids else "marker"
        if at in scored:
            likeliest = next(iter(prediction.top_tokens[at]))
            token.surprise = round(abs(prediction.log_probs[at]), 3)
            token.expected = None if likeliest == ids[at] else vocabulary.decode_after(ids[:at], [likeliest])
        tokens.append(token)
    name, origin = candidate.name, candidate.origin
    return ScoredConversation(
        candidate=name, origin=origin, strength=round(probability, 4), skipped_tokens=start, tokens=tokens
    )
