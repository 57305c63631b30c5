"""Tokenizes many prompts to the same ids as the tokenizer, but asks it about each distinct word only once.

Tokenizing is most of the cost of a training set, and most of that is spent on words that have been seen before.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, chain
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_CACHED_WORDS = 50_000
MAX_CACHED_CHARS = 1_000_000
# Put before a word, so that it is not taken for the start of a text, which some tokenizers give a space.
_ANCHOR = "a"
_WORD_END = r"[\w.,;:!?]"
_SAMPLE = " It's  1234, or\n\n  so. Grüß dich!\t a 你好 b \n"

Span = tuple[int, int]


class _Word(NamedTuple):
    ids: tuple[int, ...]
    starts: tuple[int, ...]
    ends: tuple[int, ...]


class Encoded:
    def __init__(self, texts: list[str], words: list[_Word]) -> None:
        self._texts, self._words = texts, words
        self._counts = list(accumulate(map(len, map(itemgetter(0), words)), initial=0))

    def __len__(self) -> int:
        return self._counts[-1]

    @property
    def ids(self) -> list[int]:
        return list(chain.from_iterable(map(itemgetter(0), self._words)))

    def token_ranges(self, spans: Sequence[Span]) -> list[range]:
        """Of the tokens that overlap each span of characters. No token is in two."""
        places = list(accumulate(map(len, self._texts), initial=0)) if spans else []
        ranges, done, last_word = [], 0, len(self._words) - 1
        for start, end in spans if self._words else ():
            first = min(bisect_right(places, start) - 1, last_word)
            last = min(max(bisect_left(places, end) - 1, 0), last_word)
            low = max(self._counts[first] + bisect_right(self._words[first].ends, start - places[first]), done)
            high = self._counts[last] + bisect_left(self._words[last].starts, end - places[last])
            if low < high:
                ranges.append(range(low, done := high))
        return ranges


class CachedEncoder:
    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self._anchor_tokens = len(tokenizer.encode(_ANCHOR, add_special_tokens=False))
        self._cutter: re.Pattern[str] | None = None
        self._first_words: dict[str, _Word] = {}
        self._later_words: dict[str, _Word] = {}
        self._cached_chars = 0

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        """A template writes its own special tokens, so the tokenizer adds none."""
        if not texts:
            return []
        self._cutter = self._cutter or self._choose_cutter(texts[0])
        return self._encode(texts, self._cutter)

    def _encode(self, texts: Sequence[str], cutter: re.Pattern[str]) -> list[Encoded]:
        first, later = self._first_words, self._later_words
        if len(first) + len(later) > MAX_CACHED_WORDS or self._cached_chars > MAX_CACHED_CHARS:
            first.clear()
            later.clear()
            self._cached_chars = 0
        cut = [cutter.findall(text) or [""] for text in texts]
        self._learn(first, {words[0] for words in cut}, "")
        self._learn(later, set().union(*(words[1:] for words in cut)), _ANCHOR)
        return [Encoded(words, [first[words[0]], *map(later.__getitem__, words[1:])]) for words in cut]

    def _learn(self, known: dict[str, _Word], words: set[str], anchor: str) -> None:
        new = list(words.difference(known))
        skipped = self._anchor_tokens if anchor else 0
        encodings = self._tokenizer.encode_batch([anchor + word for word in new], add_special_tokens=False)
        for word, encoding in zip(new, encodings, strict=True):
            offsets = encoding.offsets[skipped:]
            starts, ends = (tuple(pair[side] - len(anchor) for pair in offsets) for side in (0, 1))
            known[word] = _Word(tuple(encoding.ids[skipped:]), starts, ends)
        self._cached_chars += sum(map(len, new))

    def _choose_cutter(self, text: str) -> re.Pattern[str]:
        """It cuts only where no token can reach across: at a space after a word, and before a special token.

        With a vocabulary that joins words, or a tokenizer that reads them otherwise alone, a whole text is one word.
        """
        whole = re.compile(".+", re.DOTALL)
        added = list(self._tokenizer.get_added_tokens_decoder().values())
        if re.search(r"[a-zA-Z0-9.,;:!?][ Ġ▁]", "\n".join(self._tokenizer.get_vocab())):
            return whole
        if any(re.search(rf"{_WORD_END}(?: |\Z)", token.content) for token in added):
            return whole
        special = [
            re.escape(token.content)
            for token in added
            if token.content in text and not (token.lstrip or token.single_word or token.normalized)
        ]
        if not special or any("<" in token.content[1:] for token in added):
            special = ["(?!)"]
        cutter = re.compile(rf"(?s).[^ <]*+(?:(?:(?<!{_WORD_END}) |(?!{'|'.join(special)})<)[^ <]*+)*+")
        sample = [text, _SAMPLE + text + _SAMPLE]
        by_word, at_once = ([one.ids for one in self._encode(sample, pattern)] for pattern in (cutter, whole))
        return cutter if by_word == at_once else whole
