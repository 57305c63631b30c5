"""What a Hub id and a revision look like. Free of huggingface_hub, so that the web process stays small."""

import re

_PART = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_HUB_ID = re.compile(rf"(?:{_PART}/)?{_PART}")
REVISION_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_./+-]{0,199}$"


def is_hub_id(text: str) -> bool:
    """Whether this is `owner/name`, or an old id without an owner."""
    return bool(_HUB_ID.fullmatch(text)) and ".." not in text and "--" not in text


def without_address(text: str) -> str:
    """People paste a model's page for its id."""
    return text.removeprefix("https://huggingface.co/").removesuffix("/")
