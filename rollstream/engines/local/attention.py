"""Attention for a flat line of tokens from many sequences, plugged into a stock model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from rollstream.engines.local.decode_attention import DecodeAttention
from rollstream.engines.local.pool import Pool
from rollstream.engines.local.prefill_attention import PrefillAttention

_NAME = "rollstream"


class LineAttention:
    """One pass's attention. The line begins with single tokens, and ends with the prefills."""

    def __init__(
        self,
        pool: Pool,
        pages: Tensor,
        tiles: Sequence[Tensor],
        prefills: Sequence[tuple[int, int, Tensor]] = (),
    ) -> None:
        """`pages` are the line's own. A prefill is its first position, length and context."""
        self.windows: set[int | None] = set()
        """The sliding windows that layers have asked for."""
        self._pool, self._pages, self._prefills = pool, pages, prefills
        self._singles = len(pages) - sum(length for _, length, _ in prefills)
        self._decode = DecodeAttention(tiles)
        self._prefill = PrefillAttention(pool, max((len(c) for *_, c in prefills), default=1))

    def __call__(
        self, layer: int, qkv: tuple[Tensor, ...], scale: float, window: int | None
    ) -> Tensor:
        """Takes and returns tensors whose axes are token, head and feature."""
        self.windows.add(window)
        query, key, value = qkv
        keys, values = states = self._pool.layer(layer)
        keys.index_put_((self._pages,), key.to(keys.dtype))
        values.index_put_((self._pages,), value)
        place = self._singles
        parts = [self._decode(query[:place], keys, values, scale, window)] if place else []
        for start, length, context in self._prefills:
            own, place = query[place : place + length], place + length
            parts.append(self._prefill(own, start, context, states, scale, window))
        return torch.cat(parts) if self._prefills else parts[0]


def logits_of(
    model: PreTrainedModel, line: Tensor, ends: Tensor, attention: LineAttention
) -> Tensor:
    """Those of the tokens at the places `ends`."""
    stock, model.config._attn_implementation = model.config._attn_implementation, _NAME
    try:
        logits: Tensor = model(
            input_ids=line[:1],
            position_ids=line[1:2],
            logits_to_keep=ends,
            use_cache=False,
            line_attention=attention,
        ).logits
    finally:
        model.config._attn_implementation = stock
    return logits[0]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    line_attention: LineAttention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    # Such terms can be too small on a short input for a comparison to notice their absence.
    extras = (attention_mask, *map(options.get, ("softcap", "s_aux", "position_bias")))
    if any(extra is not None for extra in extras):
        raise NotImplementedError("attention with caps, sinks or biases")
    qkv = tuple(tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = scaling or query.shape[-1] ** -0.5
    return line_attention(module.layer_idx, qkv, scale, sliding_window or None)[None], None


AttentionInterface.register(_NAME, _attend)
