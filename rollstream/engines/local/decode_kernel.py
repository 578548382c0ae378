"""Attention of single tokens on CUDA, as two Triton kernels that read the pages in place.

A few long contexts would leave most of a GPU idle, so each is cut into splits. The first kernel
attends to one split with all the query heads of one key head, and the second joins the splits.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollstream.model.accelerator import CUDA, uses_tf32
from rollstream.model.tile_kernels import matrix_side

_PROGRAMS = 1024
"""Contexts get as many splits as bring a launch to this many programs."""
_MOST_SPLITS = 32
_BLOCK_BYTES = 2**14
"""Of the keys that a program holds at once. More would not fit in a small card's shared memory."""


class KernelDecode:
    """One pass's decode attention, with the interface of `DecodeAttention`."""

    def __init__(self, tiles: Sequence[Tensor]) -> None:
        """Takes the fields of one `Tiles` as `Tiles.of` orders them, with any padding last."""
        self._tiles = tiles
        self._spans: Tensor | None = None

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None
    ) -> Tensor:
        (rows, heads, width), key_heads = query.shape, keys.shape[1]
        pages, readers, offsets = self._tiles
        if self._spans is None:
            self._spans = _spans(readers[:, 0], offsets[:, 0], pages.shape[1], rows)
        splits = min(triton.cdiv(_PROGRAMS, rows * key_heads), _MOST_SPLITS)
        features = matrix_side(width)
        parts = query.new_empty(rows, heads, splits, width, dtype=torch.float32)
        log_totals = query.new_empty(rows, heads, splits, dtype=torch.float32)
        output = query.new_empty(rows, heads, width)
        with torch.get_device_module(CUDA.type).device(query.device):
            _attend_to_split[rows, key_heads, splits](
                query.to(keys.dtype).contiguous(),
                keys,
                values,
                pages,
                self._spans,
                parts,
                log_totals,
                scale,
                window or 2**30,
                GROUP=heads // key_heads,
                WIDTH=width,
                QUERIES=matrix_side(heads // key_heads),
                FEATURES=features,
                KEYS=matrix_side(min(_BLOCK_BYTES // (features * keys.itemsize), 64)),
                PRECISION="tf32" if uses_tf32(keys.device, keys.dtype) else "ieee",
                num_stages=2,
            )
            _join_splits[(rows * heads,)](
                parts, log_totals, output, splits, WIDTH=width, FEATURES=features, MOST=_MOST_SPLITS
            )
        return output


def _spans(readers: Tensor, offsets: Tensor, tile: int, rows: int) -> Tensor:
    """For each row, where its context begins among the flat pages, and its length."""
    row, readers = torch.arange(rows, device=readers.device), readers.where(offsets >= 0, rows)
    first = torch.searchsorted(readers, row).clamp_(max=len(readers) - 1)
    return torch.stack([first * tile, (offsets[first] + 1) * (readers[first] == row)], 1)


# Triton would compile again for other values of these, which would stall a running batch.
@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["pages"])
def _attend_to_split(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    spans: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    FEATURES: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Of S splits, each takes every S-th block of keys. It stores its result and its weight."""
    row, key_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key_heads, splits = tl.num_programs(1), tl.num_programs(2)
    context, length = pages + tl.load(spans + 2 * row), tl.load(spans + 2 * row + 1).to(tl.int32)
    member, feature = tl.arange(0, QUERIES), tl.arange(0, FEATURES)[None, :]
    head = (row * key_heads + key_head) * GROUP + member
    is_query = (member < GROUP)[:, None] & (feature < WIDTH)
    asking = tl.load(query + head[:, None] * WIDTH + feature, is_query, 0.0)

    highest = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, FEATURES], tl.float32)
    for start in range(tl.maximum(length - window, 0) + split * KEYS, length, splits * KEYS):
        position = start + tl.arange(0, KEYS)
        page = tl.load(context + position, position < length, 0)
        cells = (page[:, None] * key_heads + key_head) * WIDTH + feature
        is_key = (position < length)[:, None] & (feature < WIDTH)
        scores = tl.dot(asking, tl.load(keys + cells, is_key, 0.0).T, input_precision=PRECISION)
        scores = tl.where((position < length)[None, :], scores * scale, -float("inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        shares, fading = tl.exp(scores - raised[:, None]), tl.exp(highest - raised)
        found = tl.load(values + cells, is_key, 0.0)
        added = tl.dot(shares.to(found.dtype), found, input_precision=PRECISION)
        mixed = mixed * fading[:, None] + added
        highest, total = raised, total * fading + tl.sum(shares, 1)

    # The best key has a share of 1, so this changes only a split that has no key.
    total, place = tl.maximum(total, 1.0), head * splits + split
    tl.store(parts + place[:, None] * WIDTH + feature, mixed / total[:, None], is_query)
    tl.store(log_totals + place, highest + tl.log(total), member < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    FEATURES: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    head, split, feature = tl.program_id(0), tl.arange(0, MOST), tl.arange(0, FEATURES)
    place = head * splits + split
    weights = tl.load(log_totals + place, split < splits, -float("inf"))
    weights = tl.exp(weights - tl.max(weights, 0))
    is_cell = (split < splits)[:, None] & (feature < WIDTH)[None, :]
    found = tl.load(parts + place[:, None] * WIDTH + feature[None, :], is_cell, 0.0)
    joined = tl.sum(found * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + head * WIDTH + feature, joined, feature < WIDTH)
