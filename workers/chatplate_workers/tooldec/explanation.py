"""What was found about tools, as the report's fields and in words."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from chatplate.report import ToolCandidate, ToolsVerdict, ToolTrial
from chatplate_workers.tooldec.examiner import Examiner, Tried
from chatplate_workers.tooldec.probes import PROBES
from chatplate_workers.tooldec.signs import tries_to_call
from chatplate_workers.tooldec.trial import Trial
from chatplate_workers.tooldec.whole_templates import WholeTemplate

HOLD_REASON = "The model makes tool calls, and the weights confirmed no template's way of writing them."
_LEADS = {
    ToolsVerdict.VERIFIED: "The model was trained on this template's way of writing tools.",
    ToolsVerdict.MISMATCH: "The model was trained to use tools, but not as this template writes them.",
    ToolsVerdict.NOT_TRAINED: "The model shows no training in tools, though this template writes them.",
    ToolsVerdict.INCONCLUSIVE: "The weights neither confirm nor refute this template's way of writing tools.",
}


def report_fields(
    examiner: Examiner, served: WholeTemplate, notes: Sequence[str], *, replaceable: bool
) -> dict[str, Any]:
    own, baseline = next((one for one in examiner.tried if one.whole is served), None), examiner.baseline
    is_unconfirmed = examiner.is_tool_trained and not (own and own.is_verified)
    reasons = list(_reasons(own, baseline)) if own else []
    if is_unconfirmed and not own:
        reasons.append(_unconfirmed(examiner, replaceable))
    rows = [
        _row(one.whole.template.name, one.trial, one.decision.features["own_syntax"], one)
        for one in sorted(examiner.tried, key=lambda one: (one is not own, -one.odds))
    ]
    rows.append(_row("plain JSON", baseline, fmean(map(examiner.baseline_tester.is_own_call, baseline.free))))
    shown = own.trial if own and own.trial.cases else baseline
    return {
        "tools_verdict": own and own.decision.verdict,
        "tools_confidence": own and round(own.decision.confidence, 4),
        "tools_reasons": [*reasons, *notes],
        "hold_reason": HOLD_REASON if is_unconfirmed and replaceable else None,
        "tool_trial": ToolTrial(
            candidates=rows,
            cases=shown.cases,
            call_format=shown.shape,
            round_trip=max(shown.round_trips, key=lambda one: one.used_result, default=None),
        ),
    }


def _row(name: str, trial: Trial, own_syntax: float, tried: Tried | None = None) -> ToolCandidate:
    return ToolCandidate(
        name=name,
        origin=tried.whole.origin if tried else None,
        probability=round(tried.probability, 4) if tried else None,
        call=trial.written,
        free_call=trial.free[0],
        own_syntax=round(own_syntax, 3),
        removed_probability=round(trial.removed_probability, 3),
        right_calls=round(trial.right_calls, 3),
        used_result=trial.used_result,
    )


def _reasons(tried: Tried, baseline: Trial) -> Iterator[str]:
    trial, features = tried.trial, tried.decision.features

    def count(name: str) -> str:
        return f"{round(features[name] * len(PROBES))} of {len(PROBES)}"

    yield _LEADS[tried.decision.verdict]
    parts = {"the list of tools": trial.lists_tools, "calls": trial.written, "results": trial.writes_result}
    if missing := [part for part, is_written in parts.items() if not is_written]:
        yield f"The template does not write {' or '.join(missing)} in a way that can be read back."
    if trial.written is not None:
        yield (
            f"With no grammar, {count('own_syntax')} replies were calls in its syntax. The grammar removed "
            f"{trial.removed_probability:.0%} of a call's probability, and {count('right_calls')} calls were right."
        )
    if features["other_syntax"]:
        yield f"Under this template it wrote a call in another syntax: {_quoted(trial)}."
    elif features["other_syntax_bare"] > features["own_syntax_unshown"]:
        yield f"Given a bare list of tools, it wrote a call in another syntax: {_quoted(baseline)}."
    if features["rival_margin"] < 0:
        yield "It copies the prompt's example of a call, but is surer of another syntax when shown that."
    if features["replaces_tokens"]:
        yield "Its vocabulary has tokens for tools, and the template writes other delimiters in place of some."
    if trial.used_result is not None:
        yield f"Given a result, its answer {'used' if trial.used_result else 'did not use'} it."


def _unconfirmed(examiner: Examiner, replaceable: bool) -> str:
    example = _quoted(examiner.baseline, *(one.trial for one in examiner.tried))
    outcome = (
        "No whole template was confirmed, so this plain one is served, and it refuses tool calls. "
        "Publish the model's whole template in the registry, and verify again."
    )
    return f"The model makes tool calls, such as {example}. " + (
        outcome if replaceable else "This template writes none."
    )


def _quoted(*trials: Trial) -> str:
    calls = (text for trial in trials for text in trial.free if tries_to_call(text, trial.prompt))
    return repr(next(calls, trials[0].free[0])[:200])
