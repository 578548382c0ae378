"""Attention over a prefix tree, forward and backward, as Triton kernels that follow a `TilePlan`.

The tensors' axes are token, head and feature. The kernels serve trees of every length.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollstream.model.accelerator import uses_tf32
from rollstream.model.tile_plan import TilePlan

_TILE_BYTES = 2**14
"""Of one head. More would not fit in the 99 kB of shared memory that consumer cards have."""
_LEAST_SIDE = 16
_LOG2_E = tl.constexpr(1.4426950408889634)
_ROWS = 8
"""Of a tile, that one program adds up the parts of."""
_OLD = 2**16
"""The shared memory of cards before sm_80, whose tensor cores Triton does not use."""
_ROOMY = 2**17
"""With this much shared memory, the forward kernel loads a tile further ahead."""


def tile_side(key: Tensor) -> int:
    side = min(_TILE_BYTES // (matrix_side(key.shape[-1]) * key.itemsize), 64)
    is_exact = key.dtype == torch.float32 and not uses_tf32(key.device, key.dtype)
    # Without tensor cores, Triton unrolls each product, and large ones take it minutes to build.
    return matrix_side(side // 2 if is_exact or _shared_memory(key.device) <= _OLD else side)


def attend(query: Tensor, key: Tensor, value: Tensor, plan: TilePlan, scale: float) -> Tensor:
    output: Tensor = _TileKernels.apply(query, key, value, plan, scale)
    return output


def matrix_side(count: int) -> int:
    """The least side that holds so many, of a matrix that Triton can multiply."""
    return max(1 << (count - 1).bit_length(), _LEAST_SIDE)


@cache
def _shared_memory(device: torch.device) -> int:
    """The bytes that one program may use, or 0 if the device does not say."""
    properties = torch.get_device_module(device.type).get_device_properties(device)
    return getattr(properties, "shared_memory_per_block_optin", 0)


class _TileKernels(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: TilePlan, scale: float
    ) -> Tensor:
        length, heads, width = query.shape
        output = torch.empty_like(query)
        log_totals = query.new_empty(heads, length, dtype=torch.float32)
        ctx.plan, ctx.given = plan, (plan.subtree_ends, plan.window_starts, length, scale)
        ctx.sizes = {"KEY_HEADS": key.shape[1], "WIDTH": width, "FEATURES": matrix_side(width)}
        precision = "tf32" if uses_tf32(key.device, key.dtype) else "ieee"
        ctx.constants = ctx.sizes | {"HEADS": heads, "SIDE": plan.side, "PRECISION": precision}
        with torch.accelerator.device_index(query.device.index):
            _forward[len(plan.of_queries.spans), heads](
                query, key, value, output, log_totals, *plan.of_queries, *ctx.given,
                **ctx.constants, num_stages=3 if _shared_memory(query.device) >= _ROOMY else 2,
            )  # fmt: skip
        ctx.save_for_backward(query, key, value, output, log_totals)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_totals = ctx.saved_tensors
        plan, (length, key_heads, _) = ctx.plan, key.shape
        tiles, parts = len(plan.of_queries.spans), len(plan.of_keys.spans)
        query_grad, key_grad, value_grad = map(torch.empty_like, (query, key, value))
        mean_slopes = torch.empty_like(log_totals)
        partial = log_totals.new_empty(parts, key_heads, 2, plan.side, ctx.sizes["FEATURES"])
        tile_bytes = plan.side * ctx.sizes["FEATURES"] * key.itemsize
        shared = query, key, value, upstream.contiguous(), log_totals, mean_slopes
        with torch.accelerator.device_index(query.device.index):
            _query_gradient[tiles, query.shape[1]](
                *shared, output, query_grad, *plan.of_queries, *ctx.given, **ctx.constants,
                num_stages=2,
            )  # fmt: skip
            _key_gradient_parts[parts, key_heads](
                *shared, partial, *plan.of_keys, *ctx.given, **ctx.constants, num_stages=2,
                RELOADS=4 * tile_bytes >= _shared_memory(query.device),
            )  # fmt: skip
            _add_parts[tiles * plan.side // _ROWS, key_heads](
                partial, key_grad, value_grad, plan.first_parts, length, **ctx.sizes,
                SIDE=plan.side, ROWS=_ROWS,
            )  # fmt: skip
        return query_grad, key_grad, value_grad, None, None


@triton.jit
def _cells(
    tensor: tl.tensor,
    tile: tl.tensor,
    head: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    SIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of one head in one tile, and which of them exist."""
    token, feature = tl.arange(0, SIDE)[:, None], tl.arange(0, FEATURES)[None, :]
    corner = tensor + (tile.to(tl.int64) * SIDE * HEADS + head) * WIDTH
    exist = (token < length - tile * SIDE) & (feature < WIDTH)
    return corner + (token * HEADS * WIDTH + feature), exist


@triton.jit
def _hide(
    scores: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    subtree_ends: tl.tensor,
    window_starts: tl.tensor,
    length: tl.tensor,
) -> tl.tensor:
    """Takes the places of the scores' queries and keys, as a column and a row in either order."""
    sees = (key <= query) & (query < tl.load(subtree_ends + key, key < length, 0))
    if window_starts is not None:
        sees &= tl.load(window_starts + query, query < length, 0) <= key
    return tl.where(sees, scores, -float("inf"))


@triton.jit(do_not_specialize=["length"])
def _forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    log_totals: tl.tensor,
    spans: tl.tensor,
    tiles: tl.tensor,
    subtree_ends: tl.tensor,
    window_starts: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    FEATURES: tl.constexpr,
    SIDE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Stores the output, and each softmax's denominator as its logarithm to base 2."""
    span, head = spans + 4 * tl.program_id(0), tl.program_id(1)
    own, key_head = tl.load(span), head // (HEADS // KEY_HEADS)
    place = own * SIDE + tl.arange(0, SIDE)
    cells, exist = _cells(query, own, head, length, HEADS, SIDE, WIDTH, FEATURES)
    asking = tl.load(cells, exist, 0.0)
    highest, total = tl.full([SIDE], -1e30, tl.float32), tl.zeros([SIDE], tl.float32)
    mixed = tl.zeros([SIDE, FEATURES], tl.float32)
    for is_partial in tl.static_range(2):
        for visit in range(tl.load(span + 1 + is_partial), tl.load(span + 2 + is_partial)):
            tile = tl.load(tiles + visit)
            at, there = _cells(key, tile, key_head, length, KEY_HEADS, SIDE, WIDTH, FEATURES)
            scores = tl.dot(asking, tl.load(at, there, 0.0).T, input_precision=PRECISION)
            scores *= scale * _LOG2_E
            if is_partial:
                others = tile * SIDE + tl.arange(0, SIDE)[None, :]
                scores = _hide(scores, place[:, None], others, subtree_ends, window_starts, length)
            raised = tl.maximum(highest, tl.max(scores, 1))
            shares, fading = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
            at, there = _cells(value, tile, key_head, length, KEY_HEADS, SIDE, WIDTH, FEATURES)
            values = tl.load(at, there, 0.0)
            mixed *= fading[:, None]
            mixed = tl.dot(shares.to(values.dtype), values, mixed, input_precision=PRECISION)
            highest, total = raised, total * fading + tl.sum(shares, 1)

    total = tl.maximum(total, 1.0)  # which changes only the rows past the end
    cells, exist = _cells(output, own, head, length, HEADS, SIDE, WIDTH, FEATURES)
    tl.store(cells, mixed / total[:, None], exist)
    tl.store(log_totals + head * length + place, highest + tl.log2(total), place < length)


@triton.jit(do_not_specialize=["length"])
def _query_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    upstream: tl.tensor,
    log_totals: tl.tensor,
    mean_slopes: tl.tensor,
    output: tl.tensor,
    query_grad: tl.tensor,
    spans: tl.tensor,
    tiles: tl.tensor,
    subtree_ends: tl.tensor,
    window_starts: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    FEATURES: tl.constexpr,
    SIDE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Also stores `mean_slopes`: for each query, the mean slope of the loss in its shares."""
    span, head = spans + 4 * tl.program_id(0), tl.program_id(1)
    own, key_head = tl.load(span), head // (HEADS // KEY_HEADS)
    place = own * SIDE + tl.arange(0, SIDE)
    cells, exist = _cells(query, own, head, length, HEADS, SIDE, WIDTH, FEATURES)
    asking = tl.load(cells, exist, 0.0)
    cells, exist = _cells(upstream, own, head, length, HEADS, SIDE, WIDTH, FEATURES)
    above = tl.load(cells, exist, 0.0)
    cells, exist = _cells(output, own, head, length, HEADS, SIDE, WIDTH, FEATURES)
    mean = tl.sum(above.to(tl.float32) * tl.load(cells, exist, 0.0).to(tl.float32), 1)
    tl.store(mean_slopes + head * length + place, mean, place < length)
    log_total = tl.load(log_totals + head * length + place, place < length, 0.0)
    grad = tl.zeros([SIDE, FEATURES], tl.float32)
    for is_partial in tl.static_range(2):
        for visit in range(tl.load(span + 1 + is_partial), tl.load(span + 2 + is_partial)):
            tile = tl.load(tiles + visit)
            at, there = _cells(key, tile, key_head, length, KEY_HEADS, SIDE, WIDTH, FEATURES)
            keys = tl.load(at, there, 0.0)
            scores = tl.dot(asking, keys.T, input_precision=PRECISION) * (scale * _LOG2_E)
            if is_partial:
                others = tile * SIDE + tl.arange(0, SIDE)[None, :]
                scores = _hide(scores, place[:, None], others, subtree_ends, window_starts, length)
            at, there = _cells(value, tile, key_head, length, KEY_HEADS, SIDE, WIDTH, FEATURES)
            slopes = tl.dot(above, tl.load(at, there, 0.0).T, input_precision=PRECISION)
            slopes = tl.exp2(scores - log_total[:, None]) * (slopes - mean[:, None])
            grad = tl.dot(slopes.to(keys.dtype), keys, grad, input_precision=PRECISION)
    cells, exist = _cells(query_grad, own, head, length, HEADS, SIDE, WIDTH, FEATURES)
    tl.store(cells, grad * scale, exist)


@triton.jit(do_not_specialize=["length"])
def _key_gradient_parts(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    upstream: tl.tensor,
    log_totals: tl.tensor,
    mean_slopes: tl.tensor,
    partial: tl.tensor,
    spans: tl.tensor,
    tiles: tl.tensor,
    subtree_ends: tl.tensor,
    window_starts: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    FEATURES: tl.constexpr,
    SIDE: tl.constexpr,
    PRECISION: tl.constexpr,
    RELOADS: tl.constexpr,
) -> None:
    """What some tiles of queries give to the gradients of one tile's keys and values.

    With `RELOADS` it reads the queries twice, so that shared memory holds three tiles and not four.
    """
    span, key_head = spans + 4 * tl.program_id(0), tl.program_id(1)
    own = tl.load(span)
    group: tl.constexpr = HEADS // KEY_HEADS
    place = own * SIDE + tl.arange(0, SIDE)[:, None]
    cells, exist = _cells(key, own, key_head, length, KEY_HEADS, SIDE, WIDTH, FEATURES)
    keys = tl.load(cells, exist, 0.0)
    cells, exist = _cells(value, own, key_head, length, KEY_HEADS, SIDE, WIDTH, FEATURES)
    values = tl.load(cells, exist, 0.0)
    key_grad = tl.zeros([SIDE, FEATURES], tl.float32)
    value_grad = tl.zeros([SIDE, FEATURES], tl.float32)
    for is_partial in tl.static_range(2):
        begin, end = tl.load(span + 1 + is_partial), tl.load(span + 2 + is_partial)
        for visit in range(begin * group, end * group):
            tile, head = tl.load(tiles + visit // group), key_head * group + visit % group
            others = tile * SIDE + tl.arange(0, SIDE)[None, :]
            at, there = _cells(query, tile, head, length, HEADS, SIDE, WIDTH, FEATURES)
            asking = tl.load(at, there, 0.0)
            scores = tl.dot(keys, asking.T, input_precision=PRECISION) * (scale * _LOG2_E)
            if is_partial:
                scores = _hide(scores, others, place, subtree_ends, window_starts, length)
            log_total = tl.load(log_totals + head * length + others, others < length, 0.0)
            shares = tl.exp2(scores - log_total)
            at, there = _cells(upstream, tile, head, length, HEADS, SIDE, WIDTH, FEATURES)
            above = tl.load(at, there, 0.0)
            value_grad = tl.dot(shares.to(keys.dtype), above, value_grad, input_precision=PRECISION)
            mean = tl.load(mean_slopes + head * length + others, others < length, 0.0)
            slopes = shares * (tl.dot(values, above.T, input_precision=PRECISION) - mean)
            if RELOADS:
                at, there = _cells(query, tile, head, length, HEADS, SIDE, WIDTH, FEATURES)
                asking = tl.load(at, there, 0.0, volatile=True)
            key_grad = tl.dot(slopes.to(keys.dtype), asking, key_grad, input_precision=PRECISION)
    stored = partial + (tl.program_id(0).to(tl.int64) * KEY_HEADS + key_head) * 2 * SIDE * FEATURES
    stored += tl.arange(0, SIDE)[:, None] * FEATURES + tl.arange(0, FEATURES)[None, :]
    tl.store(stored, key_grad * scale)
    tl.store(stored + SIDE * FEATURES, value_grad)


@triton.jit(do_not_specialize=["length"])
def _add_parts(
    partial: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    first_parts: tl.tensor,
    length: tl.tensor,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    FEATURES: tl.constexpr,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    piece, key_head = tl.program_id(0), tl.program_id(1)
    tile, rows = piece * ROWS // SIDE, piece * ROWS % SIDE + tl.arange(0, ROWS)[:, None]
    within = rows * FEATURES + tl.arange(0, FEATURES)[None, :]
    of_keys = tl.zeros([ROWS, FEATURES], tl.float32)
    of_values = tl.zeros([ROWS, FEATURES], tl.float32)
    for number in range(tl.load(first_parts + tile), tl.load(first_parts + tile + 1)):
        stored = partial + tl.cast(number * KEY_HEADS + key_head, tl.int64) * 2 * SIDE * FEATURES
        of_keys += tl.load(stored + within)
        of_values += tl.load(stored + SIDE * FEATURES + within)
    cells, exist = _cells(key_grad, piece, key_head, length, KEY_HEADS, ROWS, WIDTH, FEATURES)
    tl.store(cells, of_keys, exist)
    cells, exist = _cells(value_grad, piece, key_head, length, KEY_HEADS, ROWS, WIDTH, FEATURES)
    tl.store(cells, of_values, exist)
