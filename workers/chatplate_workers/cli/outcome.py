"""What `infer` and `verify` do with a verdict: write its template, record it, and print it."""

import json
import shlex
from contextlib import suppress

import click

from chatplate.cli.output import echo_diff, printable
from chatplate.cli.references import resolve_template
from chatplate.errors import ChatplateError, InvalidInputError
from chatplate.hub import edit
from chatplate.hub.checkpoint import GENERATION_CONFIG, TEMPLATE_FILE, Checkpoint, open_on_hub
from chatplate.hub.ids import is_hub_id
from chatplate.hub.template_files import in_checkpoint
from chatplate.report import Report, ToolsVerdict, Verdict
from chatplate.settings import load_settings
from chatplate.snippets import Snippets
from chatplate_workers.cli import report_view
from chatplate_workers.round_trip import checked_files


def is_good(report: Report) -> bool:
    return report.verdict == Verdict.VERIFIED and report.tools_verdict != ToolsVerdict.MISMATCH


def require_writable(checkpoint: Checkpoint) -> None:
    """Refuses --write for a GGUF file or a Hub model, before any weights are loaded."""
    if checkpoint.gguf_file:
        raise InvalidInputError(
            "--write does not edit a GGUF file. Drop it, and give the verified template to "
            "`chatplate apply FILE.gguf --template TEMPLATE --output NEW.gguf`."
        )
    if checkpoint.revision:
        raise InvalidInputError("--write edits a local folder. Download the model, or drop --write.")


def after_mismatch(shipped: Report, inferred: Report) -> Report:
    """Chooses the inferred report over the shipped template's mismatch, unless that would lose tool support."""
    is_turn_format = shipped.verdict == Verdict.MISMATCH
    if not is_good(inferred) or not (is_turn_format or inferred.tools_verdict == ToolsVerdict.VERIFIED):
        shipped.reasons.append("No other template was verified in its place, so nothing was written.")
        return shipped
    cause = shipped.reasons[0] if is_turn_format else next(iter(shipped.tools_reasons), "")
    inferred.reasons.insert(1, f"The template that it shipped was a mismatch. {cause}")
    return inferred


def conclude(
    checkpoint: Checkpoint,
    report: Report,
    *,
    write: bool,
    as_json: bool,
    revision: str | None,
    base: str | None,
    ignore_template: bool = False,
) -> None:
    """Writes or records the result and prints it, even if that fails. Exits with 1 unless the verdict is good."""
    written: list[str] = []
    try:
        if write and is_good(report):
            written = _write(checkpoint, report)
        elif checkpoint.revision and report.verdict not in (Verdict.HAS_TEMPLATE, Verdict.UNSUPPORTED):
            _record(checkpoint, report, revision, base, ignore_template=ignore_template)
    finally:
        if as_json:
            printed = report.model_dump(mode="json") | ({"written": written} if write else {})
            click.echo(json.dumps(printed, ensure_ascii=False, indent=2))
        else:
            report_view.show(report)
    if not is_good(report):
        raise click.exceptions.Exit(1)
    if not (as_json or write):
        _show_next_steps(checkpoint, report)


def _write(checkpoint: Checkpoint, report: Report) -> list[str]:
    if report.subject == "shipped":  # its own template is right, so at most a stop is missing
        files = edit.changed_files(checkpoint, {}, list(edit.stops_to_add(report).values()))
    else:
        files = checked_files(checkpoint, report)
    diff, written = edit.diff_of(checkpoint, files), list(map(str, edit.write_files(checkpoint, files)))
    echo_diff(diff, err=True)
    click.echo(printable("\n".join(f"Wrote {path}" for path in written) or "Nothing needed to change."), err=True)
    if checkpoint.is_adapter and GENERATION_CONFIG in files:
        click.echo(edit.adapter_note([token for token in report.stop_token_ids or [] if token is not None]), err=True)
    report.unconfigured_stop_tokens = edit.stops_left(report, files)
    return written


def _record(
    checkpoint: Checkpoint, report: Report, revision: str | None, base: str | None, *, ignore_template: bool
) -> None:
    """Records the verdict in this machine's store, if there is one."""
    if not (settings := load_settings()).has_store():
        return
    from chatplate.services import verifications
    from chatplate.services.registry import Registry

    if base and not is_hub_id(base):  # the store's evidence is public, and a folder's path is not
        text = report.model_dump_json().replace(json.dumps(base, ensure_ascii=False)[1:-1], "a local folder")
        report, base = Report.model_validate_json(text), None
    head = open_on_hub(checkpoint.name).revision if revision else checkpoint.revision
    assert checkpoint.revision
    assert head
    inspection = verifications.Inspection(
        checkpoint.name, checkpoint.revision, head, checkpoint.restricted, checkpoint.shipped_template
    )
    verifications.record_local(
        Registry(settings), inspection, report, revision=revision, base=base, ignore_template=ignore_template
    )
    click.echo("Recorded in this machine's store, for `lookup`, `lock` and `attach`.", err=True)


def _show_next_steps(checkpoint: Checkpoint, report: Report) -> None:
    if checkpoint.revision:
        snippets = Snippets(report.model, report.revision, report.stop_tokens, report.stop_token_ids, report.packaging)
        steps = {
            "Save the template": _saving(checkpoint, report),
            "transformers": snippets.transformers(),
            "vLLM": snippets.vllm(),
            "llama.cpp": snippets.llama_cpp(),
        }
    elif report.subject != "shipped":
        name = _published_name(report)
        output = ["--output", f"new-{checkpoint.gguf_file}"] * bool(checkpoint.gguf_file)
        steps = {} if name else {"Save the template": _saving(checkpoint, report, "verified.jinja")}
        steps["Write it into the checkpoint"] = shlex.join(
            ["chatplate", "apply", checkpoint.name, "--template", name or "verified.jinja", *output]
        )
    else:
        return
    for heading, lines in steps.items():
        click.echo(printable(f"\n# {heading}\n{lines}"))


def _saving(checkpoint: Checkpoint, report: Report, file: str = TEMPLATE_FILE) -> str:
    """A command that writes the verified template to a file."""
    assert report.template
    source = report.template.source
    if name := _published_name(report):
        return f"chatplate convert {shlex.quote(name)} --to jinja > {file}"
    if checkpoint.revision and in_checkpoint(checkpoint).templates.get("default") == source:
        return f"chatplate convert {shlex.quote(checkpoint.name)} --revision {checkpoint.revision} --to jinja > {file}"
    end = f"END_{report.template.sha256[:32]}"  # no template can hold a line with its own hash
    body = source.removesuffix("\n")  # Jinja ignores a last newline
    return f"cat > {file} <<'{end}'\n{body}\n{end}"


def _published_name(report: Report) -> str | None:
    """NAME@VERSION, if that gives these very bytes."""
    if report.template and report.template.version:
        with suppress(ChatplateError):
            name = f"{report.template.name}@{report.template.version}"
            return name if resolve_template(name).source == report.template.source else None
    return None
