"""What a Hub id and a revision look like. Free of huggingface_hub, so that the web process stays small."""

import re

_PART = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_HUB_ID = re.compile(rf"(?:{_PART}/)?{_PART}")
_PAGE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/([^?#]*)(?:[?#].*)?", re.IGNORECASE)
_HOST = re.compile(r".*\.(?:com?|org|net)")
# Of the site, and of an owner's page.
_SECTIONS = {"models", "datasets", "spaces", "collections", "papers", "posts", "activity", "buckets", "kernels"}
REVISION_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_./+-]{0,199}$"


def is_hub_id(text: str) -> bool:
    """Whether this is `owner/name`, or an old id without an owner."""
    return bool(_HUB_ID.fullmatch(text)) and ".." not in text and "--" not in text


def without_address(text: str) -> str:
    """The id in the address of a model's page, with or without its scheme. Other text is returned as it is."""
    page = _PAGE.fullmatch(text)
    return (page[1] if page else text).removesuffix("/")


def owner_or_repository(text: str) -> str | None:
    """Parses `owner` or `owner/name`, or the address of any of its pages, to lower case. None if it is neither."""
    text = text.strip().lower().removeprefix("@").removesuffix("*")
    parts = without_address(text).split("/")
    if _PAGE.fullmatch(text):
        if parts[0] == "organizations":
            parts = parts[1:2]
        elif parts[0] in _SECTIONS:
            return None
        parts = parts[:1] if parts[1:2] and parts[1] in _SECTIONS else parts[:2]
    target = "/".join(parts)
    return target if is_hub_id(target) and not _HOST.fullmatch(parts[0]) else None
