"""Decoding with a key-value cache: feeds growing sequences to a model, and computes what they share only once."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, Protocol

import torch
from transformers import DynamicCache

from chatplate.prefixes import common_prefix_length
from chatplate_workers.runtime.batching import PrefixTree
from chatplate_workers.runtime.model import LanguageModel


class Feed(NamedTuple):
    row: int
    ids: Sequence[int]  # the row's whole sequence so far
    logits: int  # for how many of its last tokens


class Context(Protocol):
    def begin(self, prompts: Sequence[Sequence[int]]) -> None:
        """Starts new rows. What the first shares with the last batch's first is kept."""

    def read(self, feeds: Sequence[Feed]) -> list[torch.Tensor]: ...


class PackedContext:
    """One cache for all rows, as a prefix tree: nothing is padded, and rows advance by different amounts."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._cache, self._tree = DynamicCache(), PrefixTree()
        self._first: Sequence[int] = ()  # the tokens at the start of the cache

    def begin(self, prompts: Sequence[Sequence[int]]) -> None:
        self._first = self._first[: common_prefix_length(self._first, prompts[0][:-1])]
        if not self._first:
            self._cache = DynamicCache()
        elif extra := self._cache.get_seq_length() - len(self._first):
            self._cache.crop(-extra)
        self._tree = PrefixTree()
        self._tree.add(self._first)

    def read(self, feeds: Sequence[Feed]) -> list[torch.Tensor]:
        model, tree, start = self._model, self._tree, len(self._tree)
        # Tokens that were drafted, and turned out wrong, stay in the cache unseen.
        paths = [tree.add(feed.ids, repeated=feed.logits) for feed in feeds]
        wanted = [place for feed, path in zip(feeds, paths, strict=True) for place in path[len(path) - feed.logits :]]
        first, self._first = self._first, ()  # a pass that fails leaves the cache half written
        logits = []
        for at in range(start, len(tree), model.pass_tokens):
            places = range(at, min(at + model.pass_tokens, len(tree)))
            read = [place - at for place in wanted if place in places]
            logits.append(model.forward(tree.inputs(places, model.dtype), read, cache=self._cache)[0])
        self._first = list(feeds[0].ids) if paths[0][-1] == len(paths[0]) - 1 else first
        return list(torch.cat(logits).split([feed.logits for feed in feeds]))


class SeparateContexts:
    """A cache for each row, for architectures with a recurrent state or ALiBi, and past a sliding window."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._prefix: tuple[list[int], Any] = ([], None)
        self._last_prompt: list[int] = []
        self._rows: dict[int, tuple[int, Any]] = {}

    def begin(self, prompts: Sequence[Sequence[int]]) -> None:
        heads = [list(prompt[:-1]) for prompt in prompts]
        shared = heads[0][: common_prefix_length(*heads if len(heads) > 1 else [*heads, self._last_prompt])]
        if shared != self._prefix[0]:
            cache = self._extend(shared, 0, None, 1)[1] if shared else None
            self._prefix = ([], None) if _is_recurrent(cache) else (shared, cache)
        self._last_prompt, self._rows = heads[0], {}

    def read(self, feeds: Sequence[Feed]) -> list[torch.Tensor]:
        results = []
        for feed in feeds:
            ids, prefix_cache = self._prefix
            seen, cache = self._rows.get(feed.row) or (len(ids), deepcopy(prefix_cache))
            if cache is None or seen > len(feed.ids) - feed.logits:
                seen, cache = 0, None
            logits, cache = self._extend(feed.ids, seen, cache, feed.logits)
            self._rows[feed.row] = len(feed.ids), cache
            results.append(logits)
        return results

    def _extend(self, ids: Sequence[int], seen: int, cache: Any, count: int) -> tuple[torch.Tensor, Any]:
        logits, step = [], 1 if _is_recurrent(cache) else len(ids)
        for at in range(seen, len(ids), step):
            positions = range(at, min(at + step, len(ids)))
            inputs = {"input_ids": torch.tensor([ids[at : positions.stop]])}
            if self._model.takes_positions:  # some hybrids do not count them from their cache
                inputs["position_ids"] = torch.tensor([positions])
            found, cache = self._model.forward(inputs, range(len(positions))[-count:], cache=cache)
            logits.append(found)
        return torch.cat(logits)[-count:], cache


def _is_recurrent(cache: Any) -> bool:
    """Whether the cache has a recurrent state, for which a whole prompt is faster than continuing a prefix."""
    return cache is not None and any(cache.is_linear)


def choose_context(model: LanguageModel, longest: int | None = None) -> Context:
    """Chooses the kind of cache for sequences of up to `longest` tokens, or of any length that the model reads."""
    is_packed = min(longest or model.context_length, model.context_length) <= model.packing_limit
    return PackedContext(model) if is_packed else SeparateContexts(model)


@torch.inference_mode()
def generate(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    is_done: Callable[[int, list[int]], bool],
    limit: int,
    steer: Callable[[torch.Tensor], torch.Tensor] = lambda logits: logits,
) -> list[list[int]]:
    """Greedy continuations, each until `is_done(row, its tokens)`. `steer` may replace a step's logits."""
    longest = max(map(len, prompts))
    context, written = choose_context(model, longest + limit), [list[int]() for _ in prompts]
    context.begin(prompts)
    active, logits = list(range(len(prompts))), torch.zeros(len(prompts), model.size, device=model.device)
    for _ in range(max(1, min(limit, model.context_length - longest))):
        logits[active] = torch.cat(context.read([Feed(row, [*prompts[row], *written[row]], 1) for row in active]))
        for row, token in zip(active, steer(logits)[active].argmax(-1).tolist(), strict=True):
            written[row].append(token)
        if not (active := [row for row in active if not is_done(row, written[row])]):
            break
    return written
