"""What a check reports."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, Field

CHECKS_VERSION = 3  # stored results of an older version are made again
# The codes for what a template does that its reader cannot see. Passing a limit is among them because
# it ends the checks, so a template could do it to keep the others from being found.
SECURITY_CODES = frozenset(
    {"hidden_instruction", "invisible_characters", "lookalike_characters", "sandbox_escape", "template_limit"}
)


class Severity(StrEnum):
    ERROR = "error"  # a wrong prompt, or a crash, for ordinary input to a feature that the template has
    WARNING = "warning"  # harm on some servers or engines, in caching or training, or for rarer input
    INFO = "info"


class Example(BaseModel):
    """The smallest conversation that shows a finding. Saved as a file, it is input for `chatplate render`."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = Field(default=None, exclude_if=lambda documents: not documents)
    add_generation_prompt: bool = False
    continue_final_message: bool | str = False
    normalize: bool = True  # false when it shows only with the messages as OpenAI-style servers pass them
    now: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default={}, exclude_if=lambda switches: not switches)
    prompt: str | None = None  # what it renders to; None when rendering fails


class PromptChange(BaseModel):
    chat: Example
    old: str | None  # None where it fails
    new: str | None


class Finding(BaseModel):
    """One fault of a template, a checkpoint's settings or a training set, with its remedy."""

    code: str
    severity: Severity
    message: str
    remedy: str
    line: int | None = None
    file: str | None = None  # where it concerns another of a checkpoint's files than the template
    example: Example | None = None
    rows: list[int] | None = None  # the lines of a training set that it concerns


Support = Literal["yes", "no", "refused"]  # refused: it raises an error of its own, which says so


class Capabilities(BaseModel):
    system_role: Support = "no"
    tools: Support = "no"
    parallel_calls: Support = "no"
    content_parts: Support = "no"
    reasoning: Support = "no"
    prefill: Support = "no"
    stable_prefix: Support = "no"
    loss_mask: Support = "no"


class NearestFormat(BaseModel):
    name: str
    differences: list[str]


class CheckResult(BaseModel):
    findings: list[Finding]
    format: str | None = Field(default=None, description="The catalogued format whose turns it writes.")
    nearest_format: NearestFormat | None = Field(default=None, description="Where it writes none of them.")
    stop_tokens: list[str] = Field(default=[], description="What ends a reply. With no tokenizer, EOS is `{eos}`.")
    capabilities: Capabilities = Capabilities()

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == Severity.ERROR]

    @property
    def security_findings(self) -> list[Finding]:
        """The errors that bar a template from being verified, served, locked or written."""
        return [finding for finding in self.errors if finding.code in SECURITY_CODES]


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: list(Severity).index(finding.severity))


def refusal_for(findings: Sequence[Finding]) -> str | None:
    """Why a template with these security findings is refused. It quotes none of the template's own words."""
    codes = ", ".join(finding.code for finding in findings)
    return (
        f"The template has a security finding ({codes}), so it is never served, locked or written." if codes else None
    )
