"""Parses a checkpoint's id, with an optional `@revision`, or any of its addresses on the Hub."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from chatplate.hub.ids import REVISION_PATTERN, is_hub_id

_ID = re.compile(r"(?!(?:www\.)?(?:huggingface|hf)\.co/)(?P<id>[^/@]+/[^/@]+)/?(?:@(?P<revision>.+))?")
_URL = re.compile(
    r"(?:https?://[^/]+|(?:www\.)?(?:huggingface|hf)\.co)/(?!(?:datasets|spaces|collections)/)"
    r"(?P<id>[^/?#]+/[^/?#]+?)(?:\.git)?"
    r"(?:/(?:tree|blob|resolve|raw|commit)/(?P<revision>refs/pr/\d+|[^/?#]+))?(?:[/?#].*)?",
    re.IGNORECASE,
)


class Reference(NamedTuple):
    hub_id: str
    revision: str | None  # None for the default branch


def parse(text: str) -> Reference | None:
    text = text.strip(" \t\"'`<>")
    parts = _URL.fullmatch(text) or _ID.fullmatch(text)
    if not parts or not is_hub_id(parts["id"]):
        return None
    revision = unquote(parts["revision"] or "main")
    if not re.fullmatch(REVISION_PATTERN, revision):
        return None
    return Reference(parts["id"], None if revision == "main" else revision)


def split(text: str) -> Reference:
    """Parses a reference. Other text is returned as the id, for the caller to refuse or to search for."""
    return parse(text) or Reference(text, None)
