"""What is asked of a verification, and what the checkpoint's files say before any weights are loaded."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from chatplate.chat import catalogue
from chatplate.chat.cards import CardClaims, read_claims
from chatplate.chat.shape import shape_of
from chatplate.chat.template import Template
from chatplate.errors import TemplateError
from chatplate.hub.checkpoint import Checkpoint
from chatplate.hub.lineage import Card, Parent, find_parents, given_parent, read_card
from chatplate.report import CandidateResult
from chatplate.tools.schemas import Tool

Progress = Callable[[str, float], None]


@dataclass(frozen=True)
class Options:
    weights_only: bool = False  # hides the card and the lineage
    base: str | None = None
    published: Sequence[Template] = ()  # candidates beyond the catalogue
    yanked: Collection[tuple[str, str]] = ()  # the names and hashes of templates that must not be the answer
    tools: Sequence[Tool] | None = None
    tool_trial: bool = True
    progress: Progress = lambda _step, _fraction: None


@dataclass(frozen=True)
class TemplateUnderTest:
    template: Template
    origin: Literal["given", "shipped"]


@dataclass(frozen=True)
class Metadata:
    parents: Sequence[Parent]
    claims: CardClaims

    @property
    def parent_templates(self) -> list[Template]:
        def name(parent: Parent) -> str:
            return "from-" + re.sub(r"[^a-z0-9._-]+", "-", parent.name.rstrip("/").rpartition("/")[2].lower())[:90]

        return [Template(name=name(parent), source=parent.template) for parent in self.parents if parent.template]

    def untested_candidates(self) -> list[CandidateResult]:
        """For a checkpoint that cannot be run: what its parents and its card suggest."""
        described = [name for name in catalogue.formats() if self._describes(name)]
        from_card = described or (["card"] if self.claims.prompts else [])
        objection = "Untested: the checkpoint could not be run."
        return [
            *(CandidateResult(name=one.name, origin="parent", objection=objection) for one in self.parent_templates),
            *(CandidateResult(name=name, origin="card", objection=objection) for name in from_card),
        ]

    def _describes(self, name: str) -> bool:
        if not self.claims.prompts:
            return self.claims.names(name)
        with suppress(TemplateError):
            shape = shape_of(catalogue.formats()[name].template().source, {"bos_token": "<s>", "eos_token": "</s>"})
            return any(prompt.describes(shape, "<s>") for prompt in self.claims.prompts)
        return False


def read_metadata(checkpoint: Checkpoint, options: Options) -> Metadata:
    card = Card() if options.weights_only else read_card(checkpoint)
    if options.base:
        parents = [given_parent(checkpoint, options.base)]
    else:
        parents = [] if options.weights_only else find_parents(checkpoint, card)
    return Metadata(parents, read_claims(card.body, card.metadata.get("prompt_template")))
