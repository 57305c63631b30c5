"""Every copy of a template that a checkpoint or a single file holds, byte for byte."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from chatplate.chat.tokens import TokenTable
from chatplate.errors import InvalidInputError
from chatplate.files import BOM, read_exactly, read_json
from chatplate.hub import gguf, token_tables
from chatplate.hub.checkpoint import (
    ADAPTER_CONFIG,
    CONFIGS_WITH_TEMPLATES,
    GENERATION_CONFIG,
    NAMED_TEMPLATES_FOLDER,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    Checkpoint,
    named_templates,
    open_folder,
)

SETTINGS_FILES = (
    *CONFIGS_WITH_TEMPLATES,
    *(token_tables.FAST_TOKENIZER, token_tables.SPECIAL_TOKENS_MAP, "added_tokens.json", "vocab.json"),
    *("config.json", GENERATION_CONFIG, ADAPTER_CONFIG, "preprocessor_config.json"),
)


@dataclass(frozen=True)
class Copy:
    """One template as one file holds it."""

    file: str
    name: str  # `default`, or such as `tool_use`
    source: str
    path: Path | None = None  # where it can be edited

    @property
    def is_whole_file(self) -> bool:
        return not self.file.lower().endswith((".json", ".gguf"))

    def is_like(self, other: "Copy") -> bool:
        """Whether both hold the same template, apart from a BOM and line ends."""
        return self.source.removeprefix(BOM).splitlines() == other.source.removeprefix(BOM).splitlines()


@dataclass(frozen=True)
class TemplateFiles:
    """All the copies of its templates that a checkpoint or a file holds."""

    label: str
    copies: Sequence[Copy]  # in transformers' order of preference
    load_tokenizer: Callable[[], TokenTable | None] = lambda: None
    checkpoint: Checkpoint | None = None  # None for a template that stands alone

    @property
    def in_use(self) -> list[Copy]:
        """The copies that transformers loads: template files, or else the entries of the first config that has any."""
        whole_files = [one for one in self.copies if one.is_whole_file]
        return whole_files or [one for one in self.copies if one.file == self.copies[0].file]

    @property
    def templates(self) -> dict[str, str]:
        return {copy.name: copy.source for copy in self.in_use}

    @property
    def for_tools(self) -> Copy:
        """The template that a chat with tools gets. There must be a copy."""
        return next((one for one in self.in_use if one.name == "tool_use"), self.copies[0])


def in_checkpoint(checkpoint: Checkpoint) -> TemplateFiles:
    def path(file: str) -> Path | None:
        return None if checkpoint.revision else checkpoint.path(file)

    if checkpoint.chosen_gguf:
        return in_file(checkpoint.path(checkpoint.chosen_gguf))
    copies = [
        Copy(file, "default" if file == TEMPLATE_FILE else Path(file).stem, checkpoint.read(file), path(file))
        for file in checkpoint.template_files
    ]
    for file in CONFIGS_WITH_TEMPLATES:
        entries = named_templates(checkpoint.settings(file).get("chat_template"))
        copies += [Copy(file, name, source, path(file)) for name, source in entries.items()]
    if not copies:
        for files in map(in_file, gguf_paths(checkpoint)):
            if files.copies:
                return replace(files, checkpoint=checkpoint)
        if isinstance(source := checkpoint.hub_gguf.get("chat_template"), str) and checkpoint.gguf_file:
            # The Hub's summary spares a download of gigabytes, but has no vocabulary.
            table = TokenTable(checkpoint.name, token_tables.special_tokens_in(checkpoint.hub_gguf), is_gguf=True)
            return TemplateFiles(
                checkpoint.name, [Copy(checkpoint.gguf_file, "default", source)], lambda: table, checkpoint
            )
    has_tokenizer = checkpoint.has_tokenizer or TOKENIZER_CONFIG in checkpoint.files
    return TemplateFiles(
        checkpoint.name, copies, lambda: token_tables.from_checkpoint(checkpoint) if has_tokenizer else None, checkpoint
    )


def gguf_paths(checkpoint: Checkpoint) -> list[Path]:
    """The GGUF files in a local folder and in its subfolders, where larger quantizations are kept."""
    paths = () if checkpoint.revision else (*Path(checkpoint.name).glob("*"), *Path(checkpoint.name).glob("[!.]*/*"))
    return sorted(path for path in paths if gguf.is_gguf(path) and os.path.isfile(path))


def folder_of(path: Path) -> Path | None:
    """The checkpoint's folder, if this is one of its template or settings files."""
    is_named = path.parent.name == NAMED_TEMPLATES_FOLDER and path.suffix == ".jinja"
    folder = path.parent.parent if is_named else path.parent
    is_checkpoint = any(os.path.isfile(folder / file) for file in (TOKENIZER_CONFIG, "tokenizer.json", ADAPTER_CONFIG))
    return folder if is_checkpoint and (is_named or path.name in (TEMPLATE_FILE, *SETTINGS_FILES)) else None


def in_file(path: Path) -> TemplateFiles:
    label = str(path)
    if gguf.is_gguf(path):
        metadata = gguf.read_metadata(path)
        copies = [Copy(path.name, *entry) for entry in named_templates(gguf.templates_in(metadata)).items()]
        return TemplateFiles(label, copies, lambda: token_tables.from_gguf(label, metadata))
    folder = folder_of(path)

    def beside() -> TokenTable | None:
        return in_checkpoint(open_folder(folder)).load_tokenizer() if folder else None

    if path.suffix.lower() != ".json":
        if not (source := read_exactly(path)).removeprefix(BOM).strip():
            raise InvalidInputError(f"{path} is empty. Give a file that holds a template.")
        # Only transformers, reading a checkpoint, would take a BOM for part of the template.
        return TemplateFiles(
            label, [Copy(path.name, "default", source if folder else source.removeprefix(BOM), path)], beside
        )
    if not isinstance(config := read_json(path), dict):
        raise InvalidInputError(f"{path} must hold a JSON object with a chat_template. Is it the right file?")
    copies = [Copy(path.name, name, text, path) for name, text in named_templates(config.get("chat_template")).items()]
    return TemplateFiles(label, copies, lambda: beside() or token_tables.from_config(label, config))
