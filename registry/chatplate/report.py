"""The result of a verification: what `infer --json` prints, the store keeps and the API serves."""

from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel

from chatplate.chat.template import Template

Subject = Literal["inferred", "shipped", "given"]
Origin = Literal["given", "shipped", "parent", "catalogue", "registry", "card", "dictated"]


class Verdict(StrEnum):
    VERIFIED = "verified"
    MISMATCH = "mismatch"
    INCONCLUSIVE = "inconclusive"
    NOT_CHAT = "not_chat"
    HAS_TEMPLATE = "has_template"
    UNSUPPORTED = "unsupported"


class CandidateResult(BaseModel):
    """Scores are log-probabilities in nats, averaged over the conversations scored."""

    name: str
    origin: Origin
    aliases: list[str] = []  # other templates that render a plain chat alike
    conversations: int = 0  # how many it was scored on: 1 if it was pruned, and 0 if it is untested
    score: float | None = None  # of the markers before a reply
    end_of_turn: float | None = None
    imprint: float | None = None  # with a base model: a multiple of the imprint on ordinary text
    share: float | None = None  # and how much of the change in the weights its markers explain together
    objection: str | None = None  # why it is ruled out; None when nothing speaks against it


class Sample(BaseModel):
    prompt: str
    reply: str
    stopped: bool


class TrialCase(BaseModel):
    question: str
    unconstrained: str
    unconstrained_valid: bool
    constrained: str
    constrained_valid: bool
    expected_call: dict[str, Any] | None = None  # known only for the built-in tools
    unconstrained_right: bool | None = None
    constrained_right: bool | None = None


class ToolTrial(BaseModel):
    """How the model does with tools. It never bears on the verdict: a grammar makes any call valid."""

    cases: list[TrialCase] = []
    skipped: str | None = None

    def summary(self) -> str:
        if self.skipped:
            return f"Not run. {self.skipped}"
        count = len(self.cases)
        free = sum(case.unconstrained_valid for case in self.cases)
        guided = sum(case.constrained_valid for case in self.cases)
        text = f"Valid calls: {free} of {count} unconstrained, {guided} of {count} with ToolDec."
        if all(case.expected_call for case in self.cases):
            free = sum(bool(case.unconstrained_right) for case in self.cases)
            guided = sum(bool(case.constrained_right) for case in self.cases)
            text += f" Right tool and arguments: {free} unconstrained, {guided} with ToolDec."
        return text


class Report(BaseModel):
    model: str
    revision: str | None = None
    base_model: str | None = None  # the one that its weights were compared with
    verdict: Verdict
    subject: Subject = "inferred"  # where the template under test came from
    template: Template | None = None  # only with `verified` and `has_template`
    template_origin: Origin | None = None
    stop_tokens: list[str] = []
    unconfigured_stop_tokens: list[str] = []  # those that the generation config does not stop at
    reasons: list[str]
    undetermined: list[str] = []
    candidates: list[CandidateResult] = []
    samples: list[Sample] = []
    tool_trial: ToolTrial | None = None
    verifier_version: int
    device: str | None = None

    def warnings(self) -> list[str]:
        """What the owner should change beyond the template."""
        return [
            f"generation_config.json does not stop at {token}, so generation will run past the end of a reply. "
            "Add it to eos_token_id, or to stop_strings if it is not one token."
            for token in self.unconfigured_stop_tokens
        ]
