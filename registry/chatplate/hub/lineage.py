"""A checkpoint's card, and the parents that its files name."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from chatplate.errors import ChatplateError, UnavailableError
from chatplate.hub.checkpoint import ADAPTER_CONFIG, Checkpoint, open_checkpoint, open_on_hub
from chatplate.hub.client import no_such_model
from chatplate.hub.ids import is_hub_id
from chatplate.hub.template_files import in_checkpoint
from chatplate.plain_yaml import load_yaml

MAX_CARD_CHARS = 200_000
MAX_PARENTS = 4
_RELATIONS = {"finetune": "fine-tuned", "merge": "merged", "quantized": "quantized", "adapter": "adapted"}


@dataclass(frozen=True)
class Card:
    metadata: dict[str, Any] = field(default_factory=dict)
    body: str = ""


@dataclass(frozen=True)
class Parent:
    name: str
    relation: str  # fine-tuned, merged, quantized or adapted
    checkpoint: Checkpoint | None
    template: str | None = None
    problem: str | None = None  # why it could not be opened


def read_card(checkpoint: Checkpoint) -> Card:
    """Reads the model card. It is only a hint, so a malformed one gives whatever can be read."""
    name = next((file for file in sorted(checkpoint.files) if file.lower() == "readme.md"), None)
    if name is None or not checkpoint.path(name).is_file():
        return Card()
    with checkpoint.path(name).open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MAX_CARD_CHARS)
    front, metadata = re.match(r"\s*---[ \t]*\n(.*?\n)---[ \t]*$", text, re.DOTALL | re.MULTILINE), None
    with suppress(ValueError):
        metadata = load_yaml(front[1], lenient=True) if front else None
    return Card(metadata if isinstance(metadata, dict) else {}, text[front.end() :] if front else text)


def open_related(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """Opens a model that a checkpoint names. One on the Hub can never name a path on this machine."""
    if checkpoint.revision is None:
        return open_checkpoint(name)
    related = open_on_hub(name, cache=checkpoint.cache)
    if related.private and not checkpoint.private:  # our token must not open it to whoever names it
        raise no_such_model(name)
    return related


def given_parent(checkpoint: Checkpoint, name: str) -> Parent:
    """Opens the base model that the user named: a Hub id, or on a command line a folder too."""
    opened = open_checkpoint(name) if name.startswith(("/", ".", "~")) else open_related(checkpoint, name)
    opened.require_config()
    return Parent(opened.name, _RELATIONS["finetune"], opened, _whole_template(checkpoint, opened))


def _whole_template(checkpoint: Checkpoint, parent: Checkpoint) -> str | None:
    """The parent's template. If it has a tool_use one too, the result chooses between them as transformers does."""
    # What a gated parent ships must not surface in a public checkpoint's evidence.
    if parent.restricted and not checkpoint.restricted and checkpoint.revision:
        return None
    if parent.gguf_file or not parent.shipped_template:  # a GGUF file is too large to fetch for a hint
        return None
    named = in_checkpoint(parent).templates
    if "tool_use" not in named or "default" not in named:
        return parent.shipped_template
    with_tools, plain = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return f"{{% if tools is defined and tools is not none %}}\n{with_tools}{{%+ else %}}\n{plain}{{%+ endif %}}"


def find_parents(checkpoint: Checkpoint, card: Card) -> list[Parent]:
    config = checkpoint.settings("config.json")
    adapted = checkpoint.settings(ADAPTER_CONFIG).get("base_model_name_or_path")
    listed = adapted or card.metadata.get("base_model") or config.get("_name_or_path")
    names = [
        name
        for name in dict.fromkeys(
            item for item in (listed if isinstance(listed, list) else [listed]) if isinstance(item, str)
        )
        if _may_be_parent(checkpoint, name)
    ]
    is_quantized = checkpoint.quantization or checkpoint.gguf_file
    kind = "adapter" if adapted else "merge" if len(names) > 1 else "quantized" if is_quantized else "finetune"
    stated = card.metadata.get("base_model_relation")
    relation = _RELATIONS[stated if isinstance(stated, str) and stated in _RELATIONS else kind]
    return [_open_parent(checkpoint, name, relation) for name in names[:MAX_PARENTS]]


def _may_be_parent(checkpoint: Checkpoint, name: str) -> bool:
    if checkpoint.revision is None and name.strip("./") and os.path.isfile(Path(name, "config.json")):
        return not Path(name).samefile(checkpoint.name)
    return is_hub_id(name) and name.lower() != checkpoint.name.lower()


def _open_parent(checkpoint: Checkpoint, name: str, relation: str) -> Parent:
    try:
        opened = open_related(checkpoint, name)
        return Parent(opened.name, relation, opened, _whole_template(checkpoint, opened))
    except ChatplateError as error:
        if isinstance(error, UnavailableError) and checkpoint.revision:
            raise  # an outage must not change the verdict; a folder, though, may well be used offline
        return Parent(name, relation, None, problem=str(error))
