"""The template and tokenizer that an adapter is used with: its own, or else its base model's."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from chatplate.chat.tokens import TokenTable
from chatplate.errors import ChatplateError, NotFoundError
from chatplate.hub import token_tables
from chatplate.hub.checkpoint import ADAPTER_CONFIG, GENERATION_CONFIG, Checkpoint, open_checkpoint, open_on_hub
from chatplate.hub.template_files import TemplateFiles, in_checkpoint


def with_base(checkpoint: Checkpoint) -> TemplateFiles:
    """A checkpoint's templates, or for an adapter with none its base model's, which cannot be edited."""
    own = in_checkpoint(checkpoint)
    if not checkpoint.is_adapter:
        return own

    def load_tokenizer() -> TokenTable | None:
        has_stops = GENERATION_CONFIG in checkpoint.files
        if not checkpoint.has_tokenizer:
            base = open_base(checkpoint)
            return token_tables.from_checkpoint(base, checkpoint if has_stops else base) if base.has_tokenizer else None
        with suppress(ChatplateError):  # its base is often a path on the machine that trained it
            return token_tables.from_checkpoint(checkpoint, checkpoint if has_stops else open_base(checkpoint))
        return own.load_tokenizer()

    if own.copies:
        return replace(own, load_tokenizer=load_tokenizer)
    base = open_base(checkpoint)
    inherited = [replace(copy, file=f"{base.name}/{copy.file}", path=None) for copy in in_checkpoint(base).in_use]
    return replace(own, copies=inherited, load_tokenizer=load_tokenizer)


def open_base(adapter: Checkpoint) -> Checkpoint:
    config = adapter.settings(ADAPTER_CONFIG)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    try:
        if not isinstance(name, str) or not name:
            raise NotFoundError("It names none.")
        # PEFT records the path as it was given, so a relative one may start from wherever it was trained.
        for start in () if adapter.revision else (Path(), Path(adapter.name), Path(adapter.name, os.pardir)):
            if os.path.isdir(folder := start / os.path.expanduser(name)):
                return open_checkpoint(str(folder))
        from chatplate.hub.lineage import open_related  # it imports the Hub's client, which is slow

        base = open_related(adapter, name)
        return open_on_hub(base.name, revision, base.cache) if isinstance(revision, str) and base.revision else base
    except NotFoundError as error:
        raise NotFoundError(
            f"Cannot open the base model of the adapter {adapter.name}. {error} "
            f"It is base_model_name_or_path in {ADAPTER_CONFIG}."
        ) from error
