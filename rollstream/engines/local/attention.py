"""Attention for a flat line of tokens from many sequences, plugged into a stock model."""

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
            mask = self._mask(self._positions[:rows], longest, window)
            self._masks[None, window] = mask[:, None, None]
        # Heads that share keys take the place of the query length, so no key is repeated.
        grouped = query[self._sources[:rows]].unflatten(1, (keys.shape[1], -1))
        output = scaled_dot_product_attention(
            grouped,
            keys[:rows, :, :longest],
            values[:rows, :, :longest],
            self._masks[None, window],
            scale=scale,
        )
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
            self._masks[row, window] = self._mask(positions, end, window)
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

    def _mask(self, query_positions: Tensor, key_count: int, window: int | None) -> Tensor:
        distances = query_positions[:, None] - torch.arange(key_count, device=self._states.device)
        hidden = (distances < 0) | (distances >= (window or key_count))
        return self._states.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self._states.device)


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
    row_attention: RowAttention,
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
