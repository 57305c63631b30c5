"""ToolDec for people's own calls of transformers' `generate`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from llguidance import LLMatcher
from transformers import LogitsProcessor

from chatplate.chat.template import Message
from chatplate.errors import InvalidInputError
from chatplate.tools.calls import Completion
from chatplate.tools.requests import ToolRequest
from chatplate.tools.schemas import parse_tools
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.tooldec.guide import Guide
from chatplate_workers.tooldec.reply import allowed_tokens


class ToolDecLogitsProcessor(LogitsProcessor):
    """Constrains `generate` to valid tool calls. It works with batches, sampling and beams, and is reusable."""

    def __init__(
        self, tokenizer: Any, tools: object, tool_choice: str = "auto", *, parallel: bool | None = None
    ) -> None:
        if not tokenizer.chat_template or tokenizer.eos_token_id is None:
            raise InvalidInputError(
                "The tokenizer needs a chat template and an EOS token. `chatplate infer` finds one."
            )
        parsed = parse_tools(tools)
        self._request = ToolRequest([], parsed, tool_choice, parallel, shortlist=len(parsed))
        template = tokenizer.get_chat_template(tools=[tool.as_openai() for tool in self._request.offered] or None)
        self._guide = Guide(Vocabulary(tokenizer), template, [tokenizer.eos_token_id])
        self._states: dict[tuple[int, ...], LLMatcher | None] = {}  # by sequence; None once it has ended

    @property
    def stop_ids(self) -> list[int]:
        """The ids to pass to `generate` as `eos_token_id`."""
        return sorted(self._guide.stop_ids)

    def prompt(self, question: str | Sequence[Message]) -> str:
        """The prompt with the tools in it, under any template. Tokenize it with add_special_tokens=False."""
        messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
        return self._guide.prompts.prompt(replace(self._request, messages=messages))

    def parse(self, new_ids: Sequence[int] | torch.Tensor) -> Completion:
        """Reads the tokens that follow the prompt, and checks the calls against their whole schemas."""
        ids = [int(token) for token in new_ids]
        end = next((at for at, token in enumerate(ids) if token in self._guide.stop_ids), None)
        text = self._guide.vocabulary.decode(ids[:end])
        return self._guide.read(self._request, self.prompt("?"), text, finished=end is not None)

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        if not self._request.offered:
            return scores
        sequences = [tuple(row) for row in input_ids.tolist()]
        is_next_step = all(sequence[:-1] in self._states for sequence in sequences)
        self._states = {one: self._advanced(one) if is_next_step else self._started(one) for one in set(sequences)}
        allowed = torch.zeros_like(scores, dtype=torch.bool)
        for row, sequence in enumerate(sequences):
            if matcher := self._states[sequence]:
                allowed[row] = allowed_tokens(matcher, scores[row])
            else:  # the format's own stop may be none of those at which `generate` ends
                allowed[row, self._guide.vocabulary.eos_id] = True
        return scores.masked_fill(~allowed, -torch.inf)  # type: ignore[return-value]

    def _started(self, sequence: tuple[int, ...]) -> LLMatcher | None:
        return self._guide.matcher(self._request, self._guide.vocabulary.decode(sequence[-16:]))

    def _advanced(self, sequence: tuple[int, ...]) -> LLMatcher | None:
        before = self._states[sequence[:-1]]
        if before is None or sequence[-1] in self._guide.stop_ids:
            return None
        matcher = before.deep_copy()
        return matcher if matcher.consume_token(sequence[-1]) else None  # a spare beam holds a barred token
