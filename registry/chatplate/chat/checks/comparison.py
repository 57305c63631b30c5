"""Which prompts differ between two templates, over the conversations that the checks generate for either."""

from contextlib import suppress
from dataclasses import dataclass, replace

from chatplate.chat.checks import probes
from chatplate.chat.checks.continuations import turns_of
from chatplate.chat.checks.findings import PromptChange
from chatplate.chat.checks.prober import NOW, STAND_IN_TOKENS, Prober, example_of
from chatplate.chat.rendering import Chat, render_all
from chatplate.errors import TemplateError, TemplateLimitError


@dataclass(frozen=True)
class PromptComparison:
    changed: list[PromptChange]
    unchanged: int
    failing: int  # in both

    @property
    def summary(self) -> str:
        rendered = len(self.changed) + self.unchanged
        if not rendered:
            return f"Both fail on all {self.failing} test conversations, so no prompts could be compared."
        failing = f" Both fail on or refuse {self.failing} more." if self.failing else ""
        if self.changed:
            return f"{len(self.changed)} of {rendered} test conversations render differently.{failing}"
        return f"{'' if failing else 'All '}{rendered} test conversations render exactly as before.{failing}"


def compare_prompts(old: str, new: str) -> PromptComparison:
    distinct = {repr(chat): chat for chat in (*probes.PROBES, *_generated_for(old), *_generated_for(new))}
    chats = [replace(chat, now=NOW, variables={**STAND_IN_TOKENS, **chat.variables}) for chat in distinct.values()]
    changed, failing = [], 0
    for chat, *outputs in zip(distinct.values(), render_all(old, chats), render_all(new, chats), strict=True):
        for output in outputs:
            if isinstance(output.error, TemplateLimitError) and output.error.limit != "depth":
                raise output.error
        before, after = (None if output.error else output.text for output in outputs)
        if before != after:
            changed.append(PromptChange(chat=example_of(chat), old=before, new=after))
        failing += before is None and after is None
    return PromptComparison(changed, len(chats) - len(changed) - failing, failing)


def _generated_for(source: str) -> list[Chat]:
    """The test conversations adapted to this template: its switches, its delimiters and its form of content."""
    with suppress(TemplateError):  # rendering the probes shows these
        prober = Prober(source, None)
        turns_of(prober)
        return [replace(prober.adapt(chat), now=None, variables=chat.variables) for chat in prober.conversations]
    return []
