"""Attention of single tokens over tiles of pages, with no shape or index that needs the host.

Each tile's keys are gathered and scored alone, and the tiles of a token are summed with a running
softmax. Scores and sums are in float32 whatever the model's type, as in a fused kernel.
"""

import logging
import warnings
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from rollstream.algorithms.arrays import to_device
from rollstream.engines.local.kv_cache import KVCache
from rollstream.engines.local.memory import slice_size
from rollstream.engines.local.plan import Tiles, tile_length, tile_mask, upload_together
from rollstream.model.accelerator import CUDA
from rollstream.model.probes import attempt
from rollstream.schemas.errors import one_line

Decode = Callable[[Sequence[Tensor]], Callable[[Tensor, Tensor, Tensor, float, int | None], Tensor]]
"""Makes one pass's attention from its tiles."""

_LOG = logging.getLogger("engine")
with warnings.catch_warnings(action="ignore"):
    torch.zeros(1, 1).to_sparse_csr()  # a process's first such tensor warns that they are in beta


class _Slice:
    """Tiles that are gathered together. Each key head of each tile is one entry of a product."""

    def __init__(self, pages: Tensor, readers: Tensor, offsets: Tensor, heads: int) -> None:
        head = torch.arange(heads, device=pages.device)[:, None]
        self.tiles, self.length = pages.shape
        self.keys = (pages[:, None] * heads + head).flatten()
        self.queries = (readers[:, None] * heads + head).flatten()
        self._offsets = offsets
        self._masks: dict[int | None, Tensor] = {}

    def gather(self, states: Tensor) -> Tensor:
        width = states.shape[-1]
        return states.view(-1, width).index_select(0, self.keys).view(-1, self.length, width)

    def mask(self, window: int | None) -> Tensor:
        """Axes: tile, key head, reader, query head, key."""
        if window not in self._masks:
            self._masks[window] = tile_mask(self._offsets, self.length, window)[:, None, :, None]
        return self._masks[window]


class DecodeAttention:
    """One pass's decode attention. Its indices and masks are made once, for every layer."""

    def __init__(self, tiles: Sequence[Tensor]) -> None:
        """Takes the fields of one `Tiles` after another, on the device."""
        sets = (tiles[start : start + 3] for start in range(0, len(tiles), 3))
        self._unread = [fields for fields in sets if len(fields[0])]
        self._sparse: SparseDecode | None = None
        self._slices: list[_Slice] = []

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """The query's and the result's axes are token, head and feature."""
        while self._unread:
            self._prepare(self._unread.pop(), query, keys)
        heads, width = keys.shape[1:]
        # Heads that share keys take the place of the query length, so no key is repeated.
        grouped = query.reshape(len(query) * heads, -1, width)
        group = grouped.shape[1]
        if self._sparse:
            sums = self._sparse(grouped.float(), keys, values, scale, window)
            highest, totals, output = (each.view(len(grouped), group, -1) for each in sums)
        else:
            output = torch.zeros_like(grouped, dtype=torch.float32)
            totals = output.new_zeros(len(output), group, 1)
            highest = torch.full_like(totals, torch.finfo(torch.float32).min)
        for number, part in enumerate(self._slices):
            asking = grouped.index_select(0, part.queries).view(part.tiles * heads, -1, width)
            scores = _product(asking, part.gather(keys).mT)
            scores = scores.view(part.tiles, heads, -1, group, part.length)
            scores = torch.add(part.mask(window), scores, alpha=scale).view(-1, group, part.length)
            rows = part.queries[:, None, None].expand(-1, group, 1)
            raised = highest.scatter_reduce(0, rows, scores.amax(-1, keepdim=True), "amax")
            if number or self._sparse:
                fading = highest.sub_(raised).exp_()
                totals *= fading
                output *= fading
            highest = raised
            shares = scores.sub_(highest.index_select(0, part.queries)).exp_()
            totals.scatter_add_(0, rows, shares.sum(-1, keepdim=True))
            shares = shares.to(values.dtype).view(len(asking), -1, part.length)
            mixed = _product(shares, part.gather(values))
            output.index_add_(0, part.queries, mixed.view(-1, group, width))
        # A token's best key has a share of 1, so this changes only spare rows, which have no key.
        return output.div_(totals.clamp_(min=1)).to(query.dtype).view(query.shape)

    def _prepare(self, fields: Sequence[Tensor], query: Tensor, keys: Tensor) -> None:
        if self._sparse is None and SparseDecode.suits(fields, query, keys):
            self._sparse = SparseDecode(fields, query, keys)
            return
        (tiles, length), (_, heads, width) = fields[0].shape, keys.shape
        most = max(slice_size(keys.is_cpu) // (length * heads * width), 1)
        for start in range(0, tiles, most):
            pages, readers, offsets = (each[start : start + most] for each in fields)
            self._slices.append(_Slice(pages, readers, offsets, heads))


def kernel_for(kv_cache: KVCache) -> Decode | None:
    """The Triton kernel, if it builds here and is right. It takes tiles with one reader each."""
    heads = kv_cache.query_heads, kv_cache.heads, kv_cache.width
    return _tried_kernel(kv_cache.device, kv_cache.dtype, *heads)


@cache
def _tried_kernel(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int
) -> Decode | None:
    if device.type != CUDA.type:
        return None
    kernels: list[Decode] = []

    def compare() -> str | None:
        from rollstream.engines.local.decode_kernel import KernelDecode

        kernels.append(KernelDecode)
        random = np.random.default_rng(0)
        tiles = Tiles.of([np.arange(1, 4), np.arange(99, 0, -1)], tile_length(device))
        fields = upload_together(tiles, device)
        shapes = (2, heads, width), *[(100, key_heads, width)] * 2
        query, keys, values = (to_device(random.normal(size=s), device, dtype) for s in shapes)
        ours, plain = (
            each(fields)(query, keys, values, width**-0.5, None)
            for each in (KernelDecode, DecodeAttention)
        )
        return None if torch.allclose(ours, plain, 0.02, 0.02) else "its results are wrong"

    if fault := attempt(compare):
        _LOG.warning("Decoding gathers keys and values, since its kernel fails here: %s", fault)
    return None if fault else kernels[0]


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A batched product in float32: bfloat16 rounds 100 by up to 0.25, and float16 overflows."""
    if left.dtype != torch.float32 and _widens(left.device, left.dtype):
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


@cache
def _widens(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device has that product for narrow factors, which spares a copy of them."""
    factor = torch.ones(1, 8, 8, dtype=dtype, device=device)
    try:
        torch.bmm(factor, factor, out_dtype=torch.float32)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        if device.type != "cpu":  # which is known to have none
            _LOG.warning("Decoding copies keys and values to float32: %s", one_line(error, 200))
        return False
    return True


class SparseDecode:
    """Decode attention that reads the pages in place, for float32 on a CPU.

    There, gathering the keys takes as long as attending to them. The scores are a product sampled
    at a sparse pattern, whose rows are tokens' query heads and whose columns are pages' key heads.
    The values are summed as embeddings are.
    """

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
