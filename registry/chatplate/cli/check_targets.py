"""Checks, and perhaps mends, the templates in one file or checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from chatplate.chat.checks.data import check_data
from chatplate.chat.checks.findings import CheckResult, Severity
from chatplate.chat.checks.fixes import Repair, repair
from chatplate.chat.checks.suite import check_template
from chatplate.chat.source_diff import source_diff
from chatplate.chat.tokens import TokenTable
from chatplate.files import read_exactly, replace_files
from chatplate.hub.edit import replace_template
from chatplate.hub.template_files import Copy, TemplateFiles


class Fix(BaseModel):
    mended: list[str]
    diff: str
    source: str
    written: list[str]  # none when the template is not in a file that can be edited
    unchanged_conversations: int
    changed_conversations: int


class TargetResult(CheckResult):
    target: str
    fix: Fix | None = None
    data_chats: int | None = None  # how many of the training set's were tried


def check_target(files: TemplateFiles, table: TokenTable | None, data: Path | None, *, fix: bool) -> list[TargetResult]:
    """A result for each named template. What concerns them all goes with the first."""
    table = table or files.load_tokenizer()
    results = []
    for copy in files.in_use:
        label = files.label if copy is files.copies[0] else f"{files.label}#{copy.name}"
        repaired = repair(copy.source, table) if fix else None
        result = TargetResult(target=label, **dict(repaired.result if repaired else check_template(copy.source, table)))
        if repaired and repaired.mended:
            twins = [one for one in files.copies if one.source.splitlines() == copy.source.splitlines()]
            result.fix = _apply(copy, repaired, twins)
            copies = [replace(one, source=repaired.source) if one in twins else one for one in files.copies]
            files = replace(files, copies=copies)
        results.append(result)
    findings = results[0].findings
    findings += files.disagreements()
    if data and not any(finding.code in ("syntax_error", "template_limit") for finding in findings):
        in_data, results[0].data_chats = check_data(files.templates, data, dict(table.special_tokens) if table else {})
        findings += in_data
    findings.sort(key=lambda finding: list(Severity).index(finding.severity))
    return results


def _apply(copy: Copy, repaired: Repair, twins: Sequence[Copy]) -> Fix:
    texts: dict[Path, str] = {}
    for twin in twins:
        if twin.path and twin.is_whole_file:
            texts[twin.path] = repaired.source
        elif twin.path:
            texts[twin.path] = replace_template(
                texts.get(twin.path) or read_exactly(twin.path), twin.source, repaired.source
            )
    replace_files({path: text.encode() for path, text in texts.items()})
    return Fix(
        mended=repaired.mended,
        diff=source_diff(copy.source, repaired.source, copy.file, copy.file),
        source=repaired.source,
        written=list(map(str, texts)),
        unchanged_conversations=repaired.unchanged,
        changed_conversations=repaired.changed,
    )
