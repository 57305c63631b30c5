"""A conversation as tokens, with the markers told apart from the messages."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from chatplate.chat.shape import find_spans
from chatplate.chat.template import Message
from chatplate_workers.runtime.vocabulary import Vocabulary


@dataclass(frozen=True)
class Layout:
    ids: list[int]
    ends: list[int]  # where each token ends in the text
    spans: list[tuple[int, int]]  # where each message lies in the text
    gaps: list[range]  # the marker tokens before each message, and after the last

    def tokens_after(self, message: int, characters: int) -> range:
        """The marker tokens that cover this many characters after a message."""
        gap = self.gaps[message + 1]
        last = bisect_right(self.ends, self.spans[message][1] + characters - 1)
        return range(gap.start, min(last + 1, gap.stop))


def lay_out(vocabulary: Vocabulary, source: str, messages: Sequence[Message], reply: str = "") -> Layout:
    """With `reply`, the generation prompt is written and the reply follows it, as when the model writes."""
    text = vocabulary.render(source, messages, add_generation_prompt=messages[-1]["role"] == "user")
    spans = find_spans(text, messages) + ([(len(text), len(text) + len(reply))] if reply else [])
    return _tokenize(vocabulary, text + reply, spans)


def lay_out_pieces(vocabulary: Vocabulary, *pieces: str) -> Layout:
    """From markers and messages in turn, starting with a marker."""
    edges = list(accumulate(map(len, pieces)))
    return _tokenize(vocabulary, "".join(pieces), list(zip(edges[::2], edges[1::2], strict=False)))


def _tokenize(vocabulary: Vocabulary, text: str, spans: list[tuple[int, int]]) -> Layout:
    ids, offsets = vocabulary.encode_with_offsets(text)
    ends = [end for _, end in offsets]
    # A token belongs where it ends: " The" is the message's, and ".\n\n" is the marker's.
    edges = [0, *(bisect_right(ends, edge) for span in spans for edge in span), len(ids)]
    return Layout(ids, ends, spans, list(map(range, edges[::2], edges[1::2])))
