"""A checkpoint's tokenizer, used the way `apply_chat_template` uses it."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from transformers import PreTrainedTokenizerFast

from chatplate.chat.rendering import render
from chatplate.chat.shape import Shape, as_parts, shape_of
from chatplate.chat.template import Message
from chatplate.errors import TemplateError

SPACES = (" ", "\u0120", "\u2581")  # as plain, byte-level BPE and sentencepiece vocabularies write one


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, *, has_processor: bool = False) -> None:
        self.has_processor = has_processor
        self.reads_only_parts = cache(self._fails_on_strings)
        self.tokenizer = tokenizer
        self.bos_id: int | None = tokenizer.bos_token_id
        self.eos_id: int | None = tokenizer.eos_token_id
        self.special_tokens = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}

    @cached_property
    def adds_bos(self) -> bool:
        return self.bos_id is not None and self.tokenizer.encode("a")[0] == self.bos_id

    @cached_property
    def drops_space_after_bos(self) -> bool:
        """Whether a text's first word loses its sentencepiece space when BOS is written before it, and not added."""
        added, bos = self.tokenizer.encode("a"), self.special_tokens.get("bos_token", "")
        return self.adds_bos and self.encode(f"{bos}a") != added == self.encode(f"{bos} a")

    @cached_property
    def blank_ids(self) -> frozenset[int]:
        return frozenset(token for blank in (" ", "\n", "\n\n", " \n") for token in self.encode(blank))

    @cached_property
    def control_ids(self) -> frozenset[int]:
        """The ids of the tokens that were added to the vocabulary, and not learned from text."""
        added = self.tokenizer.added_tokens_decoder.items()
        return frozenset(token_id for token_id, token in added if token.content.strip())

    def render(
        self,
        source: str,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        messages = as_parts(messages) if self.reads_only_parts(source) else messages
        return render(
            source, messages, tools=tools, add_generation_prompt=add_generation_prompt, variables=self.special_tokens
        )

    def shape_of(self, source: str) -> Shape:
        return shape_of(source, self.special_tokens, in_parts=self.reads_only_parts(source))

    def _fails_on_strings(self, source: str) -> bool:
        """Whether the template fails on string content, as a processor's may, which expects a list of parts."""
        try:
            return self.has_processor and not shape_of(source, self.special_tokens)
        except TemplateError:
            return True

    def encode(self, text: str) -> list[int]:
        return self.encode_with_offsets(text)[0]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        return encoding["input_ids"], encoding["offset_mapping"]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def decode_after(self, context: Sequence[int], ids: Sequence[int]) -> str:
        """Decodes tokens after a context. Alone, a sentencepiece text would lose its leading space."""
        return self.decode([*context[-1:], *ids]).removeprefix(self.decode(context[-1:]))

    def control_text(self, ids: Sequence[int]) -> str:
        return self.decode([token for token in ids if token in self.control_ids])

    def starts_with_space(self, token: int) -> bool:
        piece = self.tokenizer.backend_tokenizer.id_to_token(token) or ""
        return piece.startswith(SPACES)
