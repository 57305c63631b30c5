"""What ends a reply under a template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from chatplate.chat.shape import Shape
from chatplate_workers.runtime.vocabulary import Vocabulary

_SPECIAL_LOOKING = re.compile(r"<\S*[|_\uff5c]\S*>|\[\|\w+\|\]")


@dataclass(frozen=True)
class Stop:
    text: str
    token_id: int | None  # None when it is ordinary text to this tokenizer
    reach: int  # how many characters after a reply it ends

    @property
    def is_artificial(self) -> bool:
        """Whether a base model would never write this stop after a reply, unlike `###` or `User:`."""
        return self.token_id is not None or self.is_spelled

    @property
    def is_spelled(self) -> bool:
        """Whether it looks like a special token, but is ordinary text to this tokenizer."""
        return self.token_id is None and bool(_SPECIAL_LOOKING.search(self.text))


def find_stop(shape: Shape, vocabulary: Vocabulary, declared: Sequence[str] = ()) -> Stop:
    """What ends a reply: the first control token after it, or else the text that follows it."""
    # A last reply may close otherwise than the others, or with nothing at all.
    closes_alike = bool(shape.closing.strip()) and shape.between.startswith(shape.closing.rstrip())
    text = shape.closing.rstrip() if closes_alike else shape.between
    ids, offsets = vocabulary.encode_with_offsets(text)
    for token, (_, end) in zip(ids, offsets, strict=True):
        if token in vocabulary.control_ids:
            return Stop(vocabulary.decode([token]).strip(), token, end)
    stop = next((stop for stop in declared if stop in text), text.strip().partition("\n")[0])
    return Stop(stop, None, text.index(stop) + len(stop))
