"""Lays sequences out for a forward pass, and sizes the passes to the memory that there is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence


def run_in_batches[Item, Result](
    items: Sequence[Item], run: Callable[[Sequence[Item]], Result], size: Callable[[Sequence[Item]], int]
) -> Iterator[tuple[Sequence[Item], Result]]:
    """Runs items in batches of `size`, and halves a batch when a device runs out of memory."""
    most = len(items)
    while items:
        batch = items[: max(1, size(items[:most]))]
        try:
            result = run(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
            most = len(batch) // 2
        else:
            yield batch, result
            items = items[len(batch) :]


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, torch.Tensor]
    places: Sequence[Sequence[int]]  # of each sequence's tokens in the flattened inputs


def padded(sequences: Sequence[Sequence[int]]) -> Batch:
    """Pads sequences on the right, where padding can reach no real token in any architecture."""
    rows = [torch.tensor(ids) for ids in sequences]
    ids, mask = (pad_sequence(tensors, batch_first=True) for tensors in (rows, list(map(torch.ones_like, rows))))
    places = [range(row * ids.shape[1], row * ids.shape[1] + len(one)) for row, one in enumerate(sequences)]
    return Batch({"input_ids": ids, "attention_mask": mask}, places)


def packed(sequences: Sequence[Sequence[int]], dtype: torch.dtype) -> Batch:
    tree = PrefixTree()
    places = [tree.add(ids) for ids in sequences]
    return Batch(tree.inputs(range(len(tree)), dtype), places)


class PrefixTree:
    """Packs many sequences into one, with each shared prefix once. The attention mask shows a token only its own."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, int], int] = {}  # by the place of the token before, and the token
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._paths: list[list[int]] = []  # for each place, the places of the sequence that brought it

    def __len__(self) -> int:
        return len(self._tokens)

    def add(self, ids: Sequence[int], *, repeated: int = 0) -> list[int]:
        """Adds a sequence, and returns its places. The last `repeated` tokens get new ones, even if they are shared."""
        path, place = list[int](), -1
        for position, token in enumerate(ids):
            key = place, token
            if position < len(ids) - repeated and key in self._places:
                place = self._places[key]
            else:
                self._places.setdefault(key, place := len(self))
                self._tokens.append(token)
                self._positions.append(position)
                self._paths.append(path)
            path.append(place)
        return path

    def inputs(self, places: range, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """The model's inputs for the tokens at these places, when all before them are in the cache."""
        paths = {id(self._paths[place]): self._paths[place] for place in places}
        on_path = torch.zeros(len(paths), len(self), dtype=torch.bool)
        for row, path in zip(on_path, paths.values(), strict=True):
            row[path] = True
        rows = {key: row for row, key in enumerate(paths)}
        is_seen = on_path[[rows[id(self._paths[place])] for place in places], : places.stop].tril(places.start)
        mask = torch.zeros(is_seen.shape, dtype=dtype).masked_fill_(~is_seen, torch.finfo(dtype).min)
        return {
            "input_ids": torch.tensor([self._tokens[places.start : places.stop]]),
            "position_ids": torch.tensor([self._positions[places.start : places.stop]]),
            "attention_mask": mask[None, None],
        }
