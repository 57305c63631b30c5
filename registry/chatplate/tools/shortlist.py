"""Ranks tools by how well their words match a request (Okapi BM25), for a set too large to list in a prompt."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from chatplate.tools.schemas import MAX_TOOLS, Tool

SATURATION, LENGTH_WEIGHT = 1.5, 0.75  # BM25's k1 and b
STEM_LETTERS = 5  # cutting words short stems them in any language
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[\u3040-\u30ff\u3400-\u9fff]|[^\W\d_]+")


def terms(text: str) -> list[str]:
    return [word.lower().removesuffix("s")[:STEM_LETTERS] for word in _WORD.findall(text)]


def _texts(schema: Any) -> Iterator[str]:
    """Yields the names, descriptions and choices of a schema's arguments."""
    if isinstance(schema, dict):
        yield str(schema.get("description", ""))
        yield from map(str, schema.get("enum", ()))
        yield from _texts(schema.get("items"))
        for name, inner in schema.get("properties", {}).items():
            yield name
            yield from _texts(inner)


@lru_cache(maxsize=2 * MAX_TOOLS)
def _term_counts(text: str) -> Counter[str]:
    return Counter(terms(text))


def rank_tools(tools: Sequence[Tool], texts: Sequence[str]) -> list[Tool]:
    """Sorts tools by how well they match the texts, each of which counts twice as much as the one before."""
    # What a tool is called and what it does count twice as much as its arguments.
    documents = [_term_counts(" ".join([one.name, one.description] * 2 + [*_texts(one.parameters)])) for one in tools]
    lengths, scores = [document.total() for document in documents], [0.0] * len(tools)
    usual = sum(lengths) / len(tools)
    for age, text in enumerate(reversed(texts)):
        for term in dict.fromkeys(terms(text)):
            counts = {at: document[term] for at, document in enumerate(documents) if term in document}
            rarity = math.log(1 + (len(tools) - len(counts) + 0.5) / (len(counts) + 0.5))
            for at, count in counts.items():
                damping = SATURATION * (1 - LENGTH_WEIGHT + LENGTH_WEIGHT * lengths[at] / usual)
                scores[at] += 0.5**age * rarity * count / (count + damping)
    return [tools[at] for at in sorted(range(len(tools)), key=lambda at: -scores[at])]
