"""Tokenizes many prompts to the same ids as the tokenizer, but asks it about each distinct word only once.

Tokenizing is most of the cost of a training set, and most of that is spent on words that have been seen before.
"""

import re
import string
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, compress, count, islice, pairwise, repeat
from operator import itemgetter, not_
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

MAX_CACHED_CHARS = 3_000_000  # about 250,000 words, or 70 MB
LONG_WORD_CHARS = 60
JOINED_WORDS = 100
_JOINABLE = re.compile("[^<]*[a-zA-Z0-9]")
_TAG = "<[^ <>]{1,60}>"
_MARKS = {*string.punctuation, "\n"}
_WHOLE_TEXT = re.compile(".+", re.DOTALL)
_SAMPLE = " It's  1234, or\n\n  so. Grüß (a-b) x=1;y.z\t a 你好 b \n"

Span = tuple[int, int]


class _Words:
    """A cache of token ids by word. Words follow `anchor`, since some tokenizers add a space to a text's start."""

    def __init__(self, tokenizer: "Tokenizer", anchor: str) -> None:
        self._tokenizer, self._anchor = tokenizer, anchor
        self._skipped = len(tokenizer.encode(anchor, add_special_tokens=False))
        self.ids: dict[str, tuple[int, ...]] = {}
        self._lengths: dict[str, int] = {}
        self._offsets: dict[str, list[Span]] = {}
        self._chars = 0

    def lengths_of(self, words: list[str]) -> list[int]:
        """Returns each word's number of tokens, and leaves its ids in `ids` until the next call."""
        if self._chars > MAX_CACHED_CHARS:
            # The words that came first are mostly the common ones.
            self.ids, self._offsets = dict(islice(self.ids.items(), len(self.ids) // 2)), {}
            self._lengths, self._chars = (
                dict(zip(self.ids, map(len, self.ids.values()), strict=True)),
                sum(map(len, self.ids)),
            )
        # Looking words up is most of the cost, so a known word is looked up only once.
        lengths = list(map(self._lengths.get, words, repeat(0)))
        unknown = list(compress(count(), map(not_, lengths)))
        self._learn({words[place] for place in unknown})
        for place in unknown:
            lengths[place] = self._lengths[words[place]] = len(self.ids[words[place]])
        return lengths

    def _learn(self, new: set[str]) -> None:
        self._chars += sum(map(len, new))
        # After a letter, any later word is cut off again. Tokenizing many as one text saves a third.
        joinable = list(filter(_JOINABLE.fullmatch, new)) if self._anchor else []
        groups = [joinable[start : start + JOINED_WORDS] for start in range(0, len(joinable), JOINED_WORDS)]
        for group, encoding in zip(groups, self._encode(map("".join, groups)), strict=True):
            ids, starts = tuple(encoding.ids), list(map(itemgetter(0), encoding.offsets))
            cuts = [bisect_left(starts, place) for place in accumulate(map(len, group), initial=len(self._anchor))]
            self.ids.update(zip(group, (ids[low:high] for low, high in pairwise(cuts)), strict=True))
        others = list(new.difference(joinable))
        for word, encoding in zip(others, self._encode(others), strict=True):
            self.ids[word] = tuple(encoding.ids[self._skipped :])
            if len(word) > LONG_WORD_CHARS or "<" in word:  # costly to tokenize again, or where a reply ends
                self._keep_offsets(word, encoding)

    def _encode(self, texts: Iterable[str]) -> "list[Encoding]":
        anchored = [self._anchor + text for text in texts]
        encodings: list[Encoding] = self._tokenizer.encode_batch(anchored, add_special_tokens=False)
        return encodings

    def tokens_before(self, word: str, place: int, *, wholly: bool) -> int:
        """Counts a word's tokens that lie before a character: wholly, or at least in part."""
        if word not in self._offsets:
            self._keep_offsets(word, self._tokenizer.encode(self._anchor + word, add_special_tokens=False))
        search = bisect_right if wholly else bisect_left
        return search(self._offsets[word], place + len(self._anchor), key=itemgetter(wholly))

    def _keep_offsets(self, word: str, encoding: "Encoding") -> None:
        self._offsets[word] = encoding.offsets[self._skipped :]
        self._chars += 2 * len(word)


class Encoded:
    """One prompt's tokens, as cached words. Read it before the encoder is given more prompts."""

    def __init__(self, words: list[str], lengths: list[int], first: _Words, later: _Words) -> None:
        self._words, self._caches, self._counts = words, (first, later), list(accumulate(lengths, initial=0))

    def __len__(self) -> int:
        return self._counts[-1]

    @property
    def ids(self) -> list[int]:
        first, later = self._caches
        return [*first.ids[self._words[0]], *chain.from_iterable(map(later.ids.__getitem__, self._words[1:]))]

    def token_ranges(self, spans: Sequence[Span]) -> list[range]:
        """Returns the range of tokens that overlap each span of characters. No token is in two."""
        places = list(accumulate(map(len, self._words[:-1]), initial=0)) if spans else []

        def before(index: int, place: int, wholly: bool) -> int:
            inside = self._caches[index > 0].tokens_before(self._words[index], place - places[index], wholly=wholly)
            return self._counts[index] + inside

        ranges, done = [], 0
        for start, end in spans:
            low = max(before(bisect_right(places, start) - 1, start, True), done)
            if low < (high := before(max(bisect_left(places, end) - 1, 0), end, False)):
                ranges.append(range(low, done := high))
        return ranges


class CachedEncoder:
    """Tokenizes prompts word by word, through a cache of bounded size."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self._first, self._later = _Words(tokenizer, ""), _Words(tokenizer, "a")
        self._word: re.Pattern[str] | None = None

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        """Tokenizes prompts with add_special_tokens=False, since a template writes its own."""
        if texts and not self._word:
            word, sample = _word_pattern(self._tokenizer), [texts[0], _SAMPLE + texts[0] + _SAMPLE]
            by_word, at_once = ([one.ids for one in self._encode(sample, pattern)] for pattern in (word, _WHOLE_TEXT))
            self._word = word if by_word == at_once else _WHOLE_TEXT  # a normalizer may look across words
        return self._encode(texts, self._word or _WHOLE_TEXT)

    def _encode(self, texts: Sequence[str], word: re.Pattern[str]) -> list[Encoded]:
        cut = [word.findall(text) or [""] for text in texts]
        firsts = self._first.lengths_of([words[0] for words in cut])
        later = iter(self._later.lengths_of(list(chain.from_iterable(words[1:] for words in cut))))
        return [
            Encoded(words, [first, *islice(later, len(words) - 1)], self._first, self._later)
            for words, first in zip(cut, firsts, strict=True)
        ]


def _word_pattern(tokenizer: "Tokenizer") -> re.Pattern[str]:
    """The pattern that splits text at spaces and punctuation, wherever no token reaches across them.

    Nothing is cut inside a tag, such as <|im_end|>.
    """
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokens = tokenizer.get_vocab().keys() - set(filter(re.compile(_TAG).fullmatch, added))
    vocabulary = "\0".join(tokens).replace("Ġ", " ").replace("▁", " ").replace("Ċ", "\n")
    # What follows an added token is read as the start of a text, or loses its blank space.
    before_space = {*re.findall("([!-~]) ", vocabulary), *(token[-1:] for token in added)}
    if any(map(str.isalnum, before_space)):
        return _WHOLE_TEXT
    after_letter = {*re.findall(r"[a-zA-Z0-9]([\W_])", vocabulary), "'"}
    marks, ends = (re.escape("".join(_MARKS - joined)) for joined in (after_letter, before_space | {"\n"}))
    plain, uncut = f"[^ <{marks}]*+", rf"(?<![^\W_])(?<![0{ends}]) |(?<![a-zA-Z0-9])[^ <]|{_TAG}|<"
    # The first branch is only a shorter way to the commonest words.
    return re.compile(rf"(?s) [a-zA-Z0-9]++(?![^ {marks}]|<)|(?:{_TAG}|.){plain}(?:(?:{uncut}){plain})*+")
