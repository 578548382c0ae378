"""Attention of single tokens that reads the pages where they lie. For float32 on a CPU, where
gathering the keys takes as long as attending to them.

The scores are a product sampled at a sparse pattern, and the values are summed as embeddings are.
"""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from rollstream.engines.local.tiles import tile_mask

with warnings.catch_warnings(action="ignore"):
    torch.zeros(1, 1).to_sparse_csr()  # a process's first such tensor warns that they are in beta


class SparseDecode:
    """One pass's. A row of the pattern is a token's query head, and a column a page's key head."""

    def __init__(self, fields: Sequence[Tensor], query: Tensor, keys: Tensor) -> None:
        """Takes the fields of `Tiles` with one reader each, and any layer's query and keys."""
        pages, readers, offsets = fields
        (tokens, heads, _), (size, key_heads, _), length = query.shape, keys.shape, pages.shape[1]
        self._rows, order = (readers * heads + torch.arange(heads)).flatten().sort(stable=True)
        tiles, key_head = order // heads, order % heads // (heads // key_heads)
        self._columns = pages.int()[tiles].mul_(key_heads).add_(key_head[:, None]).flatten()
        self._starts = (
            torch.searchsorted(self._rows, torch.arange(tokens * heads + 1)).int() * length
        )
        self._offsets, self._length = offsets[tiles], length
        self._shape = (tokens * heads, size * key_heads)
        self._masks: dict[int | None, Tensor] = {}

    @staticmethod
    def suits(fields: Sequence[Tensor], query: Tensor, keys: Tensor) -> bool:
        pages, readers, _ = fields
        # torch refuses a pattern with more entries than its matrix, as padding can give a tiny one.
        fits = pages.numel() <= len(query) * len(keys) * keys.shape[1]
        return keys.is_cpu and keys.dtype == torch.float32 and readers.shape[1] == 1 and fits

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For each row: the highest score, and relative to it the sums of shares and of values."""
        width = query.shape[-1]
        scores = torch.sparse.sampled_addmm(
            self._mask(window), query.reshape(-1, width), keys.view(-1, width).T, alpha=scale
        )
        scores = scores.values().view(-1, self._length)
        highest = scores.new_full(self._shape[:1], torch.finfo(scores.dtype).min)
        highest.scatter_reduce_(0, self._rows, scores.amax(-1), "amax")
        shares = scores.sub_(highest.index_select(0, self._rows)[:, None]).exp_()
        totals = torch.zeros_like(highest).scatter_add_(0, self._rows, shares.sum(-1))
        output = embedding_bag(
            self._columns,
            values.view(-1, width),
            self._starts,
            mode="sum",
            per_sample_weights=shares.view(-1),
            include_last_offset=True,
        )
        return highest, totals, output

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            mask = tile_mask(self._offsets, self._length, window).flatten()
            # The product takes each entry alone, so columns may repeat and be in any order.
            self._masks[window] = torch.sparse_csr_tensor(
                self._starts, self._columns, mask, self._shape, check_invariants=False
            )
        return self._masks[window]
