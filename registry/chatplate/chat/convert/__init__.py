"""A template in another form: for training, or for Ollama."""

from collections.abc import Sequence
from typing import NamedTuple


class Converted(NamedTuple):
    text: str
    notes: Sequence[str] = ()  # what its user should know, in sentences
