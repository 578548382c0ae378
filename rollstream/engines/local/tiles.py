"""Cutting what single tokens attend to into tiles of one length, so that no row is padded far."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from rollstream.engines.local.pages import SPARE, PageList

SHARERS = 8
"""A tile of a shared prefix is read once for up to this many tokens."""
_LEAST_SHARERS = 4


def tile_length(device: torch.device) -> int:
    """Longer tiles have more padding, and fewer partial results to add up."""
    return 32 if device.type == "cpu" else 64


class Tiles(NamedTuple):
    pages: NDArray[np.int64]
    """Axes: tile, key."""
    readers: NDArray[np.int64]
    """Axes: tile, reader. Which of the tokens attend to it."""
    offsets: NDArray[np.int64]
    """How far each reader lies past the tile's first key, or -1 for one that is only padding."""

    @classmethod
    def of(cls, contexts: Sequence[PageList], length: int) -> Self:
        """With one reader each. A context ends with its reader's own page."""
        sizes = np.array([len(each) for each in contexts])
        counts, spares = -(-sizes // length), np.full(length, SPARE)
        parts = [part for each in contexts for part in (each, spares[: -len(each) % length])]
        readers = np.repeat(np.arange(len(contexts)), counts)
        starts = (np.arange(len(readers)) - (counts.cumsum() - counts)[readers]) * length
        offsets = sizes[readers] - 1 - starts
        return cls(np.concatenate(parts).reshape(-1, length), readers[:, None], offsets[:, None])

    @property
    def size(self) -> int:
        return len(self.pages)

    def shared(self) -> tuple["Tiles", "Tiles"]:
        """Those that keep one reader, and those that now have several."""
        last = self.pages[:, -1]  # which stands for the whole prefix, if the tile is full
        order = np.argsort(last, kind="stable")
        _, firsts, counts = np.unique(last[order], return_index=True, return_counts=True)
        ranks = np.arange(self.size) - np.repeat(firsts, counts)
        seats = ranks % SHARERS
        sharing = np.repeat(counts, counts) - (ranks - seats) >= _LEAST_SHARERS
        sharing &= last[order] != SPARE
        own, members, seats = np.sort(order[~sharing]), order[sharing], seats[sharing]
        leaders, tiles = members[seats == 0], np.cumsum(seats == 0) - 1
        readers = self.readers[leaders].repeat(SHARERS, 1)
        offsets = np.full_like(readers, -1)
        readers[tiles, seats] = self.readers[members, 0]
        offsets[tiles, seats] = self.offsets[members, 0]
        return Tiles(*(each[own] for each in self)), Tiles(self.pages[leaders], readers, offsets)

    def padded(self, size: int, rows: int) -> "Tiles":
        """The new tiles are spread over the rows, since sums into one place wait for each other."""
        extra, seats = size - self.size, self.readers.shape[1]
        spread = np.arange(extra * seats).reshape(extra, seats) % rows
        more = (np.full((extra, self.pages.shape[1]), SPARE), spread, np.full_like(spread, -1))
        return Tiles(*(np.concatenate(pair) for pair in zip(self, more, strict=True)))
