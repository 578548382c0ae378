"""Attention for a flat line of tokens from many sequences, plugged into a stock model."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from rollstream.engines.local.plan import Plan, Prefill

_NAME = "rollstream"
LEAST_TRUNK = 64
"""A beginning that all rows share is read once for all of them, from this length on."""


class RowAttention:
    """One pass's attention. The indices and masks are made once, and serve every layer."""

    def __init__(self, plan: Plan, states: Tensor) -> None:
        self.windows: set[int | None] = set()
        """The sliding windows that layers have asked for."""
        self._states, self._prefills = states, plan.prefills
        self._masks: dict[tuple[int | None, int | None], Tensor] = {}

        counts = [len(sources) for sources in plan.sources]
        spans = [np.arange(s, s + n) for s, n in zip(plan.starts, counts, strict=True)]
        sources = np.concatenate(plan.sources)
        writes = [np.repeat(np.arange(len(counts)), counts), np.concatenate(spans), sources]
        self._rows, self._positions, self._sources = self._tensor(np.stack(writes))

        self._decoding = len(plan.decode_lengths)
        # In half precision, only the fused kernel keeps the scores exact enough.
        worthwhile = plan.trunk >= LEAST_TRUNK and self._decoding > 1
        self._trunk = plan.trunk if worthwhile and states.dtype == torch.float32 else 0
        self._longest = max(plan.decode_lengths, default=0)
        self._distinct = self._tensor(np.unique(sources[: self._decoding], return_index=True)[1])

    def __call__(
        self, layer: int, qkv: tuple[Tensor, ...], scale: float | None, window: int | None
    ) -> Tensor:
        """Takes and returns tensors whose axes are token, head and feature."""
        self.windows.add(window)
        query, key, value = qkv
        keys, values = self._states[layer]
        keys[self._rows, :, self._positions] = key[self._sources].to(keys.dtype)
        values[self._rows, :, self._positions] = value[self._sources]
        parts = [self._decode(query, keys, values, scale, window)] if self._decoding else []
        parts += [self._prefill(p, query, keys, values, scale, window) for p in self._prefills]
        return torch.cat(parts)

    def _decode(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        rows, longest = self._decoding, self._longest
        if (None, window) not in self._masks:
            mask = _mask(self._positions[:rows], longest, window, keys.dtype)
            self._masks[None, window] = mask[:, None, None]
        mask = self._masks[None, window]
        # Heads that share keys take the place of the query length, so no key is repeated.
        grouped = query[self._sources[:rows]].unflatten(1, (keys.shape[1], -1))
        keys, values = keys[:rows, :, :longest], values[:rows, :, :longest]
        if self._trunk:
            output = _attend_past_trunk(grouped, keys, values, mask, scale, self._trunk)
        else:
            output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return output[self._distinct].flatten(1, 2)

    def _prefill(
        self,
        prefill: Prefill,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        row, start, place = prefill
        end = start + place.stop - place.start
        causal = start == 0 and (window is None or end <= window)
        if not causal and (row, window) not in self._masks:
            positions = torch.arange(start, end, device=keys.device)
            self._masks[row, window] = _mask(positions, end, window, keys.dtype)
        # Each key head is a batch entry, and its query heads see it through a view.
        grouped = query[place].transpose(0, 1).unflatten(0, (keys.shape[1], -1))
        shape = (-1, grouped.shape[1], -1, -1)
        output = scaled_dot_product_attention(
            grouped,
            keys[row, :, None, :end].expand(shape),
            values[row, :, None, :end].expand(shape),
            None if causal else self._masks[row, window],
            is_causal=causal,
            scale=scale,
        )
        return output.flatten(0, 1).transpose(0, 1)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self._states.device)


class FixedAttention:
    """One new token for each row, with no shape or index that comes from the host."""

    def __init__(self, positions: Tensor, states: Tensor) -> None:
        self._positions, self._states = positions, states
        self._rows = torch.arange(len(positions), device=positions.device)
        self._masks: dict[int | None, Tensor] = {}

    def __call__(
        self, layer: int, qkv: tuple[Tensor, ...], scale: float | None, window: int | None
    ) -> Tensor:
        query, key, value = qkv
        keys, values = self._states[layer]
        keys[self._rows, :, self._positions] = key.to(keys.dtype)
        values[self._rows, :, self._positions] = value
        if window not in self._masks:
            self._masks[window] = _mask(self._positions, keys.shape[2], window, keys.dtype)
        grouped, mask = query.unflatten(1, (keys.shape[1], -1)), self._masks[window][:, None, None]
        return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(1, 2)


def _attend_past_trunk(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None, trunk: int
) -> Tensor:
    """The first row's copy of the trunk serves all rows, in one matrix product for each head."""
    rows = len(queries)

    def times_trunk(by_row: Tensor, shared: Tensor) -> Tensor:
        by_head = by_row.transpose(0, 1).flatten(1, 2) @ shared
        return by_head.view(len(shared), rows, -1, shared.shape[-1]).transpose(0, 1)

    queries = queries * (scale or 1 / math.sqrt(queries.shape[-1]))
    scores = [times_trunk(queries, keys[0, :, :trunk].mT), queries @ keys[:, :, trunk:].mT]
    shares = torch.cat(scores, -1).add_(mask).softmax(-1)
    own = shares[..., trunk:] @ values[:, :, trunk:]
    return own.add_(times_trunk(shares[..., :trunk], values[0, :, :trunk]))


def _mask(positions: Tensor, key_count: int, window: int | None, dtype: torch.dtype) -> Tensor:
    distances = positions[:, None] - torch.arange(key_count, device=positions.device)
    hidden = (distances < 0) | (distances >= (window or key_count))
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


@contextmanager
def plugged_into(model: PreTrainedModel) -> Iterator[None]:
    """While this lasts, the model's forward pass needs a `row_attention` argument."""
    stock = model.config._attn_implementation
    model.config._attn_implementation = _NAME
    try:
        yield
    finally:
        model.config._attn_implementation = stock


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    row_attention: RowAttention | FixedAttention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    # Such terms can be too small on a short input for a comparison to notice their absence.
    extras = (attention_mask, *map(options.get, ("softcap", "s_aux", "position_bias")))
    if any(extra is not None for extra in extras):
        raise NotImplementedError("attention with caps, sinks or biases")
    qkv = tuple(tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return row_attention(module.layer_idx, qkv, scaling, sliding_window or None)[None], None


AttentionInterface.register(_NAME, _attend)
