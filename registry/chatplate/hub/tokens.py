"""Keeps the Hub token that can write from every process but the hub worker."""

from collections.abc import MutableMapping

from chatplate.settings import Settings


def drop_write_token(environment: MutableMapping[str, str], settings: Settings) -> None:
    """In a dry run nothing is written, so unless a read token is named, HF_TOKEN is taken for one."""
    if settings.bot_mode == "dry-run" and not settings.hf_read_token:
        return
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        environment.pop(name, None)
    # Or huggingface_hub would find the one that `hf auth login` saved.
    environment["HF_TOKEN_PATH"] = str(settings.in_home("no-hub-token"))
    if settings.hf_read_token:
        environment["HF_TOKEN"] = settings.hf_read_token
