"""Checks all that one argument of `check` stands for: each template in use, its copies, and the settings beside it."""

import os
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from chatplate.chat.checks.data import DataCheck, DataSummary
from chatplate.chat.checks.findings import CheckResult, Finding, Severity, by_severity
from chatplate.chat.checks.suite import check_template
from chatplate.chat.tokens import TokenTable
from chatplate.cli.references import find_template_files
from chatplate.errors import InvalidInputError
from chatplate.hub.adapters import with_base
from chatplate.hub.checkpoint import TOKENIZER_CONFIG, open_folder
from chatplate.hub.media import is_multimodal
from chatplate.hub.settings_checks import check_settings, unreadable_settings
from chatplate.hub.template_files import Copy, TemplateFiles, folder_of, gguf_paths, in_file

_NO_TEMPLATE = Finding(
    code="template_missing",
    severity=Severity.ERROR,
    message="It has no chat template, though others in its folder do, so llama.cpp would guess ChatML.",
    remedy="Write one into it with `chatplate apply`.",
)


class Fix(BaseModel):
    mended: list[str]  # the codes that were fixed, under the released JSON key
    diff: str
    source: str
    written: list[str]  # none when the template is not in a file that can be edited
    unchanged_conversations: int
    changed_conversations: int


class TargetResult(CheckResult):
    target: str
    file: str | None = None  # the local file that holds the template
    fix: Fix | None = None
    data_chats: int | None = None  # how many of the training set's were tried
    data_summary: DataSummary | None = None

    def fails(self, severities: Container[Severity]) -> bool:
        """Whether it has a finding of these severities, or a fix that --fix could not write."""
        return any(one.severity in severities for one in self.findings) or bool(self.fix and not self.fix.written)


@dataclass(frozen=True)
class Target:
    """A template file, a checkpoint's text files, or one GGUF file."""

    label: str
    files: TemplateFiles
    gguf: Path | None = None
    named: str | None = None  # the checkpoint's file by which it was given
    original: TemplateFiles | None = None  # for a GGUF file, the checkpoint beside it
    unreadable: Sequence[Finding] = ()

    @cached_property
    def tokenizer(self) -> TokenTable | None:
        return self.files.load_tokenizer()

    @cached_property
    def settings_findings(self) -> list[Finding]:
        return check_settings(self.files.checkpoint, self.tokenizer) if self.files.checkpoint else []

    @property
    def processor_copies(self) -> list[Copy]:
        """A multimodal model's differing templates in its processor's files, which write its images."""
        if not (self.files.checkpoint and is_multimodal(self.files.checkpoint)):
            return []
        return [one for one in self._unlike_copies if not one.is_whole_file and one.file != TOKENIZER_CONFIG]

    @property
    def copies_to_check(self) -> list[Copy]:
        """The templates to check. One that was named comes first, even if transformers would pass it over."""
        named = [copy for copy in self._unlike_copies if copy.file == self.named]
        return list(dict.fromkeys([*named, *self.files.in_use, *self.processor_copies]))

    @property
    def _unlike_copies(self) -> list[Copy]:
        in_use = self.files.in_use
        return [one for one in self.files.copies if not any(one.name == to.name and one.is_like(to) for to in in_use)]

    def copy_findings(self) -> Iterator[Finding]:
        used = {copy.name: copy for copy in (self.original or self.files).in_use}
        for copy in self.files.copies:
            if copy.name in used and not copy.is_like(used[copy.name]) and copy not in self.processor_copies:
                message = f"{copy.file} and {used[copy.name].file} hold different templates, and tools read either."
                remedy = f"Make it like {used[copy.name].file}, which transformers uses, as `check --fix` does."
                if self.gguf:
                    remedy = "Write the one that is right into the GGUF file with `chatplate apply`."
            elif copy.name not in used and not self.gguf:
                message = f"{copy.file} has a template named {copy.name}, which {self.files.copies[0].file} hides."
                remedy = f"Move it to additional_chat_templates/{copy.name}.jinja, or delete it."
            else:
                continue
            file = copy.path and str(copy.path)
            yield Finding(code="copies_disagree", severity=Severity.WARNING, message=message, remedy=remedy, file=file)
        if used and "default" not in used and not self.original:
            message = f"No template is named default, only {', '.join(used)}, so a plain chat fails."
            yield Finding(code="template_missing", severity=Severity.ERROR, message=message, remedy="Name one so.")


def find_targets(reference: str) -> list[Target]:
    """The targets for one argument: a checkpoint's file stands for all its text files, a folder for its GGUF too."""
    path = Path(os.path.expanduser(reference))
    folder = folder_of(path) if os.path.isfile(path) else None
    try:
        targets = _targets(reference, path, folder)
        _ = targets[0].settings_findings
    except InvalidInputError:
        # A broken file is a fault of the checkpoint's, as a broken template is, and not of the command's.
        if not ((folder or os.path.isdir(path)) and (findings := unreadable_settings(open_folder(folder or path)))):
            raise
        return [Target(str(path), TemplateFiles(str(path), []), unreadable=findings)]
    return targets


def _targets(reference: str, path: Path, folder: Path | None) -> list[Target]:
    if folder and (files := with_base(open_folder(folder))).copies:
        return [Target(str(path), files, named=path.relative_to(folder).as_posix())]
    files = find_template_files(reference)
    is_gguf = files.label.lower().endswith(".gguf") and os.path.isfile(files.label)
    if files.checkpoint is None:
        return [Target(files.label, files, Path(files.label) if is_gguf else None)]
    ggufs = (gguf_target(path, None if is_gguf else files) for path in gguf_paths(files.checkpoint))
    # An image encoder, and the later parts of a split model, have neither a template nor a vocabulary.
    models = [one for one in ggufs if one.files.copies or one.unreadable or one.tokenizer]
    return models if is_gguf else [Target(files.label, files), *models]


def distinct_targets(references: Iterable[str]) -> list[Target]:
    """The targets for all arguments, each checkpoint once: a pre-commit hook names several of its files."""
    targets: dict[object, Target] = {}
    for place, target in enumerate(target for reference in references for target in find_targets(reference)):
        checkpoint = target.files.checkpoint
        targets.setdefault((checkpoint.name, *target.copies_to_check) if target.named and checkpoint else place, target)
    return list(targets.values())


def gguf_target(path: Path, original: TemplateFiles | None = None) -> Target:
    try:
        return Target(str(path), in_file(path), path, original=original)
    except InvalidInputError as error:
        remedy = "Download or convert it again. For a Git LFS pointer, run `git lfs pull`."
        finding = Finding(code="file_does_not_load", severity=Severity.ERROR, message=str(error), remedy=remedy)
        return Target(str(path), TemplateFiles(str(path), []), path, unreadable=[finding])


def check_target(target: Target, given: TokenTable | None) -> list[TargetResult]:
    """Returns a result for each template. Findings about the whole checkpoint go with the first."""
    results: list[TargetResult] = []
    for copy in target.copies_to_check:
        part = copy.file if copy.name == "default" else copy.name
        label = f"{target.label}#{part}" if results else target.label
        result, file = check_template(copy.source, given or target.tokenizer), target.gguf or copy.path
        results.append(TargetResult(target=label, file=file and str(file), **dict(result)))
    if not results:
        return [TargetResult(target=target.label, file=target.label, findings=[*target.unreadable] or [_NO_TEMPLATE])]
    results[0].findings = by_severity([*results[0].findings, *target.copy_findings(), *target.settings_findings])
    return results


def check_data_of(target: Target, given: TokenTable | None, data: DataCheck, result: TargetResult) -> None:
    """Checks a training set under the target's templates, and adds the findings to `result`."""
    if target.files.copies and not any(one.code in ("syntax_error", "template_limit") for one in result.findings):
        found, result.data_summary = data(target.files.templates, given or target.tokenizer)
        result.data_chats = result.data_summary.chats
        result.findings = by_severity([*result.findings, *found])
