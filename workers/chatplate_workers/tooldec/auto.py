"""`auto` for a model that does not start calls by itself: it is made to call, and a logistic model keeps or drops that.

`python -m benchmarks.tool_calls fit` regenerates auto_weights.json.
"""

import json
import math
import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from statistics import fmean
from typing import Any

from chatplate.tools.calls import Completion
from chatplate.tools.requests import ToolRequest
from chatplate.tools.shortlist import terms
from chatplate_workers.tooldec.probes import PROBES, TOOLS

NEEDING_A_CALL = [ToolRequest.asking(probe.question, TOOLS) for probe in PROBES[:2]]
NEEDING_NONE = [ToolRequest.asking(question, TOOLS) for question in ("Who invented the telescope?", "Good morning!")]
LEAST_LOG_PROBABILITY = -30


def knows_when_to_call(openings: list[float]) -> bool:
    """Whether the model calls just when needed, by its log-probabilities for NEEDING_A_CALL, then NEEDING_NONE."""
    return min(openings[: len(NEEDING_A_CALL)]) > math.log(1 / 2) > max(openings[len(NEEDING_A_CALL) :])


def call_features(request: ToolRequest, forced: Completion, usual_opening: float) -> dict[str, float]:
    """The features of a forced call. `usual_opening` is subtracted, as the model's general readiness to call."""
    call, (opening, *rest) = forced.tool_calls[0], forced.steps
    tool = next(tool for tool in request.offered if tool.name == call.name)
    question, chat = request.history[-1]["content"], " ".join(one["content"] for one in request.history).lower()
    about = {term for term in terms(f"{tool.name} {tool.description}") if len(term) > 3}
    values = list(_leaves([call.arguments.get(key) for key in tool.parameters.get("required", [])]))
    return {
        "bias": 1,
        "opening": opening.log_probability - usual_opening,
        "call": max(sum(step.log_probability for step in rest), LEAST_LOG_PROBABILITY),
        "shared_words": len(about.intersection(terms(question))) / max(len(about), 1),
        "copied_values": fmean(_share_in(value, chat) for value in values) if values else 1,
    }


def is_needed(features: dict[str, float]) -> bool:
    return sum(_weights()[name] * value for name, value in features.items()) > 0


@cache
def _weights() -> dict[str, float]:
    weights: dict[str, float] = json.loads(files(__package__).joinpath("auto_weights.json").read_bytes())
    return weights


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None and not isinstance(value, bool):
        yield value if isinstance(value, str) else str(value).removesuffix(".0")


def _share_in(value: str, text: str) -> float:
    words, known = re.findall(r"[^\W\d]+|\d+", value.lower()), re.findall(r"\d+", text.replace(",", "") + " " + text)
    return fmean(word in (known if word.isdigit() else text) for word in words) if words else 0
