"""Tries other words for the roles in a format, to find the ones that explain most of the weight delta."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from chatplate_workers.verify.delta import WeightDelta
from chatplate_workers.verify.edits import reword
from chatplate_workers.verify.layout import Delimiters
from chatplate_workers.verify.variance import Variance, screen_variances

CONTROL_WORDS = ("Garden", "Seven", "Window", "Paper", "Winter", "Bridge", "Silver")  # no format's roles
PROPOSED_TOKENS, JOINED_TOKENS = 16, 6
CHANCE_MARGIN = 2  # a wrong token shares a little with the true one in its place


def chance_level(delta: WeightDelta, delimiters: Delimiters) -> float:
    """The variance that a wrong word's token explains, in a format like this one."""
    controls = [
        _with_word(_with_word(delimiters, "user", user), "assistant", assistant)
        for user, assistant in zip(CONTROL_WORDS, [*CONTROL_WORDS[1:], CONTROL_WORDS[0]], strict=True)
    ]
    words = [word for one in screen_variances(delta, controls) for word in (one.user_word, one.assistant_word)]
    return median([word for word in words if word > 0] or [1])


def trained_texts(delta: WeightDelta) -> list[str]:
    """The tokens that training singled out, the clearest first."""
    top = delta.token_scores.topk(2 * PROPOSED_TOKENS)
    return [delta.model.vocabulary.decode([token]) for token in top.indices[top.values > 0].tolist()]


def trained_words(delta: WeightDelta, delimiters: Delimiters) -> dict[str, str]:
    """For each role, the best word other than its own, of one trained token or several."""
    known, texts = (delimiters.user + delimiters.header).lower(), map(str.strip, trained_texts(delta))
    pieces = [text for text in dict.fromkeys(texts) if text.isalpha() and (len(text) < 3 or text.lower() not in known)]
    return {
        role: _best_word(delta, delimiters, role, pieces[:PROPOSED_TOKENS]) for role in ("user", "assistant") if pieces
    }


def _best_word(delta: WeightDelta, delimiters: Delimiters, role: str, pieces: Sequence[str]) -> str:
    tried: dict[str, Variance] = {}

    def try_out(words: Sequence[str]) -> None:
        variances = screen_variances(delta, [_with_word(delimiters, role, one) for one in words])
        tried.update(zip(words, variances, strict=True))

    try_out(pieces)
    chance = CHANCE_MARGIN * median(getattr(one, f"{role}_word") for one in tried.values())
    best, *others = sorted(pieces, key=lambda word: -tried[word].excess(chance))[:JOINED_TOKENS]
    while others:
        try_out([word for piece in others for word in (best + piece, piece + best)])
        if (longer := max(tried, key=lambda word: tried[word].excess(chance))) == best:
            break
        best, others = longer, [piece for piece in others if piece not in longer]
    return best


def _with_word(delimiters: Delimiters, role: str, word: str) -> Delimiters:
    if role == "user":
        return replace(delimiters, first_user=reword(delimiters.first_user, word, keep_case=False))
    return replace(delimiters, header=reword(delimiters.header, word, keep_case=False))
