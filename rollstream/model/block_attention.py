"""Attention over a prefix tree on a CPU, at a cost that follows its depth and not its size.

Each block of queries goes to one of two kernels. The tensors' axes are batch (of one), head, node
and feature. Several query heads may share a key's.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollstream.model import products
from rollstream.model.attention_masks import MaskBlock, Qkv, TreeMask, spans
from rollstream.model.tree import PrefixTree

BLOCK_NODES = 128
KEPT_KEYS = 512
"""A block with more is made anew at each use: all blocks' masks would be the depth squared."""
# Below this range a product is too small to pay for its call. The upper end bounds its scores.
KEYS_FOR_PRODUCTS = range(512, 4097)


class _Blocks:
    def __init__(self, tree: PrefixTree, window: int | None, size: int, dtype: torch.dtype) -> None:
        self._mask, self._dtype = TreeMask(tree, window), dtype
        self._spans = spans(len(tree), size)
        self._kept: dict[int, MaskBlock] = {}

    def __iter__(self) -> Iterator[MaskBlock]:
        for queries in self._spans:
            if (block := self._kept.get(queries.start)) is None:
                block = self._mask.block(queries, torch.device("cpu"), self._dtype)
                if block.mask.shape[1] <= KEPT_KEYS:
                    self._kept[queries.start] = block
            yield block


class BlockAttention:
    """One pass's attention over its tree."""

    def __init__(self, tree: PrefixTree, dtype: torch.dtype) -> None:
        self._tree, self._size, self._dtype = tree, BLOCK_NODES, dtype
        self._blocks: dict[int | None, _Blocks] = {}

    def __call__(self, qkv: Qkv, scale: float | None, window: int | None) -> Tensor:
        scale = qkv[0].shape[-1] ** -0.5 if scale is None else scale
        if window not in self._blocks:
            self._blocks[window] = _Blocks(self._tree, window, self._size, self._dtype)
        output: Tensor = _Attend.apply(*qkv, self._blocks[window], scale)
        return output


class _Attend(torch.autograd.Function):
    """Attends block by block. The backward pass gathers keys again: kept, they are quadratic."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: _Blocks, scale: float
    ) -> Tensor:
        # By token first, as the next layer wants it, so that the two save one tensor.
        output = query.new_empty(query.transpose(1, 2).shape).transpose(1, 2)
        sums = query.new_empty(query.shape[:3], dtype=torch.float32)
        for block in blocks:
            given = _operands(block, query, key, value, scale)
            kernel_for(given).forward(given, output[:, :, block.queries], sums[:, :, block.queries])
        ctx.save_for_backward(query, key, value, output, sums)
        ctx.settings = blocks, scale
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, sums = ctx.saved_tensors
        blocks, scale = ctx.settings
        query_grad = torch.empty_like(query)
        key_grad, value_grad = torch.zeros(2, *key.shape)
        for block in blocks:
            given = _operands(block, query, key, value, scale)
            own = (each[:, :, block.queries] for each in (output, sums, upstream))
            of_queries, of_keys, of_values = kernel_for(given).backward(given, *own)
            query_grad[:, :, block.queries] = of_queries
            for total, part in ((key_grad, of_keys), (value_grad, of_values)):
                if isinstance(block.keys, slice):
                    block.seen(total).add_(part)
                else:
                    total.index_add_(2, block.keys, part.float())
        return query_grad, key_grad, value_grad, None, None


class Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor
    scale: float


class Fused:
    """torch's own kernel. Its products are always MKL's."""

    @staticmethod
    def forward(given: Operands, output: Tensor, sums: Tensor) -> None:
        output[:], sums[:] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *given[:3], attn_mask=given.mask, scale=given.scale
        )

    @staticmethod
    def backward(given: Operands, output: Tensor, sums: Tensor, upstream: Tensor) -> list[Tensor]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        settings = {"dropout_p": 0.0, "is_causal": False, "scale": given.scale}
        return list(kernel(upstream, *given[:3], output, sums, attn_mask=given.mask, **settings))


class ByProducts:
    """Plain products, one key head at a time. Twice as fast where MKL leaves AVX-512 unused."""

    @staticmethod
    def forward(given: Operands, output: Tensor, sums: Tensor) -> None:
        for head, sharers, _, weights in _by_key_head(given):
            mixed = products.product(weights, given.value[0, head].T)
            output[0, sharers] = mixed.unflatten(0, (-1, len(given.mask)))

    @staticmethod
    def backward(given: Operands, output: Tensor, sums: Tensor, upstream: Tensor) -> list[Tensor]:
        of_query, of_key, of_value = map(torch.empty_like, given[:3])
        for head, sharers, rows, weights in _by_key_head(given):
            upstream_rows = upstream[0, sharers].flatten(0, 1)
            of_value[0, head] = products.product(upstream_rows.T, weights.T).T
            of_weights = products.product(upstream_rows, given.value[0, head])
            of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
            of_key[0, head] = products.product(rows.T, of_scores.T).T
            of_rows = products.product(of_scores, given.key[0, head].T).mul_(given.scale)
            of_query[0, sharers] = of_rows.unflatten(0, (-1, len(given.mask)))
        return [of_query, of_key, of_value]


def kernel_for(given: Operands) -> type[Fused | ByProducts]:
    suits = given.key.dtype == torch.float32 and given.key.shape[2] in KEYS_FOR_PRODUCTS
    return ByProducts if suits and products.onednn_use() == "always" else Fused


def _by_key_head(given: Operands) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
    """A key head, the query heads that share it, their scaled rows, and those rows' weights."""
    query, key, _, mask, scale = given
    sharing = query.shape[1] // key.shape[1]
    for head in range(key.shape[1]):
        sharers = slice(head * sharing, (head + 1) * sharing)
        rows = query[0, sharers].flatten(0, 1) * scale
        scores = products.product(rows, key[0, head])
        scores.view(sharing, *mask.shape).add_(mask)
        yield head, sharers, rows, scores.softmax(-1)


def _operands(
    block: MaskBlock, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Operands:
    own = query[:, :, block.queries]
    return Operands(own, block.seen(key), block.seen(value), block.mask, scale)
