"""The findings of the playground's template, and the fix for those that have one."""

from collections.abc import Sequence
from dataclasses import dataclass

from chatplate.chat.checks.findings import Finding
from chatplate.chat.checks.fixes import FIXABLE, Repair, repair
from chatplate.chat.checks.suite import check_template
from chatplate.chat.tokens import TokenTable
from chatplate.web.dashboard import diffs


@dataclass(frozen=True)
class FindingsAndFix:
    findings: Sequence[Finding]
    fix: Repair | None = None
    fix_rows: Sequence[diffs.DiffRow] = ()


def check(source: str, tokenizer: TokenTable | None) -> FindingsAndFix:
    findings = check_template(source, tokenizer).findings
    if not any(finding.code in FIXABLE for finding in findings) or (fix := repair(source, tokenizer)).source == source:
        return FindingsAndFix(findings)
    return FindingsAndFix(findings, fix, diffs.rows(source, fix.source, diffs.match_deadline(), as_prompts=False))
