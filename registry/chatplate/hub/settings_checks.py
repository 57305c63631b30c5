"""Checks that a checkpoint's settings files load in transformers, and agree about its tokens."""

import os
from collections.abc import Iterator
from typing import Any

from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.tokens import TokenTable
from chatplate.errors import InvalidInputError
from chatplate.files import BOM
from chatplate.hub.checkpoint import GENERATION_CONFIG, TOKENIZER_CONFIG, Checkpoint
from chatplate.hub.template_files import SETTINGS_FILES
from chatplate.hub.token_tables import FAST_TOKENIZER, SPECIAL_TOKENS_MAP, listed, special_tokens_in, text_config

_CONFIG, _ADDED_TOKENS = "config.json", "added_tokens.json"
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")  # the others have an EOS of their own
_ROLES = ("bos", "eos", "pad")
_SAVE_AGAIN = "Make them agree, or save the tokenizer and the model again with save_pretrained."
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), (str, dict)),
    **dict.fromkeys(("additional_special_tokens", "extra_special_tokens"), (list, dict)),
    "model_max_length": (int, float),
}

_Fault = tuple[str, Severity, str, str, str, str]  # code, severity, file, the key in it, message, remedy


def check_settings(checkpoint: Checkpoint, table: TokenTable | None) -> list[Finding]:
    """Checks the files against one another and against `table`, the checkpoint's own tokenizer."""
    faults = [*_loading(checkpoint, table)]
    if table and not table.is_gguf:
        faults += [*_tokenizer_files(checkpoint, table), *_token_ids(checkpoint, table), *_stops(checkpoint, table)]
    return [
        Finding(
            code=code,
            severity=severity,
            message=message,
            remedy=remedy,
            file=file if checkpoint.revision else str(checkpoint.path(file)),
            line=_line_of(checkpoint, file, key),
        )
        for code, severity, file, key, message, remedy in faults
    ]


def unreadable_settings(checkpoint: Checkpoint) -> list[Finding]:
    """The settings and template files that cannot be read even here. Nothing else can be checked until they can."""
    findings = []
    for file in (*filter(checkpoint.files.__contains__, SETTINGS_FILES), *checkpoint.template_files):
        try:
            checkpoint.settings(file) if file in SETTINGS_FILES else checkpoint.read(file)
        except InvalidInputError as error:
            remedy = "Restore it, or save it again with save_pretrained. For a Git LFS pointer, run `git lfs pull`."
            path = str(checkpoint.path(file))
            findings.append(
                Finding(
                    code="file_does_not_load", severity=Severity.ERROR, message=str(error), remedy=remedy, file=path
                )
            )
    return findings


def files_with_bom(checkpoint: Checkpoint) -> list[str]:
    """The JSON files that start with a BOM, which transformers takes for a syntax error."""
    found = []
    for file in filter(checkpoint.files.__contains__, SETTINGS_FILES):
        is_unread = file == "vocab.json" and FAST_TOKENIZER in checkpoint.files
        if not is_unread and os.path.isfile(checkpoint.path(file)):
            with checkpoint.path(file).open("rb") as opened:
                found += [file] * (opened.read(3) == BOM.encode())
    return found


def _line_of(checkpoint: Checkpoint, file: str, key: str) -> int | None:
    text = checkpoint.read(file) if key else ""
    return text.count("\n", 0, start) + 1 if (start := text.find(f'"{key}"')) >= 0 else None


def _loading(checkpoint: Checkpoint, table: TokenTable | None) -> Iterator[_Fault]:
    code = "file_does_not_load"
    for file in files_with_bom(checkpoint):
        message = f"{file} starts with a byte order mark (BOM), so transformers cannot load it."
        yield code, Severity.ERROR, file, "", message, "Save it as UTF-8 with no BOM, as `check --fix` does."
    for file, key, expected in _mistyped(checkpoint):
        message = f"transformers cannot load or use {key} in {file}: it must be {expected}."
        yield code, Severity.ERROR, file, key, message, f"Make it {expected}."
    if table and table.load_encoder and FAST_TOKENIZER in checkpoint.files:
        try:
            table.load_encoder()
        except InvalidInputError as error:
            yield code, Severity.ERROR, FAST_TOKENIZER, "", str(error), "Save the tokenizer again."
    if "chat_template.json" in checkpoint.files and any("/" in file for file in checkpoint.template_files):
        message = "A processor refuses to load chat_template.json beside additional_chat_templates."
        yield code, Severity.ERROR, "chat_template.json", "", message, "Move its template to chat_template.jinja."


def _mistyped(checkpoint: Checkpoint) -> Iterator[tuple[str, str, str]]:
    config = checkpoint.settings(TOKENIZER_CONFIG)
    for key, kinds in _TYPES.items():
        value = config.get(key)
        is_untagged = key.endswith("_token") and isinstance(value, dict) and value.get("__type") != "AddedToken"
        if is_untagged or not (value is None or isinstance(value, kinds)):
            yield TOKENIZER_CONFIG, key, {str: "a string", list: "a list", int: "a number"}[kinds[0]]
    for key in ("padding_side", "truncation_side"):
        if config.get(key, "left") not in ("left", "right"):
            yield TOKENIZER_CONFIG, key, '"left" or "right"'
    entries = config.get("chat_template")
    is_named = not isinstance(entries, list) or all(isinstance(one, dict) and "name" in one for one in entries)
    if not (is_named or checkpoint.template_files):
        yield TOKENIZER_CONFIG, "chat_template", "a string, or a list of objects with a name and a template"
    for file, settings in _model_settings(checkpoint).items():
        for key in (f"{role}_token_id" for role in _ROLES):
            if not all(type(number) is int for number in listed(settings.get(key))):
                yield file, key, "a token's id, which is a whole number"


def _model_settings(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    return {_CONFIG: text_config(checkpoint), GENERATION_CONFIG: checkpoint.settings(GENERATION_CONFIG)}


def _tokenizer_files(checkpoint: Checkpoint, table: TokenTable) -> Iterator[_Fault]:
    code, config = "token_settings_disagree", checkpoint.settings(TOKENIZER_CONFIG)
    named, older = special_tokens_in(config), special_tokens_in(checkpoint.settings(SPECIAL_TOKENS_MAP))
    for key in sorted(named.keys() & older.keys()):
        if named[key] != older[key]:
            message = f"{key} is {named[key]} in {TOKENIZER_CONFIG}, but {older[key]} in {SPECIAL_TOKENS_MAP}."
            yield code, Severity.WARNING, SPECIAL_TOKENS_MAP, key, f"{message} Tools read either.", _SAVE_AGAIN
    if FAST_TOKENIZER in checkpoint.files:
        decoder, older_ids = config.get("added_tokens_decoder") or {}, checkpoint.settings(_ADDED_TOKENS)
        declared = [(TOKENIZER_CONFIG, number, token["content"], number) for number, token in decoder.items()]
        declared += [(_ADDED_TOKENS, text, text, number) for text, number in older_ids.items()]
        for file, key, text, number in declared:
            if text.strip() and str(table.id_of(text)) != str(number):
                message = f"{file} gives {text} the id {number}, but {FAST_TOKENIZER} does not."
                yield code, Severity.WARNING, file, key, message, _SAVE_AGAIN
                break
        if named.get("bos_token") and config.get("add_bos_token", table.adds_bos) not in (table.adds_bos, None):
            does = "adds" if table.adds_bos else "does not add"
            message = f"add_bos_token is {str(not table.adds_bos).lower()}, but {FAST_TOKENIZER} {does} BOS."
            yield code, Severity.WARNING, TOKENIZER_CONFIG, "add_bos_token", message, _SAVE_AGAIN
    for key, text in table.special_tokens.items():
        if text and table.vocabulary and table.id_of(text) is None:
            message = f"{key} is {text}, which the vocabulary lacks, so transformers adds it with an untrained id."
            yield (
                code,
                Severity.WARNING,
                TOKENIZER_CONFIG,
                key,
                message,
                "Name a token that the model was trained with.",
            )
    if "eos_token" not in table.special_tokens and config.get("tokenizer_class") in _GENERIC_CLASSES:
        message = "The tokenizer has no eos_token, which trainers and servers take for the end of a reply."
        yield code, Severity.WARNING, TOKENIZER_CONFIG, "eos_token", message, "Name the token that ends a reply."
    if config.get(key := "split_special_tokens"):
        message = "split_special_tokens is on, so the template's control tokens reach the model as ordinary pieces."
        yield "control_token_typed_normal", Severity.ERROR, TOKENIZER_CONFIG, key, message, "Turn it off."


def _token_ids(checkpoint: Checkpoint, table: TokenTable) -> Iterator[_Fault]:
    size = table.embeddings
    for role in _ROLES:
        key, text = f"{role}_token_id", table.special_tokens.get(f"{role}_token")
        own = table.id_of(text) if text else None
        beyond = [(TOKENIZER_CONFIG, f"{role}_token", own)] if size and own is not None and own >= size else []
        for file, settings in _model_settings(checkpoint).items():
            numbers = [number for number in listed(settings.get(key)) if type(number) is int]
            beyond += [(file, key, number) for number in numbers if size and number >= size and number != own]
            # config.json often keeps the base model's EOS, beside a generation config that has both.
            accepted = {own, *table.stop_ids} if (role, file) == ("eos", _CONFIG) and own in table.stop_ids else {own}
            if numbers and own is not None and accepted.isdisjoint(numbers):
                message = f"{key} is {settings[key]} in {file}, but the tokenizer's {role}_token, {text}, is {own}."
                yield "token_settings_disagree", Severity.WARNING, file, key, message, _SAVE_AGAIN
        for file, name, number in beyond[:1]:
            message = f"{name} in {file} has the id {number}, but the model has only {size} embeddings (vocab_size)."
            remedy = "Name a token that the model has, or resize its embeddings before training."
            # The embedding layer is built with config.json's padding id.
            severity = Severity.ERROR if (file, role) == (_CONFIG, "pad") else Severity.WARNING
            yield "token_beyond_embeddings", severity, file, name, message, remedy


def _stops(checkpoint: Checkpoint, table: TokenTable) -> Iterator[_Fault]:
    has_generation_config = GENERATION_CONFIG in checkpoint.files
    file = GENERATION_CONFIG if has_generation_config else _CONFIG
    names_no_token = table.stop_ids and table.vocabulary and not table.knows_all_stops
    remedy = "Set it to the id of the token that ends a reply, as `check --fix` does."
    if (has_generation_config and not table.stop_ids) or (names_no_token and file in checkpoint.files):
        message = f"eos_token_id in {file} is missing or names no token, so transformers never stops generating."
        yield "eos_mismatch", Severity.ERROR, file, "eos_token_id", message, remedy
    elif not table.stop_ids and checkpoint.has_weights and file in checkpoint.files:
        message = f"{file} has no eos_token_id, so transformers stops only at its architecture's default, if any."
        yield "eos_mismatch", Severity.WARNING, file, "", message, remedy
    special = {*table.control_tokens, *table.special_tokens.values()}
    ordinary = [text for text in table.stop_tokens if text not in special and table.id_of(text) in table.stop_ids]
    if ordinary and table.control_tokens and file in checkpoint.files:
        message = f"eos_token_id in {file} has {table.id_of(ordinary[0])}, which is the ordinary text {ordinary[0]!r}."
        remedy = "Remove it, unless every reply is meant to end there."
        yield "token_settings_disagree", Severity.WARNING, file, "eos_token_id", message, remedy
    if checkpoint.is_adapter and has_generation_config:
        message = f"transformers gives an adapter its base's stop ids, not those in its own {GENERATION_CONFIG}."
        yield "adapter_stops_unused", Severity.INFO, file, "eos_token_id", message, "Pass eos_token_id to generate."
    if (pad := table.special_tokens.get("pad_token")) and [pad] == list(table.stop_tokens):
        message = (
            f"pad_token is {pad}, the only stop token, so a collator that masks padding by its id never trains it."
        )
        yield "pad_is_stop_token", Severity.INFO, TOKENIZER_CONFIG, "pad_token", message, "To train, pad with another."
