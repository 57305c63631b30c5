"""A checkpoint's files, in a folder or on the Hub at one commit, and what they say without the weights."""

import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chatplate.chat.template import has_unstorable_characters, with_plain_line_ends
from chatplate.errors import InvalidInputError, NotFoundError, UnsupportedModelError
from chatplate.files import BOM, read_exactly, read_json
from chatplate.hub import gguf
from chatplate.hub.ids import is_hub_id, without_address

if TYPE_CHECKING:
    from huggingface_hub import HfApi

    from chatplate.hub.cache import Downloads

TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
NAMED_TEMPLATES_FOLDER = "additional_chat_templates"
CONFIGS_WITH_TEMPLATES = (TOKENIZER_CONFIG, "chat_template.json", "processor_config.json")
_GGUF_PREFERENCE = ("Q4_K_M", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q4", "F16")  # the first is llama.cpp's and Ollama's
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "tekken.json")
_SMALL_FILES = {
    *_TOKENIZER_FILES,
    *("config.json", GENERATION_CONFIG, ADAPTER_CONFIG, TOKENIZER_CONFIG),
    *("special_tokens_map.json", "added_tokens.json", "merges.txt"),
}


@dataclass(frozen=True)
class Checkpoint:
    """A model's files: a folder, one GGUF file, or a Hub repository at one commit."""

    name: str  # the Hub's own spelling of its id, or the folder as it was given
    files: frozenset[str]
    revision: str | None = None  # a commit; None for a folder
    private: bool = False
    gated: bool = False
    downloads: int = 0
    cache: "Downloads | None" = field(default=None, compare=False)  # None for the user's own Hub cache
    chosen_gguf: str | None = None  # the file that the user named
    hub_gguf: dict[str, Any] = field(default_factory=dict, compare=False)  # the Hub's summary of its GGUF files

    @property
    def restricted(self) -> bool:
        return self.private or self.gated

    def path(self, file: str) -> Path:
        """Where the file lies on this machine, after downloading it if need be."""
        if self.revision is None:
            return Path(self.name) if file == self.chosen_gguf and os.path.isfile(self.name) else Path(self.name, file)
        # By commit: asked by branch, the client serves a stale cached file when the Hub fails.
        with _hub_api(self.name) as api:
            if self.cache:
                return self.cache.download(api, self.name, self.revision, file)
            return Path(api.hf_hub_download(self.name, file, revision=self.revision))

    def read(self, file: str) -> str:
        """A file's text with its BOM and line ends; empty when the checkpoint has no such file."""
        return read_exactly(self.path(file), f"{file} in {self.name}") if file in self.files else ""

    def settings(self, file: str) -> dict[str, Any]:
        """The object in a JSON file; empty when the checkpoint has no such file."""
        content = read_json(self.path(file), f"{file} in {self.name}") if file in self.files else {}
        if not isinstance(content, dict):
            raise InvalidInputError(f"{file} in {self.name} must hold a JSON object. Fix the file.")
        return content

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.files and not self._weight_files("model", "pytorch_model")

    @property
    def has_gguf(self) -> bool:
        return any(map(gguf.is_gguf, self.files))

    @property
    def gguf_file(self) -> str | None:
        """The GGUF file to run: the one that was named or, where there are no other weights, the most used kind."""
        if self.chosen_gguf or self.has_weights:
            return self.chosen_gguf
        return _preferred_gguf(self.files)

    @cached_property
    def gguf_metadata(self) -> dict[str, Any]:
        return gguf.read_metadata(self.path(self.gguf_file)) if self.gguf_file else {}

    @property
    def quantization(self) -> dict[str, Any]:
        """The config's `quantization_config`; empty when it has none."""
        config = self.settings("config.json")
        parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
        return next((found for part in parts if isinstance(found := part.get("quantization_config"), dict)), {})

    @property
    def has_tokenizer(self) -> bool:
        return not self.files.isdisjoint(_TOKENIZER_FILES)

    @property
    def has_weights(self) -> bool:
        """Whether it has PyTorch weights, judged by the files' names."""
        stems = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
        return any(file.removesuffix(".index.json") in stems for file in self.files)

    @property
    def small_files(self) -> frozenset[str]:
        return self.files & _SMALL_FILES

    @property
    def template_files(self) -> list[str]:
        named = (file for file in self.files if file.startswith(f"{NAMED_TEMPLATES_FOLDER}/"))
        return [*(self.files & {TEMPLATE_FILE}), *sorted(file for file in named if file.endswith(".jinja"))]

    def require_config(self) -> None:
        if self.files.isdisjoint({"config.json", ADAPTER_CONFIG}) and not self.has_gguf:
            raise InvalidInputError(
                f"{self.name} is not a checkpoint: it has no config.json. "
                "Give the folder or repository that save_pretrained wrote.",
                code="not_a_checkpoint",
            )

    @cached_property
    def shipped_template(self) -> str | None:
        """The template that it ships in any place; the one that transformers would use comes first."""
        source = next((source for source in self._templates() if source.removeprefix(BOM).strip()), None)
        if source and has_unstorable_characters(source):
            raise InvalidInputError(f"The template in {self.name} holds a NUL or an unpaired surrogate. Fix it.")
        return source

    def _templates(self) -> list[str]:
        if self.gguf_file:
            return list(named_templates(gguf.templates_in(self.gguf_metadata)).values())
        # A processor does not read tokenizer_config.json, and it is what writes a vision-language model's prompts.
        configs = sorted(CONFIGS_WITH_TEMPLATES, key=lambda file: file == TOKENIZER_CONFIG)
        return [
            *(self._text(file) for file in self.files & {TEMPLATE_FILE}),
            *(one for file in configs for one in named_templates(self.settings(file).get("chat_template")).values()),
            *(self._text(file) for file in self.template_files if file != TEMPLATE_FILE),
        ]

    def _text(self, file: str) -> str:
        """Reads a template file as transformers does: a BOM stays, and reaches every prompt."""
        return with_plain_line_ends(self.read(file))

    def fetch_tokenizer_and_config(self) -> Path:
        """Downloads the tokenizer and configs, and returns the folder from which transformers can load them."""
        self._fetch(self.small_files)
        return self.path(min(self.small_files)).parent

    def fetch_weights(self) -> list[Path]:
        stems = ("adapter_model", "adapter_model") if self.is_adapter else ("model", "pytorch_model")
        if not (files := self._weight_files(*stems)):
            raise UnsupportedModelError(
                f"{self.name} has no PyTorch weights ({stems[0]}.safetensors or {stems[1]}.bin). Add them."
            )
        if missing := files - self.files:
            raise UnsupportedModelError(f"{self.name} lacks the shard {min(missing)}. Add it.")
        return self._fetch(files)

    def _weight_files(self, safetensors_stem: str, bin_stem: str) -> frozenset[str]:
        for single in (f"{safetensors_stem}.safetensors", f"{bin_stem}.bin"):
            if single in self.files:
                return frozenset({single})
            if isinstance(shards := self.settings(f"{single}.index.json").get("weight_map"), dict):
                return frozenset(map(str, shards.values()))
        return frozenset()

    def _fetch(self, files: frozenset[str]) -> list[Path]:
        with ThreadPoolExecutor(max_workers=8) as pool:
            return list(pool.map(self.path, sorted(files)))


def _preferred_gguf(files: Iterable[str]) -> str | None:
    def rank(file: str) -> tuple[bool, list[bool], str]:
        return "-of-" in file, [kind not in file.upper() for kind in _GGUF_PREFERENCE], file

    return min(filter(gguf.is_language_model, files), key=rank, default=None)


def named_templates(entry: object) -> dict[str, str]:
    """A config's `chat_template` entry by name. Any text in it counts as a template, so that none is overwritten."""
    if isinstance(entry, dict):
        entry = [{"name": name, "template": template} for name, template in entry.items()]
    items = [
        item if isinstance(item, dict) else {"template": item}
        for item in (entry if isinstance(entry, list) else [entry])
    ]
    texts = [(str(item.get("name", "default")), item.get("template")) for item in items]
    texts.sort(key=lambda pair: pair[0] != "default")
    return {name: text for name, text in texts if isinstance(text, str) and text.strip()}


def _hub_api(repo_id: str) -> "AbstractContextManager[HfApi]":
    from chatplate.hub.client import hub_api  # slow to import, and a folder needs none

    return hub_api(repo_id)


def open_on_hub(repo_id: str, revision: str | None = None, cache: "Downloads | None" = None) -> Checkpoint:
    with _hub_api(repo_id) as api:
        info = api.model_info(repo_id, revision=revision)
    assert info.sha
    files = frozenset(sibling.rfilename for sibling in info.siblings or [])
    private, gated, downloads = bool(info.private), bool(info.gated), info.downloads or 0
    return Checkpoint(info.id, files, info.sha, private, gated, downloads, cache, hub_gguf=info.gguf or {})


def open_folder(folder: Path) -> Checkpoint:
    try:
        paths = [*folder.iterdir(), *folder.glob(f"{NAMED_TEMPLATES_FOLDER}/*")]
    except OSError as error:
        raise InvalidInputError(f"Cannot read {folder}: {error.strerror}. Check the path.") from error
    return Checkpoint(str(folder), frozenset(path.relative_to(folder).as_posix() for path in paths))


def open_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    """Opens a folder or GGUF file if there is one by that name, else a Hub id. Servers use `open_on_hub` alone.

    `owner/name:Q8_0` chooses among a repository's GGUF files, as it does in llama.cpp and Ollama.
    """
    path = Path(os.path.expanduser(model))
    if model and os.path.exists(path):
        if revision:
            raise InvalidInputError(f"{model} is on this machine, and so has no revisions. Drop --revision.")
        if path.is_dir():
            return open_folder(path)
        if gguf.is_gguf(path):
            return Checkpoint(str(path), frozenset({path.name}), chosen_gguf=path.name)
        raise InvalidInputError(f"{model} is a file. Give the checkpoint's folder.", code="not_a_checkpoint")
    repo_id, _, kind = without_address(model).partition(":")
    if not is_hub_id(repo_id):
        raise NotFoundError(f"{model!r} is neither a folder nor a Hub id (owner/name). Check the spelling.")
    checkpoint = open_on_hub(repo_id, revision)
    if not kind:
        return checkpoint
    named = re.compile(rf"(^|[-_./]){re.escape(kind)}($|[-.])", re.IGNORECASE)
    if not (file := _preferred_gguf(filter(named.search, checkpoint.files))):
        raise NotFoundError(f"{repo_id} has no GGUF file with {kind!r} in its name. Check its list of files.")
    return replace(checkpoint, chosen_gguf=file, hub_gguf={"total": checkpoint.hub_gguf.get("total")})
