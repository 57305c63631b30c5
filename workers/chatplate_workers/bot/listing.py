"""The Hub's listing of models, a page at a time, and what it alone rules out."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from pydantic import BaseModel, TypeAdapter, ValidationError

from chatplate.errors import InvalidInputError, UnavailableError
from chatplate.hub.checkpoint import ADAPTER_CONFIG, TOKENIZER_CONFIG, Checkpoint, named_templates
from chatplate.hub.client import hub_api, streamed
from chatplate.hub.ids import is_hub_id

PAGE_SIZE = 500
_EXPAND = ("sha", "downloads", "private", "gated", "disabled", "pipeline_tag", "config", "gguf", "siblings")
_TEXT_TASKS = (None, "text-generation", "text2text-generation", "conversational", "image-text-to-text")
_NOT_CAUSAL = ("Classification", "MaskedLM", "QuestionAnswering", "CTC", "MultipleChoice", "PreTraining")


@dataclass(frozen=True)
class ScanQuery:
    author: str | None = None
    search: str | None = None

    def __post_init__(self) -> None:
        if self.author is not None and ("/" in self.author or not is_hub_id(self.author)):
            raise InvalidInputError(f"{self.author[:100]!r} is not a Hub user or organisation. Give its name alone.")

    @classmethod
    def parse_all(cls, setting: str) -> list["ScanQuery"]:
        """Parses CHATPLATE_SCAN, such as `author:acme,search:instruct`, or `all`."""
        queries = []
        for part in filter(None, map(str.strip, setting.split(","))):
            kind, _, value = map(str.strip, part.partition(":"))
            if part.lower() != "all" and not (kind.lower() in ("author", "search") and value):
                raise InvalidInputError(f"CHATPLATE_SCAN: {part!r} is not `author:NAME`, `search:WORDS` or `all`.")
            queries.append(cls(**{kind.lower(): value}) if value else cls())
        return queries

    @property
    def name(self) -> str:
        return urlencode({key: value for key, value in vars(self).items() if value}) or "all"

    def first_page(self) -> str:
        asked = {key: value for key, value in vars(self).items() if value}
        return urlencode(asked | {"sort": "downloads", "limit": PAGE_SIZE, "expand": _EXPAND}, doseq=True)


class _Sibling(BaseModel):
    rfilename: str


class Listed(BaseModel):
    """One model in the listing. A missing field rules nothing out, and its owner can put anything in `config`."""

    id: str
    sha: str | None = None
    downloads: int | None = None
    private: Any = None
    gated: Any = None
    disabled: Any = None
    pipeline_tag: Any = None
    config: Any = None
    gguf: Any = None
    siblings: list[_Sibling] | None = None

    def checkpoint(self) -> Checkpoint | None:
        """The model as a Checkpoint, or None when the listing leaves out its commit or its files."""
        if not (self.siblings and self.sha and re.fullmatch("[0-9a-f]{40}", self.sha)):
            return None
        return Checkpoint(self.id, frozenset(one.rfilename for one in self.siblings), self.sha)

    def is_causal(self) -> bool:
        """Whether the listing shows that it is a causal language model."""
        return _architecture(self.config).endswith("ForCausalLM")

    def ruled_out_as(self) -> str | None:
        """The scan's outcome for this model, when the listing alone shows that it needs no verification."""
        templates = [
            _dig(self.config, "tokenizer_config", "chat_template"),
            _dig(self.config, "processor_config", "chat_template"),
            _dig(self.config, "chat_template_jinja"),
            _dig(self.gguf, "chat_template"),
        ]
        files = Checkpoint(self.id, frozenset(one.rfilename for one in self.siblings)) if self.siblings else None
        if any(map(named_templates, templates)) or (files and files.template_files):
            return "has_template"
        if self.private or self.gated or self.disabled or not is_hub_id(self.id):
            return "restricted"
        is_other_task = self.pipeline_tag not in _TEXT_TASKS
        return "unsupported" if is_other_task or cannot_run(self.config) or (files and lacks_files(files)) else None


def cannot_run(config: object) -> bool:
    """Whether the config plainly is no causal language model's. The worker decides the rest."""
    return _architecture(config).endswith(_NOT_CAUSAL) or bool(_dig(config, "is_encoder_decoder"))


def _architecture(config: object) -> str:
    architectures = _dig(config, "architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else ""


def lacks_files(checkpoint: Checkpoint) -> bool:
    has_config = not checkpoint.files.isdisjoint({"config.json", ADAPTER_CONFIG})
    has_tokenizer = checkpoint.has_tokenizer or TOKENIZER_CONFIG in checkpoint.files
    return not (checkpoint.gguf_file or (has_config and checkpoint.has_weights and has_tokenizer))


def _dig(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


Page = tuple[list[Listed], str | None]  # its models, and the next page's query
_MODELS = TypeAdapter(list[Listed])


def read_page(query_string: str) -> Page:
    """Fetches one page. `list_models` hides the next page's query, so a scan could not be resumed with it."""
    # Only the query is taken from a link, so the token goes nowhere but to the Hub.
    with hub_api("the list of models") as api, streamed(f"{api.endpoint}/api/models?{query_string}") as response:
        response.read()
    try:
        page = _MODELS.validate_json(response.content)
    except ValidationError as error:
        raise UnavailableError("The Hub's answer is not a list of models. Check HF_ENDPOINT.") from error
    return page, response.links.get("next", {}).get("url", "").partition("?")[2] or None
