"""Feeds several growing sequences to a model, and computes what they share only once."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from os.path import commonprefix
from typing import Any, NamedTuple, Protocol

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from chatplate_workers.runtime.model import LanguageModel

PASS_TOKENS = 512  # bounds the memory of one forward pass


class Feed(NamedTuple):
    row: int
    ids: Sequence[int]  # the row's whole sequence so far
    logits: int  # for how many of its last tokens


class Context(Protocol):
    def begin(self, prompts: Sequence[Sequence[int]]) -> None:
        """Starts new rows. What the first shares with the last batch's first is kept."""

    def read(self, feeds: Sequence[Feed]) -> list[torch.Tensor]: ...


def _forward(model: LanguageModel, ids: Sequence[int], wanted: Sequence[int], **inputs: Any) -> Any:
    head = model.network.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, states: states[0][:, list(wanted)]):
        return model.network(input_ids=torch.tensor([ids], device=model.device), use_cache=True, **inputs)


class PackedContext:
    """All rows lie in one sequence, and a mask shows each token only its own row's.

    So nothing is padded, a shared prefix is stored once, and rows advance by different numbers of tokens.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._cache = DynamicCache()
        self._first_prompt: Sequence[int] = ()
        self._rows: list[tuple[list[int], list[int]]] = []  # each one's tokens, and their places in the cache
        self._length = 0

    def begin(self, prompts: Sequence[Sequence[int]]) -> None:
        kept = commonprefix([list(self._first_prompt), list(prompts[0][:-1])])[: self._length]
        if not kept:
            self._cache = DynamicCache()
        elif extra := self._cache.get_seq_length() - len(kept):
            self._cache.crop(-extra)
        self._rows = [(list(kept), list(range(len(kept)))), *(([], []) for _ in prompts[1:])]
        self._first_prompt, self._length = prompts[0], len(kept)

    def read(self, feeds: Sequence[Feed]) -> list[torch.Tensor]:
        start, tokens = self._length, [token for feed in feeds for token in self._place(feed)]
        visible = torch.zeros(len(self._rows), self._length, dtype=torch.bool)
        for feed in feeds:
            visible[feed.row, self._rows[feed.row][1]] = True
        try:
            chunks = range(0, len(tokens), PASS_TOKENS)
            logits = [self._pass(tokens[at : at + PASS_TOKENS], start + at, visible) for at in chunks]
        except BaseException:
            self._first_prompt = ()  # the cache is half written
            raise
        return list(torch.cat(logits).split([feed.logits for feed in feeds]))

    def _place(self, feed: Feed) -> list[tuple[int, int, int, bool]]:
        """Its new tokens, each with its position, its row and whether its logits are wanted."""
        ids, places = self._rows[feed.row]
        if not ids:
            sharable = list(feed.ids[: len(feed.ids) - feed.logits])
            shared, donor = max((len(commonprefix([sharable, other])), at) for other, at in self._rows)
            ids, places = sharable[:shared], donor[:shared]
        # Tokens that were guessed, and turned out wrong, stay in the cache unseen.
        known = min(len(commonprefix([ids, list(feed.ids)])), len(feed.ids) - feed.logits)
        new = range(known, len(feed.ids))
        self._rows[feed.row] = list(feed.ids), places[:known] + list(range(self._length, self._length + len(new)))
        self._length += len(new)
        return [(feed.ids[at], at, feed.row, at >= len(feed.ids) - feed.logits) for at in new]

    def _pass(self, tokens: Sequence[tuple[int, int, int, bool]], start: int, visible: torch.Tensor) -> torch.Tensor:
        ids, positions, rows, is_wanted = map(list, zip(*tokens, strict=True))
        device, dtype = self._model.device, self._model.network.dtype
        is_seen = visible[rows, : start + len(ids)].tril(start).to(device)
        mask = torch.zeros(is_seen.shape, dtype=dtype, device=device).masked_fill_(~is_seen, torch.finfo(dtype).min)
        wanted = [at for at, is_it in enumerate(is_wanted) if is_it]
        inputs = {"attention_mask": mask[None, None], "position_ids": torch.tensor([positions], device=device)}
        logits: torch.Tensor = _forward(self._model, ids, wanted, cache=self._cache, **inputs).logits[0]
        return logits


class SeparateContexts:
    """A cache for each row, for architectures with a sliding window, a recurrent state or ALiBi."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._prefix: tuple[list[int], Any] = ([], None)
        self._last_prompt: list[int] = []
        self._rows: dict[int, tuple[int, Any]] = {}

    def begin(self, prompts: Sequence[Sequence[int]]) -> None:
        heads = [list(prompt[:-1]) for prompt in prompts]
        shared = list(commonprefix(heads if len(heads) > 1 else [*heads, self._last_prompt]))
        if shared != self._prefix[0]:
            self._prefix = shared, self._extend(shared, None, 1)[1] if shared else None
        self._last_prompt, self._rows = heads[0], {}

    def read(self, feeds: Sequence[Feed]) -> list[torch.Tensor]:
        results = []
        for feed in feeds:
            ids, prefix_cache = self._prefix
            seen, cache = self._rows.get(feed.row) or (len(ids), deepcopy(prefix_cache))
            logits, cache = self._extend(feed.ids[0 if cache is None else seen :], cache, feed.logits)
            self._rows[feed.row] = len(feed.ids), cache
            results.append(logits)
        return results

    def _extend(self, ids: Sequence[int], cache: Any, count: int) -> tuple[torch.Tensor, Any]:
        is_recurrent = cache is not None and any(cache.is_linear)  # such a state takes one token at a time
        logits: list[torch.Tensor] = []
        for piece in [[token] for token in ids] if is_recurrent else [list(ids)]:
            output = _forward(self._model, piece, range(len(piece))[-count:], cache=cache)
            logits, cache = [*logits, output.logits[0]], output.get("cache")
        return torch.cat(logits)[-count:], cache


@torch.inference_mode()
def choose_context(model: LanguageModel) -> Context:
    """Packing is used only where it is seen to give the logits of plain decoding."""
    first, second = [5, 6, 7, 8], [5, 9, 4]
    with suppress(Exception):  # an architecture that cannot take such a mask may fail in any way
        plain = _forward(model, second, [2])
        if all(type(layer) is DynamicLayer for layer in plain.cache.layers) and not _has_local_attention(model):
            packed = PackedContext(model)
            packed.begin([first, second])
            found, expected = packed.read([Feed(0, first, 1), Feed(1, second, 1)])[1].float(), plain.logits[0].float()
            if (found - expected).norm() <= max(1e-4, 8 * torch.finfo(model.network.dtype).eps) * expected.norm():
                return PackedContext(model)
    return SeparateContexts(model)


def _has_local_attention(model: LanguageModel) -> bool:
    """These work from a token's place in the cache, not its position, which shows only in long texts."""
    settings = model.network.config.get_text_config().to_dict()
    rope = str((settings.get("rope_parameters") or {}).get("rope_type"))
    by_place = ("attention_layers", "attn_temperature_tuning", "attention_chunk_size", "alibi", "index_topk")
    return any(settings.get(key) for key in by_place) or rope in ("dynamic", "longrope")
