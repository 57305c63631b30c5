"""Which prompts differ between two templates."""

from pydantic import BaseModel

from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Example
from chatplate.chat.checks.prober import NOW, STAND_IN_TOKENS, at, example_of
from chatplate.chat.rendering import render_all
from chatplate.errors import TemplateLimitError


class PromptChange(BaseModel):
    chat: Example
    old: str | None  # None where it fails
    new: str | None


def changed_prompts(old: str, new: str) -> tuple[list[PromptChange], int]:
    """Over the checks' conversations; and how many of them render as before."""
    chats = [at(chat, NOW, **STAND_IN_TOKENS) for chat in probes.PROBES]
    changes = []
    for probe, *outputs in zip(probes.PROBES, render_all(old, chats), render_all(new, chats), strict=True):
        for output in outputs:
            if isinstance(output.error, TemplateLimitError) and output.error.limit != "depth":
                raise output.error
        before, after = (None if output.error else output.text for output in outputs)
        if before != after:
            changes.append(PromptChange(chat=example_of(probe), old=before, new=after))
    return changes, len(chats) - len(changes)
