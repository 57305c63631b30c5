"""Plans the writing of a chosen template into a local folder or GGUF file, after checking it against the tokenizer."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.suite import check_template
from chatplate.chat.template import with_plain_line_ends
from chatplate.chat.tokens import TokenTable
from chatplate.errors import InvalidInputError, NotFoundError
from chatplate.files import BOM
from chatplate.hub import edit, gguf
from chatplate.hub.adapters import with_base
from chatplate.hub.checkpoint import GENERATION_CONFIG, Checkpoint, open_checkpoint
from chatplate.hub.gguf_edit import gguf_edit
from chatplate.hub.template_files import in_file


@dataclass
class Plan:
    """What `apply` found and would write."""

    findings: list[Finding]  # errors and warnings
    stops: dict[str, int | None]  # with no id for one that is ordinary text
    diff: str = ""
    notes: list[str] = field(default_factory=list)
    write: Callable[[], list[Path]] = list  # after an error there is nothing to write

    @property
    def is_refused(self) -> bool:
        return any(finding.severity == Severity.ERROR for finding in self.findings)


def plan(target: str, templates: Mapping[str, str], output: Path | None = None) -> Plan:
    """Checks templates, given by name, and plans the edit. `output` is where a GGUF file's edited copy goes."""
    if not os.path.exists(os.path.expanduser(target)):
        raise NotFoundError(f"There is no folder or GGUF file {target}. Check the path, or download the model first.")
    checkpoint = open_checkpoint(target)
    # As Jinja2 reads them, so that other engines do too.
    templates = {name: with_plain_line_ends(source.removeprefix(BOM)) for name, source in templates.items()}
    ggufs = sorted(file for file in checkpoint.files if gguf.is_language_model(file))
    if checkpoint.gguf_file and (output or not checkpoint.has_tokenizer):
        if len(ggufs) > 1:
            raise InvalidInputError(f"{target} holds {len(ggufs)} GGUF files. Name one, such as {ggufs[0]}.")
        return _for_gguf(checkpoint.path(checkpoint.gguf_file), templates, output)
    if output:
        raise InvalidInputError(f"--output is for a GGUF file, and {target} is a folder. Drop it to edit the folder.")
    planned = _for_folder(checkpoint, templates)
    planned.notes += [f"{file} keeps its own template. Apply this one to it too, with --output." for file in ggufs]
    return planned


def _for_folder(checkpoint: Checkpoint, templates: Mapping[str, str]) -> Plan:
    edit.tokenizer_holder(checkpoint)
    table = with_base(checkpoint).load_tokenizer()
    planned = _checked(templates, table)
    if not planned.is_refused:
        files = edit.template_edit(checkpoint, templates, _ids(planned))
        planned.diff, planned.write = edit.diff_of(checkpoint, files), partial(edit.write_files, checkpoint, files)
        planned.notes += [edit.adapter_note(_ids(planned))] * (checkpoint.is_adapter and GENERATION_CONFIG in files)
    return planned


def _for_gguf(path: Path, templates: Mapping[str, str], output: Path | None) -> Plan:
    old = in_file(path)
    if (table := old.load_tokenizer()) is None:
        raise InvalidInputError(f"{path} has no vocabulary. Give a language model's GGUF file, or its first part.")
    planned = _checked(templates, table)
    if planned.is_refused:
        return planned
    change = gguf_edit(path, edit.with_other_names(templates, old.copies), _ids(planned))

    def write() -> list[Path]:
        if output is None:
            raise InvalidInputError(f"A GGUF file is edited in a copy. Name it with --output, such as new-{path.name}.")
        return [change.write(output)]

    planned.diff, planned.write = change.diff, write
    left = [text for text, token in planned.stops.items() if token is not None and token not in change.stop_ids]
    planned.notes += [f"The file has no key left for the stop {text}. Give it to the server." for text in left]
    return planned


def _checked(templates: Mapping[str, str], table: TokenTable | None) -> Plan:
    results = [check_template(source, table) for source in dict.fromkeys(templates.values())]
    # The edit adds the stops, and a note names those that it cannot.
    findings = [one for result in results for one in result.findings if one.code != "eos_mismatch"]
    stops = {text: table.stop_id_of(text) if table else None for result in results for text in result.stop_tokens}
    configured = table.stop_tokens if table else ()
    notes = [
        f"{text!r} ends a reply, but is no special token. Give it to the server as a stop string."
        for text, token in stops.items()
        if token is None and text not in configured
    ]
    return Plan([one for one in findings if one.severity != Severity.INFO], stops, notes=notes)


def _ids(planned: Plan) -> list[int]:
    return [token for token in planned.stops.values() if token is not None]
