"""The few numbers on which the verdict about one template's tools rests."""

from collections.abc import Sequence
from statistics import fmean

from chatplate.chat.formats import DELIMITER
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.tooldec.signs import ABOUT_TOOLS, tool_tokens, tries_to_call
from chatplate_workers.tooldec.trial import Tester, Trial

Features = dict[str, float]
LEAST_KEPT = -12  # nats; below this, a call is simply not the model's


def baseline_features(baseline: Trial) -> Features:
    """The features for a template that writes no tools, under which every call is in another syntax."""
    calls = fmean(tries_to_call(text, baseline.prompt) for text in baseline.free)
    return {"bias": 1, "other_syntax": calls, "other_syntax_bare": calls}


def template_features(tester: Tester, baseline: Trial, vocabulary: Vocabulary) -> Features:
    """A template's features. `bare` ones come from the baseline's prompt, which has no example call to copy."""
    trial, tokens = tester.trial, tool_tokens(vocabulary)
    told, bare = ([tester.syntax_of(text, one.prompt) for text in one.free] for one in (trial, baseline))
    # It costs forward passes, so it is measured only where no whole call has told training from copying.
    margin = tester.rival_margin() if tester.shows_syntax and "own" in told and "own" not in bare else 0
    written = trial.prompt + trial.after_result
    has_own_delimiters = any(ABOUT_TOOLS.search(delimiter) for delimiter in set(DELIMITER.findall(written)) - tokens)
    uses_tokens = any(token in text for token in tokens for text in [*baseline.free, *trial.free])

    def rate(syntaxes: Sequence[str | None], *kinds: str) -> float:
        return fmean(one in kinds for one in syntaxes)

    return {
        "bias": 1,
        "own_syntax": rate(told, "own"),
        "own_syntax_unshown": max(rate(told, "own") * (not tester.shows_syntax), rate(bare, "own", "opened")),
        "rival_margin": min(margin, 0) if "opened" in bare else margin,  # that delimiter is counted above
        "other_syntax": rate(told, "other"),
        "other_syntax_bare": rate(bare, "other"),
        "kept_probability": 1 - trial.removed_probability,
        "kept_log_probability": fmean(1 - max(one, LEAST_KEPT) / LEAST_KEPT for one in trial.kept or [LEAST_KEPT]),
        "right_calls": trial.right_calls,
        "used_result": bool(trial.used_result),
        "drops_part": trial.written is not None and not trial.is_whole,
        # The model writes its vocabulary's tool tokens, and the template has text in place of some of them.
        "replaces_tokens": uses_tokens and has_own_delimiters and any(token not in written for token in tokens),
    }
