"""The start that texts or token sequences share."""

from collections.abc import Sequence


def common_prefix_length(*sequences: Sequence[object]) -> int:
    differing = (at for at, items in enumerate(zip(*sequences, strict=False)) if items.count(items[0]) < len(items))
    return next(differing, min(map(len, sequences)))
