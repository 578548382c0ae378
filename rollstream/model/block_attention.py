"""Attention over a prefix tree on a CPU, at a cost that follows its depth and not its size."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rollstream.model.attention_kernels import Operands, kernel_for
from rollstream.model.tree import PrefixTree
from rollstream.model.tree_masks import MaskBlock, TreeMask, spans

BLOCK_NODES = 128
KEPT_KEYS = 512
"""A block with more is made anew at each use: all blocks' masks would be the depth squared."""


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
    """One pass's attention."""

    def __init__(self, tree: PrefixTree, dtype: torch.dtype) -> None:
        self._tree, self._size, self._dtype = tree, BLOCK_NODES, dtype
        self._blocks: dict[int | None, _Blocks] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None = None,
    ) -> Tensor:
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        if window not in self._blocks:
            self._blocks[window] = _Blocks(self._tree, window, self._size, self._dtype)
        output: Tensor = _Attend.apply(query, key, value, self._blocks[window], scale)
        return output


class _Attend(torch.autograd.Function):
    """Gathers each block's keys again in the backward pass: kept, they would grow quadratically."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: _Blocks,
        scale: float,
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


def _operands(
    block: MaskBlock, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Operands:
    own = query[:, :, block.queries]
    return Operands(own, block.seen(key), block.seen(value), block.mask, scale)
