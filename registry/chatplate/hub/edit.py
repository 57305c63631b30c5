"""The edit that gives a checkpoint a template and its stops: for `apply`, `--write`, `check --fix` and the bot."""

import difflib
import hashlib
import json
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from chatplate.chat.checks import probes
from chatplate.chat.checks.prober import STAND_IN_TOKENS
from chatplate.chat.rendering import render_all
from chatplate.errors import ChatplateError, InvalidInputError
from chatplate.files import BOM, replace_files
from chatplate.hub.adapters import open_base
from chatplate.hub.checkpoint import (
    ADAPTER_CONFIG,
    CONFIGS_WITH_TEMPLATES,
    GENERATION_CONFIG,
    NAMED_TEMPLATES_FOLDER,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    Checkpoint,
    named_templates,
)
from chatplate.hub.gguf import is_gguf
from chatplate.hub.json_text import set_key
from chatplate.hub.media import is_multimodal, require_media_kept
from chatplate.hub.template_files import Copy, in_checkpoint
from chatplate.hub.token_tables import listed, text_config
from chatplate.report import Report

_EOS = "eos_token_id"
_MODEL_CONFIGS = {"config.json", GENERATION_CONFIG, ADAPTER_CONFIG}


@dataclass(frozen=True)
class EditRecord:
    """What a proposal keeps of an edit, or the fault that rules it out."""

    hashes: dict[str, str] = field(default_factory=dict)
    diff: str = ""
    fault: str | None = None


def edited_files(checkpoint: Checkpoint, report: Report) -> dict[str, bytes]:
    """The files that change when a report's verified template is added, with their new content."""
    assert report.template
    return template_edit(checkpoint, {"default": report.template.source}, list(stops_to_add(report).values()))


def template_edit(checkpoint: Checkpoint, templates: Mapping[str, str], stop_ids: Sequence[int]) -> dict[str, bytes]:
    """The files that change when these templates, by name, take the place of whatever the checkpoint has."""
    holder = tokenizer_holder(checkpoint)
    old = in_checkpoint(holder)
    if is_multimodal(base := _base(checkpoint)) or is_multimodal(checkpoint):
        inherited = [] if base is checkpoint else in_checkpoint(base).copies
        require_media_kept(checkpoint.name, templates["default"], replace(old, copies=[*old.copies, *inherited]))
    copied = set() if holder is checkpoint else holder.small_files - _MODEL_CONFIGS
    files = {name: holder.path(name).read_bytes() for name in copied}
    own = [copy for copy in old.copies if not is_gguf(copy.file)]
    return files | changed_files(checkpoint, with_other_names(templates, own), stop_ids, add_copies=True)


def tokenizer_holder(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint itself, or the base of a local adapter with no tokenizer. The edit then copies the base's."""
    holder = checkpoint if checkpoint.has_tokenizer or checkpoint.revision else _base(checkpoint)
    if not holder.has_tokenizer:
        raise InvalidInputError(
            f"{checkpoint.name} has no tokenizer to hold a template. Save its base model's tokenizer beside it."
        )
    return holder


def with_other_names(templates: Mapping[str, str], old: Sequence[Copy]) -> dict[str, str]:
    """Adds the old named templates, such as tool_use. One in another format is replaced by the new default."""
    new, replaced = templates["default"], {copy.source for copy in old if copy.name == "default"}
    others: dict[str, str] = {}
    for copy in old:
        if copy.name not in templates and copy.name not in others:
            stays = copy.source not in replaced and _has_same_delimiters(copy.source, new)
            others[copy.name] = copy.source if stays else new
    return {**templates, **others}


def _has_same_delimiters(first: str, second: str) -> bool:
    plain = replace(probes.SECOND_PROMPT, variables=STAND_IN_TOKENS)
    chats = [plain, replace(plain, tools=probes.tools(), documents=[])]  # some do not render without these
    prompts = [next(filter(None, (one.text for one in render_all(source, chats))), "") for source in (first, second)]
    gaps = {prompt.partition(probes.QUESTION)[2].partition(probes.FOLLOW_UP)[0] for prompt in prompts}
    return len(gaps) == 1 and all(gaps)


def changed_files(
    checkpoint: Checkpoint, templates: Mapping[str, str], stop_ids: Sequence[int] = (), *, add_copies: bool = False
) -> dict[str, bytes]:
    """The new content of each file that holds a copy of these templates, or lacks one of these stops.

    `add_copies` writes both the config's key, for old transformers and llama.cpp, and the file, for new transformers.
    """
    texts = {GENERATION_CONFIG: _with_stops(checkpoint, stop_ids)}
    for file in CONFIGS_WITH_TEMPLATES:
        is_wanted = add_copies and file == TOKENIZER_CONFIG
        holder = tokenizer_holder(checkpoint) if is_wanted else checkpoint
        old = named_templates(holder.settings(file).get("chat_template"))
        new = old | {name: source for name, source in templates.items() if is_wanted or name in old}
        if new != old or holder is not checkpoint:
            items = [{"name": name, "template": source} for name, source in new.items()]
            entry = new["default"] if new.keys() == {"default"} else items
            texts[file] = set_key(holder.read(file).removeprefix(BOM) or "{}\n", "chat_template", entry)
    for name, source in templates.items():
        file = TEMPLATE_FILE if name == "default" else f"{NAMED_TEMPLATES_FOLDER}/{name}.jinja"
        if add_copies and not re.fullmatch(r"\w[\w .-]{0,99}", name):
            raise InvalidInputError(f"A template is named {name[:100]!r}, which no file can be. Rename it.")
        if add_copies or file in checkpoint.files:
            texts[file] = source
    return {name: text.encode() for name, text in texts.items() if text and text != checkpoint.read(name)}


def stops_to_add(report: Report) -> dict[str, int]:
    """The ids to add to eos_token_id, by token: the stops at which generation does not end yet."""
    stops = zip(report.stop_tokens, report.stop_token_ids or [], strict=False)
    return {text: token for text, token in stops if token is not None and text in report.unconfigured_stop_tokens}


def stops_left(report: Report, edited: Container[str]) -> list[str]:
    """The stops at which generation still does not end, once these files are edited."""
    added = stops_to_add(report) if GENERATION_CONFIG in edited else {}
    return [text for text in report.unconfigured_stop_tokens if text not in added]


def adapter_note(stop_ids: Sequence[int]) -> str:
    return (
        f"transformers gives an adapter its base model's {GENERATION_CONFIG}. Pass eos_token_id={list(stop_ids)} "
        "to generate, and copy the adapter's file along when you merge it."
    )


def _with_stops(checkpoint: Checkpoint, stop_ids: Sequence[int]) -> str | None:
    # transformers gives an adapter its base's settings, so a pull request with this file would promise too much.
    if not stop_ids or (checkpoint.is_adapter and checkpoint.revision):
        return None
    model = checkpoint if GENERATION_CONFIG in checkpoint.files else _base(checkpoint)
    config, generation = text_config(model), model.settings(GENERATION_CONFIG)
    old = listed(generation.get(_EOS, config.get(_EOS)))
    stops = [token for token in old if type(token) is int]  # transformers cannot load anything else
    stops += [token for token in dict.fromkeys(stop_ids) if token not in stops]
    text = model.read(GENERATION_CONFIG).removeprefix(BOM)
    if stops == old and (_EOS in generation or not text):
        return None
    if text:
        return set_key(text, _EOS, stops)
    # A new file hides config.json's ids from transformers, so it repeats them.
    kept = {key: config[key] for key in ("bos_token_id", "pad_token_id") if config.get(key) is not None}
    return json.dumps(kept | {_EOS: stops}, indent=2) + "\n"


def _base(checkpoint: Checkpoint) -> Checkpoint:
    """An adapter's base model, or the checkpoint itself."""
    try:
        return open_base(checkpoint) if checkpoint.is_adapter else checkpoint
    except ChatplateError:
        if checkpoint.revision or not checkpoint.has_tokenizer:
            raise
        return checkpoint  # its base is often a path on the machine that trained it


def hashes_of(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def record_of(checkpoint: Checkpoint, files: Mapping[str, bytes]) -> EditRecord:
    return EditRecord(hashes_of(files), diff_of(checkpoint, files))


def diff_of(checkpoint: Checkpoint, files: Mapping[str, bytes]) -> str:
    """The edit as a git diff. Call it before the files are written. A vocabulary that is copied in is only named."""
    return "".join(
        text_diff(name, checkpoint.read(name) if name in checkpoint.files else None, content.decode())
        if name in checkpoint.files or name.endswith((".jinja", "_config.json"))
        else f"Files /dev/null and b/{name} differ\n"
        for name, content in sorted(files.items())
    )


def text_diff(name: str, old: str | None, new: str) -> str:
    # splitlines would also break at characters that git does not
    before, after = (re.findall(r".*\n|.+", text) for text in (old or "", new))
    lines = difflib.unified_diff(before, after, "/dev/null" if old is None else f"a/{name}", f"b/{name}")
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def write_files(checkpoint: Checkpoint, files: Mapping[str, bytes]) -> list[Path]:
    """Edits a local folder."""
    placed = {checkpoint.path(name): content for name, content in files.items()}
    replace_files(placed, within=Path(checkpoint.name))
    return list(placed)


def replace_template(config: str, old: str, new: str) -> str:
    """Replaces a template in the text of a JSON file, whether that holds one or several by name."""

    def swap(string: re.Match[str]) -> str:
        return json.dumps(new, ensure_ascii=False) if json.loads(string[0]) == old else string[0]

    return re.sub(r'"(?:[^"\\]|\\.)*+"', swap, config)
