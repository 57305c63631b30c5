"""The REST API's request and response models, which the server and the client share."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from chatplate.chat.checks.findings import Capabilities, CheckResult, PromptChange
from chatplate.chat.template import Template, has_unstorable_characters
from chatplate.hub.ids import REVISION_PATTERN
from chatplate.report import BosRule, ToolsVerdict, Verdict
from chatplate.tools.call_format import CallFormat
from chatplate.tools.changes import Compatibility, ToolChange

MAX_LOOKUPS = 1000
_REFUSAL = "Why a template that was once verified is not served. The verdict is then `inconclusive`."

Kind = Literal["templates", "tools"]
Scope = Literal["read", "write", "admin"]


def is_sha256(text: str) -> bool:
    return bool(re.fullmatch(r"(sha256:)?[0-9a-f]{64}", text.lower()))


def _storable(text: str) -> str:
    if has_unstorable_characters(text):
        raise ValueError("it holds a NUL or an unpaired surrogate")
    return text


def _revision(text: str) -> str:
    if not re.fullmatch(REVISION_PATTERN, text):
        raise ValueError("give a branch, a tag or a commit, such as main")
    return text


Line = Annotated[str, Field(max_length=300), AfterValidator(_storable)]
Note = Annotated[str, Field(max_length=4000), AfterValidator(_storable)]
RevisionName = Annotated[str, AfterValidator(_revision), Field(json_schema_extra={"pattern": REVISION_PATTERN})]


class Schema(BaseModel, defer_build=True):
    """Builds its validator at first use, since a command needs few of these."""


class RequestBody(Schema, extra="forbid"):
    pass


class Problem(Schema):
    title: str
    status: int
    code: str
    detail: str


class Listing[T](Schema, from_attributes=True):
    items: list[T]
    next_page: int | None = Field(description="A cursor: pass it as `page`.")


class Facts(CheckResult):
    """A template's findings, capabilities and call format, whatever model it is used with."""

    format: str | None = Field(default=None, description="The catalogued format whose turns it writes.")
    call_format: CallFormat | None = None
    call_format_refusal: str | None = None


class Credit(RequestBody):
    author: Line | None = Field(default=None, description="Default: the token's name.")
    message: Note | None = None
    licence: Line | None = None


class NewTemplate(Credit):
    source: str


class NewToolSet(Credit):
    tools: Any


class TemplateImport(RequestBody):
    model: Line = Field(description="A Hub id.")
    revision: RevisionName | None = None
    name: Line | None = Field(default=None, description="Default: the repository's name.")


class Version(Schema, from_attributes=True):
    name: str
    version: int
    sha256: str
    origin: str
    author: str | None
    message: str | None
    licence: str | None
    provenance: str | None = Field(description="For an import: the repository, commit and file.")
    created_at: datetime
    yanked: bool
    yank_reason: str | None
    tags: list[str]


class TemplateVersion(Version):
    source: str
    checks: Facts


class ToolSetVersion(Version):
    tools: list[dict[str, Any]]


class VersionList(Listing[Version]):
    pass


class Yank(RequestBody):
    reason: Note | None = None


class TagTarget(RequestBody):
    version: int = Field(ge=1, lt=2**31)


class Diff(Schema):
    old: str
    new: str
    source: str = Field(description="A unified diff.")


class TemplateDiff(Diff):
    changed_prompts: list[PromptChange]
    unchanged_prompts: int
    failing_prompts: int = Field(default=0, description="Test conversations that fail in both versions.")


class ToolSetDiff(Diff):
    compatible: Compatibility = Field(description="Whether every call that was valid still is.")
    changes: list[ToolChange]


class Usage(Schema):
    transformers: str
    vllm: str
    llama_cpp: str


class Original(Schema):
    """The model that a quantized checkpoint was made from. Its verdict is not a verdict on the copy."""

    model: str
    verdict: Verdict | None = Field(description="Null when it has none yet.")
    lookup: str


class Lookup(Schema):
    model: str
    status: Literal["shipped", "verified", "base_model", "unknown"]
    verdict: Verdict | None = None
    tools_verdict: ToolsVerdict | None = Field(default=None, description="Null when the template writes no tools.")
    quantized_from: Original | None = Field(default=None, description="Only when the verdict is `unsupported`.")
    revision: str | None = Field(default=None, description="The commit that the verdict is about.")
    head: str | None = Field(default=None, description="The default branch's commit when the registry last looked.")
    moved_on: bool = Field(default=False, description="The default branch is no longer at `revision`.")
    template: Template | None = Field(default=None, description="Only when the verdict is `verified`.")
    confidence: float | None = Field(default=None, description="The probability that `template` is the right one.")
    verifier_version: int | None = None
    refusal: str | None = Field(default=None, description=_REFUSAL)
    ships_template: bool = False
    shipped_sha256: str | None = None
    stop_tokens: list[str] = []
    stop_token_ids: list[int | None] | None = Field(default=None, description="Null for a stop that is plain text.")
    bos: BosRule | None = None
    capabilities: Capabilities | None = None
    call_format: CallFormat | None = None
    response_template: dict[str, Any] | None = None
    usage: Usage | None = None
    evidence: str | None = None


class ModelRevision(RequestBody):
    model: Line
    revision: Line | None = None


class LookupRequest(RequestBody):
    models: list[Line | ModelRevision] = Field(
        max_length=MAX_LOOKUPS, description="`owner/name[@revision]`, or objects."
    )


class Lookups(Schema):
    items: list[Lookup]


class ModelSummary(Schema):
    model: str
    revision: str | None
    verdict: Verdict | None
    refusal: str | None = Field(default=None, description=_REFUSAL)


class ModelList(Listing[ModelSummary]):
    pass


class TemplateUser(Schema):
    model: str
    revision: str
    relation: Literal["ships", "verified"]


class HashLookup(Listing[TemplateUser]):
    sha256: str
    format: str | None
    refusal: str | None = Field(default=None, description="Why this template is not served, for any checkpoint.")
    versions: list[Version]


class NewVerification(RequestBody):
    model: str = Field(description="A Hub id.")
    revision: RevisionName | None = None
    template: Line | None = Field(default=None, description="A published template, as NAME[@VERSION].")
    tools: Line | None = Field(default=None, description="A published tool set, as NAME[@VERSION].")
    base: Line | None = Field(default=None, description="The Hub id of the model that it was tuned from.")
    ignore_template: bool = Field(default=False, description="Infer a template even if the model ships one.")


class JobError(Schema):
    code: str
    message: str


class Wait(Schema):
    text: str = Field(description="What is being done, or waited for.")
    next_at: datetime | None = Field(default=None, description="The next try, or the next look at the Hub.")
    until: datetime | None = Field(default=None, description="When the bot stops, and asks a person.")


class JobStatus(Schema, extra="allow"):
    """A verification job. When `done`, it also has every key that `chatplate infer --json` prints."""

    id: str
    state: Literal["queued", "running", "done", "failed"]
    model: str
    step: str
    progress: float
    error: JobError | None = Field(description="Why it failed, or why it waits for another try.")
    waiting: Wait | None = None
    refusal: str | None = Field(default=None, description=_REFUSAL)
    created_at: datetime
    attempts: int


class JobList(Listing[JobStatus]):
    pass


class Worker(Schema, from_attributes=True):
    name: str
    queue: str
    device: str
    memory_bytes: int
    seen_at: datetime


class WorkerList(Listing[Worker]):
    pass


class TemplateChoice(RequestBody):
    source: str | None = Field(default=None, description="Jinja source. Give this or `template`.")
    template: Line | None = Field(default=None, description="A published template, as NAME[@VERSION].")


class RenderRequest(TemplateChoice):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool | str = False
    variables: dict[str, Any] = Field(default={}, description="Such as bos_token, eos_token or enable_thinking.")
    now: datetime | None = Field(default=None, description="Pins what strftime_now sees.")


class Rendered(Schema):
    prompt: str
    generation_spans: list[list[int]] = Field(description="Where each `generation` block starts and ends.")


class CheckRequest(TemplateChoice):
    fix: bool = False


class Checked(CheckResult):
    mended: list[str] = Field(default=[], description="The codes of the faults that were fixed.")
    fixed_source: str | None = None


class PullRequest(Schema):
    id: int
    model: str
    revision: str
    state: str
    note: str
    outdated: bool = Field(default=False, description="Its verdict is an older verifier's, so nothing is sent on it.")
    waiting: Wait | None = None
    hub_error: str | None = Field(default=None, description="Why the last call to the Hub failed.")
    tools_verdict: ToolsVerdict | None = None
    url: str | None
    template: Template | None
    evidence: str
    created_at: datetime


class PullRequestDetail(PullRequest):
    title: str
    description: str = Field(description="As it was sent, or else as it would be. For an update, its comment.")
    diff: str | None = Field(description="Null when the checkpoint has to be verified again before it is sent.")
    seen: int = Field(description="Pass this when you approve, and only what you have read can be sent.")


class BotStatus(Schema):
    mode: str
    paused: bool
    sent_today: int = Field(description="In the last 24 hours.")
    daily_cap: int
    owner_cap: int


class BotSwitch(RequestBody):
    paused: bool


class NewOptOut(RequestBody):
    target: Line = Field(description="An owner, a repository as owner/name, or the Hub page of either.")
    reason: Note | None = None


class OptOut(Schema, from_attributes=True):
    target: str
    reason: str
    actor: str
    created_at: datetime


class OptOutList(Listing[OptOut]):
    pass


class PullRequestList(Listing[PullRequest]):
    pass


class NewToken(RequestBody):
    name: Line = Field(min_length=1)
    scope: Scope = "write"


class Token(Schema, from_attributes=True):
    id: int
    name: str
    scope: Scope
    created_at: datetime
    revoked_at: datetime | None


class CreatedToken(Token):
    token: str = Field(description="Shown only this once.")


class TokenList(Listing[Token]):
    pass


class Event(Schema, from_attributes=True):
    id: int
    created_at: datetime
    actor: str
    action: str
    subject: str
    detail: str


class EventList(Listing[Event]):
    pass
