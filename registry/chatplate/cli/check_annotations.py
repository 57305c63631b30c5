"""Findings as annotations for CI: GitHub's workflow commands, and SARIF 2.1.0."""

import os
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from chatplate.chat.checks.findings import Finding, Severity
from chatplate.cli.check_targets import TargetResult
from chatplate.cli.output import printable
from chatplate.files import read_exactly

_MESSAGE_ESCAPES = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_PROPERTY_ESCAPES = _MESSAGE_ESCAPES | {":": "%3A", ",": "%2C"}


def github_commands(results: Sequence[TargetResult], *, with_notes: bool) -> Iterator[str]:
    for finding, path, line, text in _annotations(results):
        if with_notes or finding.severity != Severity.INFO:
            level = "notice" if finding.severity == Severity.INFO else finding.severity
            properties = ({"file": path, "line": str(line)} if path else {}) | {"title": finding.code}
            listed = ",".join(f"{key}={_escaped(value, _PROPERTY_ESCAPES)}" for key, value in properties.items())
            yield f"::{level} {listed}::{_escaped(text, _MESSAGE_ESCAPES)}"


def _escaped(text: str, escapes: dict[str, str]) -> str:
    """Escapes text for a workflow command, so that a template's words cannot start one of their own."""
    return printable(text.translate(str.maketrans(escapes)))


def sarif_log(results: Sequence[TargetResult]) -> dict[str, Any]:
    entries = []
    for finding, path, line, text in _annotations(results):
        uri = Path(path).as_uri() if Path(path).is_absolute() else quote(path)
        place = {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": line}}}
        level = "note" if finding.severity == Severity.INFO else finding.severity
        message = {"text": text}
        entries.append({"ruleId": finding.code, "level": level, "message": message, "locations": [place] * bool(path)})
    codes = sorted({finding.code for result in results for finding in result.findings})
    rules = [{"id": code, "shortDescription": {"text": code.replace("_", " ").capitalize()}} for code in codes]
    driver = {"name": "chatplate", "version": version("chatplate"), "rules": rules}
    return {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{"tool": {"driver": driver}, "results": entries}],
    }


def _annotations(results: Sequence[TargetResult]) -> Iterator[tuple[Finding, str, int, str]]:
    """Yields (finding, file, line, text). The file is empty for a template that is not local."""
    for result in results:
        for finding in result.findings:
            file, line, text = finding.file or result.file, finding.line or 1, f"{finding.message} {finding.remedy}"
            if not (file and os.path.isfile(file)):
                yield finding, "", line, f"{result.target}: {text}"
                continue
            if not finding.file and file.lower().endswith((".json", ".gguf")):
                text = f"Line {finding.line} of the template: {text}" if finding.line else text
                before = read_exactly(Path(file)).partition('"chat_template"')[0] if file.endswith(".json") else ""
                line = before.count("\n") + 1
            # Both consumers find a file by its path in the repository.
            path = Path(file).parent.resolve() / Path(file).name
            path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
            yield finding, path.as_posix(), line, text
