"""The round-trip check: transformers loads an edit before anyone gets it, and must give the verified tokens."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from chatplate.chat.checks.findings import refusal_for
from chatplate.chat.checks.suite import security_findings
from chatplate.chat.shape import as_parts
from chatplate.errors import InvalidInputError, UnavailableError
from chatplate.hub.checkpoint import GENERATION_CONFIG, NAMED_TEMPLATES_FOLDER, Checkpoint
from chatplate.hub.edit import EditRecord, edited_files, record_of, stops_to_add, tokenizer_holder
from chatplate.report import Report
from chatplate_workers.verify.conversations import FREE_CHATS

WALL_SECONDS = 300


def checked_record(checkpoint: Checkpoint, report: Report) -> EditRecord:
    try:
        return record_of(checkpoint, checked_files(checkpoint, report))
    except InvalidInputError as error:
        return EditRecord(fault=str(error))


def checked_files(checkpoint: Checkpoint, report: Report) -> dict[str, bytes]:
    assert report.template
    if refusal := refusal_for(security_findings(report.template.source)):
        raise InvalidInputError(f"{refusal} Run `chatplate check` on it to see where.", code="unsafe_template")
    files, holder = edited_files(checkpoint, report), tokenizer_holder(checkpoint)
    original = holder.fetch_tokenizer_and_config().absolute()
    with tempfile.TemporaryDirectory(prefix="chatplate-") as folder:
        Path(folder, NAMED_TEMPLATES_FOLDER).mkdir()
        for name in {*holder.small_files, *holder.template_files} - files.keys():
            Path(folder, name).symlink_to(holder.path(name).absolute())
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        fault = _load(
            original=str(original),
            edited=folder,
            prompts=[
                ([chat, as_parts(chat)], sample.prompt)
                for chat, sample in zip(FREE_CHATS, report.samples, strict=False)
            ],
            stops=list(stops_to_add(report).values()) if GENERATION_CONFIG in files else [],
        )
    if fault:
        raise InvalidInputError(f"The template was not added, because {fault}. Add it by hand.", code="edit_failed")
    return files


def _load(**task: object) -> str:
    # transformers puts no limits on a template, so it runs where there are some, and no secrets.
    command = [sys.executable, "-P", str(Path(__file__).with_name("child.py"))]
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "HF_HUB_OFFLINE": "1"}
    environment |= {name: os.environ[name] for name in os.environ.keys() & {"TZ"}}  # templates may write the date
    try:
        done = subprocess.run(
            command, input=json.dumps(task), env=environment, capture_output=True, text=True, timeout=WALL_SECONDS
        )
    except subprocess.TimeoutExpired:
        return "transformers took too long over the edited files"
    if done.returncode == -signal.SIGXCPU:
        return "transformers took too long over the edited files"
    if done.returncode:  # it reports the files' faults itself, so this is the machine's
        raise UnavailableError(f"The check of the edited files ended with status {done.returncode}. Try again.")
    return str(json.loads(done.stdout.splitlines()[-1]))
