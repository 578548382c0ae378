"""Any attention function, run on one block of queries at a time, on any device.

A block's mask and scores are computed again in the backward pass: kept, they would be quadratic.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollstream.model.attention_masks import MaskBlock, Qkv, TreeMask, spans
from rollstream.model.tree import PrefixTree

MOST_SCORES = 2**24
"""In a block, unless that would leave it fewer than the least number of queries."""
LEAST_QUERIES, MOST_QUERIES = 32, 512

Masked = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Query, key, value and mask. The tensors' axes are batch, head, token and feature."""


def score_bytes(heads: int, keys: int) -> int:
    """The bytes for a block of eager attention: about four tensors of its scores, in float32."""
    return 4 * 4 * heads * keys * _queries_in_a_block(heads, keys)


def _queries_in_a_block(heads: int, keys: int) -> int:
    return max(min(MOST_SCORES // (heads * keys), MOST_QUERIES), LEAST_QUERIES)


def attend_in_blocks(
    attend: Masked, block_of: Callable[[slice], MaskBlock], qkv: Qkv, most_keys: int
) -> Tensor:
    query, key, value = qkv
    rows, heads, length, _ = query.shape
    # At least two blocks, so that a short probe takes the path that a long pass does.
    size = min(_queries_in_a_block(rows * heads, most_keys), -(-length // 2))

    def one(queries: slice, own: Tensor, key: Tensor, value: Tensor) -> Tensor:
        block = block_of(queries)
        mask = block.mask if block.mask.ndim == 4 else block.mask[None, None]
        return attend(own, block.seen(key), block.seen(value), mask)

    settings = {"use_reentrant": False, "preserve_rng_state": False}
    run = partial(checkpoint, one, **settings) if torch.is_grad_enabled() else one
    blocks = zip(spans(length, size), reversed(query.split(size, 2)), strict=True)
    return torch.cat([run(queries, own, key, value) for queries, own in blocks][::-1], 2)


def fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    # With shared key heads and a mask, a GPU would take torch's plain formula.
    key, value = (
        each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value)
    )
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)


class RecomputedAttention:
    """One pass's attention over a prefix tree."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree

    def __call__(
        self, qkv: Qkv, scale: float | None, window: int | None, attend: Masked | None = None
    ) -> Tensor:
        """`attend` is the model's own function, which may cap the scores or have sinks."""
        mask, depth = TreeMask(self._tree, window), int(self._tree.positions.max()) + 1
        block_of = partial(mask.block, device=qkv[0].device, dtype=qkv[0].dtype)
        attend = attend or partial(fused, scale=scale)
        return attend_in_blocks(attend, block_of, qkv, depth + MOST_QUERIES)
