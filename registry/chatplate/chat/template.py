"""A chat template, and the conversations that it renders."""

import hashlib
import re
from typing import Any

from pydantic import BaseModel, computed_field

Message = dict[str, Any]
GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\b")


def sha256_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def has_unstorable_characters(text: str) -> bool:
    """Whether it holds a NUL, which PostgreSQL refuses, or a lone surrogate, which UTF-8 does."""
    return bool(re.search("[\0\ud800-\udfff]", text))


def with_plain_line_ends(text: str) -> str:
    """Turns CRLF and CR into LF, as Jinja2 does when it reads a template."""
    return re.sub(r"\r\n?", "\n", text)


class Template(BaseModel, frozen=True):
    name: str
    version: int | None = None  # None for one that comes from a file or a checkpoint
    source: str

    @computed_field  # type: ignore[prop-decorator]
    @property
    def sha256(self) -> str:
        return sha256_of(self.source)
