"""Compares a template with what training saw, in token ids."""

from functools import cached_property
from typing import Literal

from benchmarks.verdicts import training
from benchmarks.verdicts.checkpoints import Checkpoint
from chatplate.chat.template import Template
from chatplate.errors import TemplateError
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.verify.candidates import make_candidate
from chatplate_workers.verify.conversations import chat

Grade = Literal["exact", "blank space", "wrong"]
PAIRS = [("Where does the ferry go?", "It goes to Oslo"), ("Tell me when.", "At dawn")]


class Grader:
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        self._checkpoint, self._vocabulary = checkpoint, vocabulary
        # Training on single turns never showed what separates one from the next.
        self._pairs = PAIRS[: checkpoint.recipe.turns if checkpoint.recipe else 2]

    @cached_property
    def _trained(self) -> list[int]:
        recipe = self._checkpoint.recipe
        if recipe and recipe.format:
            return training.encode(recipe, self._vocabulary.tokenizer, self._pairs)[0]
        return self._vocabulary.encode(self._render(self._checkpoint.format.template()))

    def _render(self, template: Template) -> str:
        text = self._vocabulary.render(template.source, chat(*sum(self._pairs, ())), add_generation_prompt=False)
        # As in the verifier, a default system prompt between special tokens is no part of a format.
        candidate = make_candidate(template, "given", self._vocabulary)
        parts = candidate.delimiters
        return text.replace(candidate.shape.opening, parts.bos + parts.preamble + parts.first_user, 1)

    def grade(self, template: Template) -> Grade:
        if self._checkpoint.format is None:
            return "wrong"
        try:
            text = self._render(template)
        except TemplateError:
            return "wrong"
        before, reply, closing = text.rpartition(self._pairs[-1][1])
        ids, decode = self._vocabulary.encode(before + reply), self._vocabulary.decode
        if self._trained[: len(ids)] == ids and decode(self._trained[len(ids) :]).split() == closing.split():
            return "exact"
        return "blank space" if "".join(decode(self._trained).split()) == "".join(text.split()) else "wrong"
