"""The result of a verification: what `infer --json` prints, the store keeps and the API serves."""

from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel

from chatplate.chat.template import Template
from chatplate.packaging import Packaging

VERIFIER_VERSION = 9  # raise it with any change that can alter a verdict: scans then queue older verdicts again

Subject = Literal["inferred", "shipped", "given"]
Origin = Literal["given", "shipped", "parent", "catalogue", "registry", "reference", "card", "dictated", "edited"]


class Verdict(StrEnum):
    VERIFIED = "verified"
    MISMATCH = "mismatch"
    INCONCLUSIVE = "inconclusive"
    NOT_CHAT = "not_chat"
    HAS_TEMPLATE = "has_template"
    UNSUPPORTED = "unsupported"


class ToolsVerdict(StrEnum):
    VERIFIED = "verified"
    MISMATCH = "mismatch"
    NOT_TRAINED = "not_trained"
    INCONCLUSIVE = "inconclusive"


class TemplateCredit(BaseModel):
    """Where a template was fetched from, and on what terms."""

    author: str
    licence: str | None = None
    provenance: str  # REPOSITORY@COMMIT:FILE


class CandidateResult(BaseModel):
    """Scores are log-probabilities in nats, averaged over the conversations scored."""

    name: str
    origin: Origin
    aliases: list[str] = []  # other templates that render a plain chat alike
    probability: float | None = None  # that the model was trained on it; None if it was pruned or is untested
    conversations: int = 0  # how many it was scored on: 1 if it was pruned, and 0 if it is untested
    score: float | None = None  # of the delimiters before a reply
    end_of_turn: float | None = None
    alignment: float | None = None  # with a base model: the gradient alignment, a cosine times 100
    mutual_information: float | None = None  # between the user's message and the reply's first token, in nats
    imprint: float | None = None  # this and `share` are only in stored reports of verifiers 1 to 3
    share: float | None = None
    objection: str | None = None  # why it is ruled out; None when nothing speaks against it


class ScoredToken(BaseModel):
    text: str
    kind: Literal["message", "marker", "control"]  # a control token is a delimiter that was added to the vocabulary
    surprise: float | None = None  # in nats; only for the delimiters between messages
    expected: str | None = None  # the model's own first choice, where that is another token


class ScoredConversation(BaseModel):
    """One short conversation in a candidate's format, with the model's surprise at each delimiter."""

    candidate: str
    origin: Origin
    strength: float  # by the comparison's measure
    skipped_tokens: int = 0  # left off the start of a long opening
    tokens: list[ScoredToken]


class Comparison(BaseModel):
    """The leading format and its closest rival. It illustrates the verdict, and has no part in reaching it."""

    measure: Literal["probability", "score", "imprint", "share"]  # the candidates' field that sets them apart
    variants: list[str] = []  # the candidates that have the leader's own delimiters, and so are no rivals
    leader: ScoredConversation
    rival: ScoredConversation | None = None  # after a `mismatch`, the template under test


class Sample(BaseModel):
    prompt: str
    reply: str
    stopped: bool
    template: str | None = None  # the candidate that wrote the prompt; None in older reports


class TrialCase(BaseModel):
    question: str
    unconstrained: str
    unconstrained_valid: bool
    constrained: str
    constrained_valid: bool
    expected_call: dict[str, Any] | None = None  # known only for the built-in tools
    unconstrained_right: bool | None = None
    constrained_right: bool | None = None
    removed_probability: float | None = None  # what the grammar took from the model, as a mean over the tokens


class RoundTrip(BaseModel):
    question: str
    call: str
    result: str
    answer: str
    used_result: bool


class ToolCandidate(BaseModel):
    """How the model does with tools under one template. The rates are from 0 to 1."""

    name: str
    origin: Origin | None = None  # None for the baseline: a bare list of tools, and plain JSON calls
    probability: float | None = None  # that the model was trained on its way of writing tools
    call: str | None = None  # an example, as the template writes it
    free_call: str = ""  # what the model wrote for the same question, with no grammar
    own_syntax: float  # free replies that are calls in the template's syntax
    removed_probability: float  # of a whole call, by the grammar
    right_calls: float  # with the grammar
    used_result: bool | None = None  # None when it was not tried


class ToolTrial(BaseModel):
    """The evidence for `tools_verdict`."""

    candidates: list[ToolCandidate] = []  # the likeliest first
    cases: list[TrialCase] = []
    call_format: str | None = None  # the shape of the template's own calls; None where plain JSON was asked for
    round_trip: RoundTrip | None = None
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
        if removed := [case.removed_probability for case in self.cases if case.removed_probability is not None]:
            text += f" The grammar removed {sum(removed) / len(removed):.0%} of a token's probability on average."
        if self.round_trip:
            text += f" Given a result, its answer {'used' if self.round_trip.used_result else 'did not use'} it."
        return text


class BosRule(BaseModel):
    """When the template writes BOS, tokenize its text with add_special_tokens=False."""

    token: str | None
    written_by_template: bool
    added_by_tokenizer: bool


class Report(BaseModel):
    model: str
    revision: str | None = None
    gguf_file: str | None = None  # the GGUF file whose weights were run
    packaging: Packaging = Packaging()  # adapter, GGUF or multimodal: it decides the lines that load the model
    base_model: str | None = None  # the one that its weights were compared with
    verdict: Verdict
    # The probability that the verdict is right. After `inconclusive`, that of the best candidate.
    confidence: float | None = None
    subject: Subject = "inferred"  # where the template under test came from
    template: Template | None = None  # only with `verified` and `has_template`
    template_origin: Origin | None = None
    template_credit: TemplateCredit | None = None  # for one whose origin is `reference`
    stop_tokens: list[str] = []
    stop_token_ids: list[int | None] | None = None  # None for a stop that is plain text
    bos: BosRule | None = None
    unconfigured_stop_tokens: list[str] = []  # those that the generation config does not stop at
    reasons: list[str]
    undetermined: list[str] = []
    candidates: list[CandidateResult] = []
    contest: Comparison | None = None
    samples: list[Sample] = []
    tools_verdict: ToolsVerdict | None = None  # None when the template writes no tools
    tools_confidence: float | None = None
    tools_reasons: list[str] = []  # there may be some with no `tools_verdict`
    tool_trial: ToolTrial | None = None
    hold_reason: str | None = None  # why its pull request waits for approval in every mode
    verifier_version: int
    device: str | None = None

    def warnings(self) -> list[str]:
        """What the owner should change beyond the template."""
        if self.gguf_file:
            return [
                f"{self.gguf_file} does not name {token} as an end of turn, so generation may run past a reply. "
                "Set it with `chatplate apply`."
                for token in self.unconfigured_stop_tokens
            ]
        return [
            f"generation_config.json does not stop at {token}, so generation will run past the end of a reply. "
            "Add it to eos_token_id, or to stop_strings if it is not one token."
            for token in self.unconfigured_stop_tokens
        ]
