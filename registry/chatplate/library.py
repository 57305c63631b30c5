"""The functions that `import chatplate` offers."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chatplate.chat import rendering
from chatplate.chat.template import Message
from chatplate.errors import InvalidInputError, NotFoundError
from chatplate.hub.ids import is_hub_id

if TYPE_CHECKING:
    from chatplate.chat.tokens import TokenTable
    from chatplate.client import Client
    from chatplate.pinning import Pin


def render(
    template: str | Mapping[str, str],
    messages: Sequence[Message],
    *,
    name: str | None = None,
    **options: Any,
) -> str:
    """The prompt that `apply_chat_template` would write, from Jinja source or from several sources by name.

    The options are tools, documents, add_generation_prompt, continue_final_message and now. Any other is a
    variable for the template, such as bos_token.
    """
    if not isinstance(template, str):
        template = rendering.choose_template(template, name, has_tools=options.get("tools") is not None)
    own = {key: options.pop(key) for key in options.keys() & rendering.Chat.__dataclass_fields__.keys()}
    return rendering.render(template, messages, **own | {"variables": {**own.get("variables", {}), **options}})


def load_tokenizer(model: str, revision: str | None = None) -> "TokenTable":
    """Reads the tokenizer of a folder or a Hub id without transformers, for `check_template` and token ids."""
    from chatplate.hub.adapters import with_base
    from chatplate.hub.checkpoint import open_checkpoint

    if tokenizer := with_base(open_checkpoint(model, revision)).load_tokenizer():
        return tokenizer
    raise InvalidInputError(f"{model} has no tokenizer files. Give a checkpoint that has them.")


def attach(
    tokenizer: Any,
    model: str | None = None,
    revision: str | None = None,
    *,
    lock: str | PathLike[str] | None = None,
    client: "Client | None" = None,
) -> "Pin":
    """Gives a transformers tokenizer its verified template, or raises and leaves it as it was.

    The model and its commit are read from the tokenizer. With `lock`, no registry is asked.
    """
    from chatplate import pinning

    is_named, model = model is not None, model or str(tokenizer.name_or_path)
    if not is_named and (Path(model).is_dir() or not is_hub_id(model)):
        raise InvalidInputError(
            "This tokenizer was not loaded by a Hub id. Name its model: attach(tokenizer, 'owner/name')."
        )
    revision = revision or _commit_of(tokenizer, model)
    found = pinning.pinned(Path(lock), model, revision) if lock else _looked_up(model, revision, client)
    if found.template is None:
        raise NotFoundError(f"{model} is a base model, so no chat template is right for it.", code="base_model")
    current = tokenizer.chat_template
    is_shipped_by_name = isinstance(current, dict) and found.status == "shipped"
    tokenizer.chat_template = {**current, "default": found.template} if is_shipped_by_name else found.template
    return found


def _commit_of(tokenizer: Any, model: str) -> str | None:
    """The commit that a tokenizer was loaded from. transformers does not keep it, but the Hub cache's paths do."""
    from huggingface_hub import constants

    folder = f"models--{model.replace('/', '--')}"
    paths = " ".join(value for value in getattr(tokenizer, "init_kwargs", {}).values() if isinstance(value, str))
    if found := re.search(rf"{re.escape(folder)}[/\\]snapshots[/\\]([0-9a-f]{{40}})", paths, re.IGNORECASE):
        return found[1]
    cached = {file.parent.name for file in Path(constants.HF_HUB_CACHE, folder).glob("snapshots/*/tokenizer*")}
    if len(cached) > 1:
        raise InvalidInputError(
            f"This machine has several commits of {model}. Say which: attach(tokenizer, revision=...)."
        )
    return next(iter(cached), None)


def _looked_up(model: str, revision: str | None, client: "Client | None") -> "Pin":
    from chatplate import pinning
    from chatplate.client import Client
    from chatplate.settings import load_settings

    if client is None and not ((settings := load_settings()).url or settings.has_store()):
        raise InvalidInputError("No registry is known. Set CHATPLATE_URL, or pass lock= a file from `chatplate lock`.")
    asked = f"{model}@{revision}" if revision else model
    [lookup] = (client or Client()).lookup_many([asked])
    if reason := pinning.unusable_reason(asked, lookup):
        raise NotFoundError(reason, code="not_verified")
    return pinning.pin(asked, lookup)
