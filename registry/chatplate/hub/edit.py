"""The edit that gives a checkpoint its template. A pull request and `infer --write` make the same one."""

import difflib
import hashlib
import json
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from chatplate.errors import InvalidInputError
from chatplate.files import replace_files
from chatplate.hub.checkpoint import GENERATION_CONFIG, TEMPLATE_FILE, TOKENIZER_CONFIG, Checkpoint
from chatplate.report import Report

_EOS = "eos_token_id"
_BETWEEN_VALUES = re.compile(r"[\s,:]*")


@dataclass(frozen=True)
class EditRecord:
    """What a proposal keeps of an edit, or the fault that rules it out."""

    hashes: dict[str, str] = field(default_factory=dict)
    diff: str = ""
    fault: str | None = None


def edited_files(checkpoint: Checkpoint, report: Report) -> dict[str, bytes]:
    """Two copies: old transformers and llama.cpp read the key, and new transformers prefers the file."""
    assert report.template
    if not checkpoint.has_tokenizer:
        raise InvalidInputError(
            f"{checkpoint.name} has no tokenizer to hold a template. Save its base model's tokenizer beside it."
        )
    source = report.template.source
    texts = {
        GENERATION_CONFIG: _with_stops(checkpoint, report),
        TOKENIZER_CONFIG: set_key(_text(checkpoint, TOKENIZER_CONFIG) or "{}\n", "chat_template", source),
        TEMPLATE_FILE: source,
    }
    return {name: text.encode() for name, text in texts.items() if text}


def stops_to_add(report: Report) -> dict[str, int]:
    """The stops that are one token, and at which generation does not end."""
    stops = zip(report.stop_tokens, report.stop_token_ids or [], strict=False)
    return {text: token for text, token in stops if token is not None and text in report.unconfigured_stop_tokens}


def stops_left(report: Report, edited: Container[str]) -> list[str]:
    """Those at which generation still does not end, once these files are edited."""
    added = stops_to_add(report) if GENERATION_CONFIG in edited else {}
    return [text for text in report.unconfigured_stop_tokens if text not in added]


def _with_stops(checkpoint: Checkpoint, report: Report) -> str | None:
    added, text = list(stops_to_add(report).values()), _text(checkpoint, GENERATION_CONFIG)
    if not added or checkpoint.is_adapter:  # an adapter generates with its base model's settings
        return None
    config = checkpoint.settings("config.json")
    config = config["text_config"] | config if isinstance(config.get("text_config"), dict) else config
    old = checkpoint.settings(GENERATION_CONFIG).get(_EOS, config.get(_EOS))
    old = old if isinstance(old, list) else [] if old is None else [old]
    stops = [*old, *(token for token in added if token not in old)]
    if text:
        return set_key(text, _EOS, stops)
    # A new file hides config.json's ids from transformers, so it repeats them.
    kept = {key: config[key] for key in ("bos_token_id", "pad_token_id") if config.get(key) is not None}
    return json.dumps(kept | {_EOS: stops}, indent=2) + "\n"


def _text(checkpoint: Checkpoint, file: str) -> str:
    return checkpoint.path(file).read_bytes().decode() if file in checkpoint.files else ""


def set_key(config: str, name: str, value: object) -> str:
    """Edits the text of a JSON object, so that every other byte stays as its owner wrote it."""
    written, decoder = json.dumps(value, ensure_ascii=False), json.JSONDecoder()
    opened = config.index("{") + 1
    end, old_span = opened, None
    while config[start := _next_value(config, end)] != "}":
        key, end = decoder.raw_decode(config, start)
        _, end = decoder.raw_decode(config, start := _next_value(config, end))
        if key == name:
            old_span = slice(start, end)
    if old_span:
        return config[: old_span.start] + (_extended(config[old_span], value) or written) + config[old_span.stop :]
    member = f'"{name}": {written}'
    if end == opened:
        return f"{config[:opened]}\n  {member}\n{config[start:]}"
    return _appended(config, opened, end, [member])


def _extended(old_text: str, new: object) -> str | None:
    """A list that only grows keeps its layout."""
    old = json.loads(old_text)
    if not (old and isinstance(old, list) and isinstance(new, list) and new[: len(old)] == old):
        return None
    return _appended(old_text, 1, len(old_text[:-1].rstrip()), [json.dumps(item) for item in new[len(old) :]])


def _appended(text: str, opened: int, end: int, items: list[str]) -> str:
    indent = text[opened : _next_value(text, opened)] or " "
    return text[:end] + "".join(f",{indent}{item}" for item in items) + text[end:]


def _next_value(text: str, position: int) -> int:
    between = _BETWEEN_VALUES.match(text, position)
    assert between
    return between.end()


def hashes_of(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def record_of(checkpoint: Checkpoint, files: Mapping[str, bytes]) -> EditRecord:
    def lines(text: str) -> list[str]:
        return re.findall(r".*\n|.+", text)  # splitlines would also break at characters that git does not

    diff = (
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
        for name, content in sorted(files.items())
        for line in difflib.unified_diff(
            lines(_text(checkpoint, name)),
            lines(content.decode()),
            f"a/{name}" if name in checkpoint.files else "/dev/null",
            f"b/{name}",
        )
    )
    return EditRecord(hashes_of(files), "".join(diff))


def write_files(checkpoint: Checkpoint, files: Mapping[str, bytes]) -> list[Path]:
    """Edits a local folder."""
    placed = {checkpoint.path(name): content for name, content in files.items()}
    replace_files(placed, within=Path(checkpoint.name))
    return list(placed)


def replace_template(config: str, old: str, new: str) -> str:
    """In the text of a JSON file, whether it holds one template or several by name."""

    def swap(string: re.Match[str]) -> str:
        return json.dumps(new, ensure_ascii=False) if json.loads(string[0]) == old else string[0]

    return re.sub(r'"(?:[^"\\]|\\.)*+"', swap, config)
