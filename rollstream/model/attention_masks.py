"""Attention masks, made a block of queries at a time, so that none ever exists whole.

In a prefix tree's depth-first order, a block of consecutive nodes sees only itself and its first
node's ancestors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollstream.algorithms.arrays import to_device
from rollstream.model.tree import PrefixTree

Qkv = Sequence[Tensor]
"""Queries, keys and values. Their axes are batch, head, node and feature."""
Attention = Callable[[Qkv, float | None, int | None], Tensor]
"""One pass's attention over its tree, given a layer's scale and its sliding window."""


class MaskBlock(NamedTuple):
    """Some queries, the keys that any of them sees, and their part of the mask."""

    queries: slice
    keys: Tensor | slice
    mask: Tensor

    def seen(self, states: Tensor) -> Tensor:
        """Selects its keys or values."""
        if isinstance(self.keys, slice):
            return states[:, :, self.keys]
        return states.index_select(2, self.keys)


class TreeMask:
    """Node q sees node k when `window_starts[q] <= k <= q < subtree_ends[k]`."""

    def __init__(self, tree: PrefixTree, window: int | None) -> None:
        self._starts, self._ends = window_starts(tree, window), tree.subtree_ends

    def block(self, queries: slice, device: torch.device, dtype: torch.dtype) -> MaskBlock:
        """Those queries' block. Its mask is added to the scores, and has the axes query and key."""
        start, stop, ends = queries.start, queries.stop, self._ends
        own, starts = np.arange(start, stop), self._starts[queries]
        lowest = int(starts.min())
        keys = np.append(lowest + np.flatnonzero(ends[lowest:start] > start), own)
        # Every query sees most of a long path, so only the other keys are compared.
        columns = np.flatnonzero((keys < starts.max()) | (keys >= start) | (ends[keys] < stop))
        some, rows = keys[columns], own[:, None]
        hidden = (some < starts[:, None]) | (rows < some) | (rows >= ends[some])
        mask = torch.zeros(len(own), len(keys), dtype=dtype, device=device)
        added = np.where(hidden, np.float32(-np.inf), np.float32(0))
        mask[:, to_device(columns, device)] = to_device(added, device, dtype)
        if stop - keys[0] == len(keys):
            return MaskBlock(queries, slice(int(keys[0]), stop), mask)
        return MaskBlock(queries, to_device(keys, device), mask)


def window_starts(tree: PrefixTree, window: int | None) -> NDArray[np.int64]:
    """For each node, its earliest ancestor within a sliding window. Without one, 0."""
    if window is None:
        return np.zeros(len(tree), np.int64)
    # The ancestor at some depth is the last node of that depth which does not come later.
    nodes, depths = np.arange(len(tree)), np.maximum(tree.positions - window + 1, 0)
    by_depth = np.sort(tree.positions * len(tree) + nodes)
    found = np.searchsorted(by_depth, depths * len(tree) + nodes, "right") - 1
    starts: NDArray[np.int64] = by_depth[found] % len(tree)
    return starts


def spans(length: int, size: int) -> list[slice]:
    """Cuts a length into blocks, last first: the others fit in the memory that the last frees."""
    return [slice(start, min(start + size, length)) for start in reversed(range(0, length, size))]


class RowMask:
    """A model's own mask for plain rows, from what transformers would make the whole one of."""

    def __init__(self, make: Callable[..., Tensor], settings: dict[str, Any]) -> None:
        self._make, self._settings = make, settings
        self._keys: dict[tuple[int, int], slice] = {}
        self.window: int | None = settings.get("local_size")
        length, padding = settings["kv_length"], settings.get("attention_mask")
        self.is_causal = bool(
            settings.get("allow_is_causal_skip", True)
            and settings["q_length"] == length
            and (self.window is None or length < self.window)
            and (padding is None or padding.all())
        )
        """Whether each token sees just the earlier ones, which a fused kernel needs no mask for."""

    def block(self, queries: slice) -> MaskBlock:
        if (name := (queries.start, queries.stop)) not in self._keys:
            mask = self._part(queries, slice(0, self._settings["kv_length"]))
            best = mask.amax((0, 1, 2))
            seen = (best == 0 if best.is_floating_point() else best).nonzero()
            self._keys[name] = slice(int(seen[0]), int(seen[-1]) + 1)
        return MaskBlock(queries, self._keys[name], self._part(queries, self._keys[name]))

    def whole(self) -> Tensor:
        return self._part(*(slice(0, self._settings[name]) for name in ("q_length", "kv_length")))

    def _part(self, queries: slice, keys: slice) -> Tensor:
        own = {
            "q_length": queries.stop - queries.start,
            "q_offset": self._settings.get("q_offset", 0) + queries.start,
            "kv_length": keys.stop - keys.start,
            "kv_offset": self._settings.get("kv_offset", 0) + keys.start,
            "allow_is_causal_skip": False,
        }
        return self._make(**self._settings | own)
