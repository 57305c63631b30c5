"""Every copy of a template that a checkpoint or a single file holds, byte for byte."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.tokens import TokenTable
from chatplate.errors import InvalidInputError
from chatplate.files import BOM, read_exactly, read_json
from chatplate.hub import gguf, token_tables
from chatplate.hub.checkpoint import (
    CONFIGS_WITH_TEMPLATES,
    NAMED_TEMPLATES_FOLDER,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    Checkpoint,
    named_templates,
    open_folder,
)


@dataclass(frozen=True)
class Copy:
    file: str
    name: str  # `default`, or such as `tool_use`
    source: str
    path: Path | None = None  # where it can be edited

    @property
    def is_whole_file(self) -> bool:
        return not self.file.lower().endswith((".json", ".gguf"))


@dataclass(frozen=True)
class TemplateFiles:
    label: str
    copies: Sequence[Copy]  # in transformers' order of preference
    load_tokenizer: Callable[[], TokenTable | None] = lambda: None

    @property
    def in_use(self) -> list[Copy]:
        """Template files wholly replace a config's entry."""
        whole_files = [one for one in self.copies if one.is_whole_file]
        return whole_files or [one for one in self.copies if one.file == self.copies[0].file]

    @property
    def templates(self) -> dict[str, str]:
        return {copy.name: copy.source for copy in self.in_use}

    def disagreements(self) -> Iterator[Finding]:
        used = {copy.name: copy for copy in self.in_use}
        for copy in self.copies:
            if copy.name not in used:
                message = f"{copy.file} has a template named {copy.name}, which {self.copies[0].file} hides."
            elif copy.source.removeprefix(BOM).splitlines() != used[copy.name].source.removeprefix(BOM).splitlines():
                message = f"{copy.file} and {used[copy.name].file} hold different templates, and tools read either."
            else:
                continue
            remedy = "Make the copies alike, or keep only one."
            yield Finding(code="copies_disagree", severity=Severity.WARNING, message=message, remedy=remedy)


def in_checkpoint(checkpoint: Checkpoint) -> TemplateFiles:
    def path(file: str) -> Path | None:
        return None if checkpoint.revision else checkpoint.path(file)

    def whole(file: str, name: str) -> Copy:
        return Copy(file, name, read_exactly(checkpoint.path(file), f"{file} in {checkpoint.name}"), path(file))

    named = sorted(file for file in checkpoint.files if Path(file).match(f"{NAMED_TEMPLATES_FOLDER}/*.jinja"))
    copies = [whole(file, "default") for file in checkpoint.files & {TEMPLATE_FILE}]
    copies += [whole(file, Path(file).stem) for file in named]
    for file in CONFIGS_WITH_TEMPLATES:
        entries = named_templates(checkpoint.settings(file).get("chat_template"))
        copies += [Copy(file, name, source, path(file)) for name, source in entries.items()]
    local_ggufs = [] if checkpoint.revision else sorted(file for file in checkpoint.files if file.endswith(".gguf"))
    if local_ggufs and not copies and not checkpoint.has_tokenizer:
        return in_file(checkpoint.path(local_ggufs[0]))
    copies += [copy for file in local_ggufs[:1] for copy in in_file(checkpoint.path(file)).copies]
    has_tokenizer = checkpoint.has_tokenizer or TOKENIZER_CONFIG in checkpoint.files
    return TemplateFiles(
        checkpoint.name, copies, lambda: token_tables.from_checkpoint(checkpoint) if has_tokenizer else None
    )


def in_file(path: Path) -> TemplateFiles:
    label = str(path)
    if path.suffix.lower() == ".gguf":
        metadata = gguf.read_metadata(path)
        copies = [Copy(path.name, name, source) for name, source in gguf.templates_in(metadata).items()]
        return TemplateFiles(label, copies, lambda: token_tables.from_gguf(label, metadata))
    is_in_checkpoint = (
        path.name in (TEMPLATE_FILE, *CONFIGS_WITH_TEMPLATES) and (path.parent / TOKENIZER_CONFIG).exists()
    )

    def beside() -> TokenTable | None:
        return token_tables.from_checkpoint(open_folder(path.parent)) if is_in_checkpoint else None

    if path.suffix.lower() != ".json":
        if not (source := read_exactly(path)).removeprefix(BOM).strip():
            raise InvalidInputError(f"{path} is empty. Give a file that holds a template.")
        # Only transformers, reading a checkpoint, would take a BOM for part of the template.
        return TemplateFiles(
            label, [Copy(path.name, "default", source if is_in_checkpoint else source.removeprefix(BOM), path)], beside
        )
    if not isinstance(config := read_json(path), dict):
        raise InvalidInputError(f"{path} must hold a JSON object with a chat_template. Is it the right file?")
    copies = [Copy(path.name, name, text, path) for name, text in named_templates(config.get("chat_template")).items()]
    return TemplateFiles(label, copies, lambda: beside() or token_tables.from_config(label, config))
