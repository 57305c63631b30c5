"""A chat template, and the conversations that it renders."""

import hashlib
from typing import Any

from pydantic import BaseModel, computed_field

Message = dict[str, Any]


def sha256_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Template(BaseModel, frozen=True):
    name: str
    version: int | None = None  # None for one that comes from a file or a checkpoint
    source: str

    @computed_field  # type: ignore[prop-decorator]
    @property
    def sha256(self) -> str:
        return sha256_of(self.source)
