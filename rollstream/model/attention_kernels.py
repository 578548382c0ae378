"""Two ways to compute one block of masked attention on a CPU.

The tensors' axes are batch (of one), head, node and feature. Several query heads may share a key's.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rollstream.model import products

# Below this range a product is too small to pay for its call. The upper end bounds its scores.
KEYS_FOR_PRODUCTS = range(512, 4097)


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
            pull = upstream[0, sharers].flatten(0, 1)
            of_value[0, head] = products.product(pull.T, weights.T).T
            of_weights = products.product(pull, given.value[0, head])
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
