"""Plugging attention without a whole mask into a stock model, for a tree, or for plain rows."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from rollstream.model.architecture import has_known_layers
from rollstream.model.attention_masks import Attention, Qkv, RowMask
from rollstream.model.block_attention import BlockAttention
from rollstream.model.recomputed_attention import RecomputedAttention, attend_in_blocks, fused
from rollstream.model.tile_attention import TileAttention
from rollstream.model.tree import PrefixTree

_PREFIX = "rollstream_"

Windows = set[tuple[int | None, int | None]]
"""For each kind of layer: its mask's window, and the one that it names to its attention."""
_windows: ContextVar[Windows | None] = ContextVar("windows", default=None)


def stock_name(model: PreTrainedModel) -> str:
    """The name of the attention that the model was loaded with."""
    return str(model.config.get_text_config()._attn_implementation).removeprefix(_PREFIX)


def replace_attention(model: PreTrainedModel) -> bool:
    """Plugs ours in, if it can. That lasts, since layers may run again in the backward pass."""
    name = stock_name(model)
    is_eager = name == "eager" and any(_eager_function(each) for each in model.modules())
    if suits := (name == "sdpa" or is_eager) and has_known_layers(model):
        model.config.get_text_config()._attn_implementation = _PREFIX + name
    return suits


def restore_attention(model: PreTrainedModel) -> None:
    model.config.get_text_config()._attn_implementation = stock_name(model)


@contextmanager
def stock_attention(model: PreTrainedModel) -> Iterator[None]:
    """Within it, the model attends as it did when it was loaded."""
    config = model.config.get_text_config()
    current = config._attn_implementation
    restore_attention(model)
    try:
        yield
    finally:
        config._attn_implementation = current


@contextmanager
def noting_windows() -> Iterator[Windows]:
    """Collects the windows that layers use in passes over plain rows."""
    windows: Windows = set()
    token = _windows.set(windows)
    try:
        yield windows
    finally:
        _windows.reset(token)


def attention_for(tree: PrefixTree, device: torch.device, dtype: torch.dtype) -> Attention:
    return BlockAttention(tree, dtype) if device.type == "cpu" else TileAttention(tree)


def as_mask(attention: Attention, windowed: bool = False) -> Tensor:
    """Wraps attention to travel as a mask. With `windowed`, each layer keeps to its own window."""
    return _placeholder(tree_attention=attention, windowed=windowed)


def attention_in(mask: Tensor) -> Attention:
    """The inverse of `as_mask`, which takes a dense mask too. That has no window."""

    def dense(qkv: Qkv, scale: float | None, window: int | None) -> Tensor:
        query, key, value = qkv
        return fused(query, key, value, mask, scale)

    return getattr(mask, "tree_attention", dense)


def _placeholder(**attributes: object) -> Tensor:
    """An empty 4D mask, which a model hands to its layers untouched, and fails if it reads."""
    mask = torch.empty(1, 1, 0, 0)
    vars(mask).update(attributes)
    return mask


def _row_mask(make: Callable[..., Any], **settings: Any) -> Any:
    if settings["q_length"] == 1 or settings.get("allow_is_bidirectional_skip"):
        return make(**settings)
    return _placeholder(row_mask=RowMask(make, settings))


def _attend(
    stock: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    def own(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        output: Tensor = stock(module, query, key, value, mask, **options)[0]
        return output.transpose(1, 2)

    qkv, window = (query, key, value), options.get("sliding_window") or None
    is_biased = options.get("position_bias") is not None
    if rows := getattr(attention_mask, "row_mask", None):
        if (windows := _windows.get()) is not None:
            windows.add((rows.window, window))
        if is_biased:
            output = own(*qkv, rows.whole())
        elif rows.is_causal and stock is sdpa_attention_forward:
            output = _causal(module, query, key, value, options)
        else:
            output = attend_in_blocks(own, rows.block, qkv, key.shape[2])
    elif attention := getattr(attention_mask, "tree_attention", None):
        settings = options.get("scaling"), window if attention_mask.windowed else None
        if isinstance(attention, RecomputedAttention) and not is_biased:
            output = attention(qkv, *settings, own)
        elif is_biased or key.shape != value.shape:
            raise NotImplementedError("attention with biases, or with values unlike its keys")
        else:
            output = attention(qkv, *settings)
    elif stock is sdpa_attention_forward and _is_padded_step(query, attention_mask, is_biased):
        # Query heads that share keys go in as tokens. With a mask, the keys would be repeated.
        grouped = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
        output = scaled_dot_product_attention(
            grouped, key, value, attention_mask, scale=options.get("scaling")
        ).reshape(*query.shape[:-1], -1)
    else:
        output = own(*qkv, attention_mask)
    return output.transpose(1, 2).contiguous(), None


def _is_padded_step(query: Tensor, mask: Tensor | None, is_biased: bool) -> bool:
    """Whether each row has one query, and one mask for all of its heads."""
    return query.shape[2] == 1 and mask is not None and mask.shape[1:3] == (1, 1) and not is_biased


def _causal(
    module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> Tensor:
    """Causal attention in shapes that a fused kernel takes. For others, torch makes all scores."""
    width, sharing = value.shape[-1], query.shape[1] // key.shape[1]
    if width < key.shape[-1]:
        value = torch.nn.functional.pad(value, (0, key.shape[-1] - width))
    if sharing > 1 and not key.is_cpu:  # only flash attention shares heads, and not in float32
        key, value, sharing = *(each.repeat_interleave(sharing, 1) for each in (key, value)), 1
    layer: Any = SimpleNamespace(
        is_causal=getattr(module, "is_causal", True), num_key_value_groups=sharing
    )
    output, _ = sdpa_attention_forward(layer, query, key, value, None, **options)
    return output[..., :width].transpose(1, 2)


def _eager(module: Any, *tensors: Tensor, **options: Any) -> Any:
    if (function := _eager_function(module)) is None:
        raise NotImplementedError("attention that is written by hand")
    return function(module, *tensors, **options)


def _eager_function(module: torch.nn.Module) -> Callable[..., Any] | None:
    """The model's own eager attention, which transformers keeps beside its classes."""
    files = (sys.modules.get(each.__module__) for each in type(module).__mro__)
    return next(filter(None, (getattr(f, "eager_attention_forward", None) for f in files)), None)


AttentionInterface.register(_PREFIX + "sdpa", partial(_attend, sdpa_attention_forward))
AttentionInterface.register(_PREFIX + "eager", partial(_attend, _eager))
AttentionMaskInterface.register(_PREFIX + "sdpa", partial(_row_mask, sdpa_mask))
AttentionMaskInterface.register(_PREFIX + "eager", partial(_row_mask, eager_mask))
