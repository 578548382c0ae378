"""Plugging a tree's own attention into a stock model, in the place of a dense mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rollstream.model.block_attention import BlockAttention
from rollstream.model.tree import PrefixTree

Attention = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]
"""Query, key, value and scale. The tensors' axes are batch, head, node and feature."""

_NAME = "rollstream_sdpa"


def allow_sparse_attention(model: PreTrainedModel) -> bool:
    """For good, since layers may be run again in the backward pass. Other masks act as ever."""
    if model.config._attn_implementation == "sdpa":
        model.config._attn_implementation = _NAME
    return bool(model.config._attn_implementation == _NAME)


def attention_for(tree: PrefixTree, device: torch.device, dtype: torch.dtype) -> Attention:
    if device.type == "cpu":
        return BlockAttention(tree, dtype)
    from rollstream.model.flex_attention import FlexAttention

    return FlexAttention(tree, device)


def as_mask(attention: Attention) -> Tensor:
    """A model hands a 4D mask to its layers untouched. One that reads this empty one fails."""
    mask: Any = torch.empty(1, 1, 0, 0)
    mask.tree_attention = attention
    return mask  # type: ignore[no-any-return]


def attention_in(mask: Tensor) -> Attention:
    """The inverse of `as_mask`, which takes a dense mask too."""

    def dense(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, scale=scale, enable_gqa=True
        )

    return getattr(mask, "tree_attention", dense)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    attention: Attention | None = getattr(attention_mask, "tree_attention", None)
    if attention is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if options.get("position_bias") is not None or key.shape != value.shape:
        raise NotImplementedError("attention with biases, or with values unlike its keys")
    return attention(query, key, value, options.get("scaling")).transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)
