"""What rendering and the checks need of a tokenizer, with neither torch nor transformers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from chatplate.chat.sandbox import Output
from chatplate.errors import InvalidInputError

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer


@dataclass(frozen=True)
class PromptToken:
    id: int
    text: str
    control: bool
    in_loss: bool  # inside a `generation` block


@dataclass(frozen=True)
class TokenTable:
    """A tokenizer's special tokens, vocabulary and stop tokens."""

    name: str
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    control_tokens: Mapping[str, int] = field(default_factory=dict)  # the tokens that were added to the vocabulary
    stop_tokens: Sequence[str] = ()  # where generation ends
    knows_all_stops: bool = False  # they come from a generation config, not from the tokenizer alone
    adds_bos: bool = False
    load_encoder: "Callable[[], Tokenizer] | None" = None  # slow, and only needed for token ids
    vocabulary: Mapping[str, int] = field(default_factory=dict)  # with its ordinary tokens, where they can be read
    stop_ids: Sequence[int] = ()
    embeddings: int | None = None  # how many ids the model has room for
    adds_eos: bool = False
    is_gguf: bool = False

    def stop_id_of(self, text: str) -> int | None:
        """The id to put in eos_token_id, or None: an ordinary token would end replies that merely hold it."""
        return self.id_of(text) if text in self.control_tokens or text == self.special_tokens.get("eos_token") else None

    def id_of(self, text: str) -> int | None:
        return self.control_tokens.get(text, self.vocabulary.get(text))

    def encode(self, prompts: Sequence[Output]) -> list[dict[str, list[int]]]:
        """Returns `input_ids` and `assistant_masks` for each prompt, as transformers does."""
        return [
            {"input_ids": encoding.ids, "assistant_masks": _mask(encoding, prompt)}
            for encoding, prompt in zip(self._encode(prompts), prompts, strict=True)
        ]

    def tokens(self, prompt: Output) -> list[PromptToken]:
        [encoding], controls = self._encode([prompt]), set(self.control_tokens.values())
        return [
            PromptToken(token, prompt.text[start:end], token in controls, bool(in_loss))
            for token, (start, end), in_loss in zip(
                encoding.ids, encoding.offsets, _mask(encoding, prompt), strict=True
            )
        ]

    def _encode(self, prompts: Sequence[Output]) -> "list[Encoding]":
        """Tokenizes prompts with add_special_tokens=False, since a template writes its own."""
        if self.load_encoder is None:
            raise InvalidInputError(f"Token ids need a tokenizer.json, and {self.name} has none. Use --tokenizer.")
        texts = [prompt.text for prompt in prompts]
        encodings: list[Encoding] = self.load_encoder().encode_batch(texts, add_special_tokens=False)
        return encodings


def _mask(encoding: "Encoding", prompt: Output) -> list[int]:
    """The assistant mask: 1 for each token that overlaps a `generation` block."""
    if not prompt.spans:
        return [0] * len(encoding)
    mask, span = [], 0
    for start, end in encoding.offsets:
        while span < len(prompt.spans) and start >= prompt.spans[span][1]:
            span += 1
        mask.append(int(span < len(prompt.spans) and end > prompt.spans[span][0]))
    return mask
