"""`check --fix`: plans the edits to one target, and writes them where it is local."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from chatplate.chat.checks.findings import CheckResult
from chatplate.chat.checks.fixes import Repair, repair
from chatplate.chat.source_diff import source_diff
from chatplate.chat.tokens import TokenTable
from chatplate.cli.check_targets import Fix, Target, TargetResult, check_target, gguf_target
from chatplate.files import BOM, read_exactly, replace_files
from chatplate.hub import edit
from chatplate.hub.adapters import with_base
from chatplate.hub.checkpoint import GENERATION_CONFIG, Checkpoint, open_folder
from chatplate.hub.gguf import is_gguf
from chatplate.hub.gguf_edit import gguf_edit
from chatplate.hub.settings_checks import files_with_bom
from chatplate.hub.template_files import Copy, in_file

_STOPS = "eos_mismatch"


@dataclass
class _Plan:
    repairs: dict[Copy, Repair]
    stop_ids: list[int]
    # What is done beyond those repairs.
    codes: list[str] = field(default_factory=list)
    diffs: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)


def fix_target(
    target: Target, given: TokenTable | None, ignored: Container[str], output: Path | None
) -> tuple[Target, list[TargetResult]]:
    """Fixes a target and checks it again as it is on disk, so that a fix which was not written hides nothing."""
    target = _read_again(target)  # an earlier argument may have stood for the same files
    in_use = [*target.files.in_use, *target.processor_copies]
    repairs = {copy: repair(copy.source, given or target.tokenizer, ignored) for copy in in_use}
    plan = _Plan(repairs, [] if given or _STOPS in ignored else _stop_ids(target, repairs))
    checkpoint = target.files.checkpoint
    if target.gguf:
        _fix_gguf(target.gguf, plan, output)
        target = gguf_target(output) if output and plan.written else target
    elif checkpoint and not checkpoint.revision:
        _fix_folder(target, checkpoint, plan, ignored)
    else:
        _fix_file(plan)
    target = _read_again(target) if plan.written else target
    results = check_target(target, given)
    for result, copy in zip(results, target.copies_to_check, strict=False):
        old = next((one for one, done in repairs.items() if (one.name, done.source) == (copy.name, copy.source)), copy)
        result.fix = _fix(old, plan, is_first=result is results[0])
    return target, results


def _read_again(target: Target) -> Target:
    checkpoint = target.files.checkpoint
    if checkpoint and not checkpoint.revision:
        return replace(target, files=with_base(open_folder(Path(checkpoint.name))))
    path = next((copy.path for copy in target.files.copies if copy.path), None)
    return replace(target, files=in_file(path)) if path and path.is_file() else target


def _fix(copy: Copy, plan: _Plan, *, is_first: bool) -> Fix | None:
    done = plan.repairs.get(copy) or Repair(copy.source, CheckResult(findings=[]), [], 0, 0)
    codes, diffs = (plan.codes, plan.diffs) if is_first else ([], [])
    if not (done.fixed_codes or codes):
        return None
    return Fix(
        mended=[*done.fixed_codes, *codes],
        diff="\n".join(filter(None, [source_diff(copy.source, done.source, copy.file, copy.file), *diffs])),
        source=done.source,
        written=plan.written if copy.path or not done.fixed_codes or is_gguf(copy.file) else [],
        unchanged_conversations=done.unchanged,
        changed_conversations=done.changed,
    )


def _stop_ids(target: Target, repairs: Mapping[Copy, Repair]) -> list[int]:
    """The ids to add to eos_token_id: the templates' stop tokens, where those are beyond doubt."""
    if (table := target.tokenizer) is None:
        return []
    results = [one.result for one in repairs.values()]
    findings = [finding for result in results for finding in result.findings]
    if not any(finding.code == _STOPS for finding in findings + target.settings_findings):
        return []
    numbers = (table.stop_id_of(stop) for result in results if _has_sure_stops(result) for stop in result.stop_tokens)
    return [one for one in dict.fromkeys(numbers) if one is not None and one < (table.embeddings or one + 1)]


def _has_sure_stops(result: CheckResult) -> bool:
    is_unclosed = result.format is None and any(one.code == "end_of_turn_missing" for one in result.findings)
    return not (is_unclosed or result.security_findings)


def _fix_gguf(path: Path, plan: _Plan, output: Path | None) -> None:
    templates = {copy.name: one.source for copy, one in plan.repairs.items() if one.fixed_codes}
    diff = gguf_edit(path, {}, plan.stop_ids).diff if plan.stop_ids else ""
    if diff:
        plan.codes.append(_STOPS)
        plan.diffs.append(diff.rstrip("\n"))
    if output and (templates or diff):
        gguf_edit(path, templates, plan.stop_ids).write(output)
        plan.written.append(str(output))


def _fix_file(plan: _Plan) -> None:
    """Writes the fixes to a template file, or to a JSON file that is in no checkpoint."""
    texts: dict[Path, str] = {}
    for copy, one in plan.repairs.items():
        if one.fixed_codes and copy.path and copy.is_whole_file:
            texts[copy.path] = one.source
        elif one.fixed_codes and copy.path:
            texts[copy.path] = edit.replace_template(
                texts.get(copy.path) or read_exactly(copy.path), copy.source, one.source
            )
    replace_files({path: text.encode() for path, text in texts.items()})
    plan.written += map(str, texts)


def _fix_folder(target: Target, checkpoint: Checkpoint, plan: _Plan, ignored: Container[str]) -> None:
    files = _template_edits(target, checkpoint, plan, ignored)
    if stops := edit.changed_files(checkpoint, {}, plan.stop_ids):
        plan.codes.append(_STOPS)
        plan.diffs.append(edit.diff_of(checkpoint, {GENERATION_CONFIG: stops[GENERATION_CONFIG]}).rstrip("\n"))
    if marked := [] if "file_does_not_load" in ignored else files_with_bom(checkpoint):
        plan.codes.append("file_does_not_load")
    without_bom = {file: checkpoint.path(file).read_bytes().removeprefix(BOM.encode()) for file in marked}
    plan.written += map(str, edit.write_files(checkpoint, without_bom | stops | files))


def _template_edits(target: Target, checkpoint: Checkpoint, plan: _Plan, ignored: Container[str]) -> dict[str, bytes]:
    """The edited template files. A copy that disagrees is overwritten, unless the one in use has errors."""
    files: dict[str, bytes] = {}
    apart = target.processor_copies
    for copy in apart:
        if plan.repairs[copy].fixed_codes:
            files[copy.file] = edit.changed_files(checkpoint, {copy.name: plan.repairs[copy].source})[copy.file]
    templates, kept = {}, {copy.file for copy in apart}
    for used in (copy for copy in target.files.in_use if copy.path):
        done = plan.repairs[used]
        unlike = [
            one for one in target.files.copies if one.name == used.name and not one.is_like(used) and one not in apart
        ]
        if "copies_disagree" in ignored or any(error.code != _STOPS for error in done.result.errors):
            kept |= {copy.file for copy in unlike}
        elif unlike:
            templates[used.name] = done.source
            plan.codes += ["copies_disagree"] * ("copies_disagree" not in plan.codes)
            plan.diffs += [source_diff(copy.source, done.source, copy.file, copy.file) for copy in unlike]
        if done.fixed_codes:
            templates[used.name] = done.source
    return files | {file: text for file, text in edit.changed_files(checkpoint, templates).items() if file not in kept}
