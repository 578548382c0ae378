"""Attention of a run of new tokens over their own request's pages, by torch's fused kernel."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rollstream.engines.local.pages import SPARE, PageList
from rollstream.engines.local.pool import Pool

# A GPU's kernel copies a mask whose rows do not begin at a multiple of this.
_ALIGNMENT = 16


def aligned(context: PageList) -> PageList:
    return np.pad(context, (0, -len(context) % _ALIGNMENT), constant_values=SPARE)


def block_length(pool: Pool) -> int:
    """How many queries attend at once: their mask is a sixteenth of the keys and values."""
    return min(max(pool.numbers_per_token // 16 // _ALIGNMENT, 1) * _ALIGNMENT, 1024)


class PrefillAttention:
    """One pass's. A mask depends on distances alone, so all blocks take views of one."""

    def __init__(self, pool: Pool, longest: int) -> None:
        self._pool = pool
        self._block = min(block_length(pool), _round_up(longest, _ALIGNMENT))
        self._length = _round_up(longest, self._block)
        self._masks: dict[int | None, Tensor] = {}

    def __call__(
        self,
        query: Tensor,
        start: int,
        context: Tensor,
        states: tuple[Tensor, Tensor],
        scale: float,
        window: int | None,
    ) -> Tensor:
        """The query's and the result's axes are token, head and feature. `context` is aligned."""
        end, block = start + len(query), self._block
        first = max(start - window + 1, 0) // _ALIGNMENT * _ALIGNMENT if window else 0
        # Each key head is a batch entry, and its query heads see it through a view.
        grouped = query.transpose(0, 1).unflatten(0, (self._pool.heads, -1))
        keys, values = (
            each.index_select(0, context[first:])
            .transpose(0, 1)[:, None]
            .expand(-1, grouped.shape[1], -1, -1)
            for each in states
        )
        if start == 0 and (window is None or end <= window):
            output = scaled_dot_product_attention(
                grouped, keys[:, :, :end], values[:, :, :end], is_causal=True, scale=scale
            )
            return output.flatten(0, 1).transpose(0, 1)
        outputs = []
        for corner in range(start // block * block, end, block):
            low, high = max(corner, start), min(corner + block, end)
            seen, shift = _round_up(high, _ALIGNMENT) - first, self._length - corner - block + first
            output = scaled_dot_product_attention(
                grouped[:, :, low - start : high - start],
                keys[:, :, :seen],
                values[:, :, :seen],
                self._mask(window)[low - corner : high - corner, shift : shift + seen],
                scale=scale,
            )
            outputs.append(output.flatten(0, 1).transpose(0, 1))
        return torch.cat(outputs)

    def _mask(self, window: int | None) -> Tensor:
        """That of the last block of the longest context."""
        if window not in self._masks:
            pool, corner = self._pool, self._length - self._block
            mask = torch.ones(self._block, self._length, dtype=pool.dtype, device=pool.device)
            mask.tril_(corner)
            if window:
                mask.triu_(corner - window + 1)
            self._masks[window] = mask.log_()
        return self._masks[window]


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
