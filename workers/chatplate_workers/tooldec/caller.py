"""Asks a model a question with tools at hand."""

from collections.abc import Sequence
from os.path import commonprefix

from chatplate.errors import InvalidInputError, TemplateError
from chatplate.tools.calls import Completion, describe_tools, read_reply
from chatplate.tools.schemas import Tool, choose_tools
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.runtime.stops import Stop
from chatplate_workers.tooldec.decoder import Decoder
from chatplate_workers.tooldec.grammar import call_grammar


class ToolCaller:
    def __init__(self, model: LanguageModel, template: str, stop: Stop) -> None:
        self._model = model
        self._template = template
        self._decoder = Decoder(model, stop)

    def ask(
        self,
        questions: Sequence[str],
        tools: Sequence[Tool],
        *,
        choice: str = "required",
        constrained: bool = True,
        max_new_tokens: int = 256,
    ) -> list[Completion]:
        """`choice` is `auto`, `required`, `none` or a tool's name."""
        offered = choose_tools(tools, choice)
        instructions = describe_tools(offered, required=choice != "auto") if offered else ""
        grammar = call_grammar(offered, allow_text=choice == "auto") if offered and constrained else None
        prompts = [self._prompt(instructions, question) for question in questions]
        if len(prompts) > 1:
            self._decoder.share_prefix(commonprefix(prompts)[:-1])
        replies = (self._decoder.decode(prompt, grammar, max_new_tokens) for prompt in prompts)
        return [read_reply(reply.text, offered, finished=reply.finished) for reply in replies]

    def _prompt(self, instructions: str, question: str) -> list[int]:
        ids = self._model.vocabulary.encode(self._render(instructions, question))
        if len(ids) >= self._model.context_length:
            raise InvalidInputError(
                f"The prompt has {len(ids):,} tokens, and the model reads {self._model.context_length:,}. "
                "Give fewer tools or a shorter question."
            )
        if not self._model.can_read(ids):
            raise InvalidInputError("The prompt holds a token that the weights lack. Check the template.")
        return ids

    def _render(self, instructions: str, question: str) -> str:
        vocabulary = self._model.vocabulary
        if instructions:
            messages = [{"role": "system", "content": instructions}, {"role": "user", "content": question}]
            try:
                if instructions in (text := vocabulary.render(self._template, messages)):
                    return text
            except TemplateError:
                pass  # some templates refuse a system message, and others drop it
            question = f"{instructions}\n\n{question}"
        return vocabulary.render(self._template, [{"role": "user", "content": question}])
