"""Attention over a prefix tree on a CPU, at a cost that follows its depth and not its size.

In depth-first order, a block of consecutive nodes sees only itself and its first node's ancestors.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollstream.model.attention_kernels import Operands, kernel_for
from rollstream.model.tree import PrefixTree

BLOCK_NODES = 128


class _Block(NamedTuple):
    queries: slice
    keys: Tensor
    mask: Tensor

    def operands(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Operands:
        seen = key.index_select(2, self.keys), value.index_select(2, self.keys)
        return Operands(query[:, :, self.queries], *seen, self.mask, scale)


class BlockAttention:
    """One pass's attention. The blocks are made once, and serve every layer."""

    def __init__(self, tree: PrefixTree, dtype: torch.dtype) -> None:
        self._blocks = []
        ends, keys = tree.subtree_ends, np.empty(0, np.int64)
        for start in range(0, len(tree), BLOCK_NODES):
            stop = min(start + BLOCK_NODES, len(tree))
            queries = np.arange(start, stop)
            keys = np.append(keys[ends[keys] > start], queries)
            hidden = (queries[:, None] < keys) | (queries[:, None] >= ends[keys])
            mask = torch.zeros(hidden.shape, dtype=dtype)
            mask.masked_fill_(torch.from_numpy(hidden), -torch.inf)
            self._blocks.append(_Block(slice(start, stop), torch.from_numpy(keys), mask))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        output: Tensor = _Attend.apply(query, key, value, self._blocks, scale)
        return output


class _Attend(torch.autograd.Function):
    """Gathers each block's keys again in the backward pass: kept, they would grow quadratically."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: list[_Block],
        scale: float,
    ) -> Tensor:
        # By token first, as the next layer wants it, so that the two save one tensor.
        output = query.new_empty(query.transpose(1, 2).shape).transpose(1, 2)
        sums = query.new_empty(query.shape[:3], dtype=torch.float32)
        for block in blocks:
            given = block.operands(query, key, value, scale)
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
            given = block.operands(query, key, value, scale)
            own = (each[:, :, block.queries] for each in (output, sums, upstream))
            of_queries, of_keys, of_values = kernel_for(given).backward(given, *own)
            query_grad[:, :, block.queries] = of_queries
            key_grad.index_add_(2, block.keys, of_keys.float())
            value_grad.index_add_(2, block.keys, of_values.float())
        return query_grad, key_grad, value_grad, None, None
