"""Keeps the Hub token that can write from every process but the hub worker."""

import os
from collections.abc import MutableMapping

from chatplate.settings import Settings

_USES_READ_TOKEN = "CHATPLATE_USES_READ_TOKEN"  # set for the processes that take theirs from CHATPLATE_HF_READ_TOKEN


def drop_write_token(environment: MutableMapping[str, str], settings: Settings) -> None:
    """Replaces HF_TOKEN by the read token. A dry run with no read token keeps it, since it writes nothing."""
    keeps_token = settings.bot_mode == "dry-run" and not settings.hf_read_token
    if not (keeps_token and environment.get("HF_TOKEN")):
        environment[_USES_READ_TOKEN] = "1"
    if keeps_token:
        return
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        environment.pop(name, None)
    # Or huggingface_hub would find the one that `hf auth login` saved.
    environment["HF_TOKEN_PATH"] = str(settings.in_home("no-hub-token"))
    if settings.hf_read_token:
        environment["HF_TOKEN"] = settings.hf_read_token


def token_advice() -> str:
    """What to do about a repository that this process may not read. It names the variable that the operator sets."""
    variable = "CHATPLATE_HF_READ_TOKEN" if _USES_READ_TOKEN in os.environ else "HF_TOKEN"
    return f"check that the token in {variable} gives access to it" if os.environ.get("HF_TOKEN") else f"set {variable}"
