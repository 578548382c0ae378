"""Attention over a prefix tree on a GPU: FlexAttention, which skips the tiles that no node sees."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from rollstream.algorithms.arrays import to_device
from rollstream.model.attention_masks import Qkv, window_starts
from rollstream.model.tree import PrefixTree

TILE = 128
_LEAST_TILES = 4  # so that one kernel serves all the start-up probes
_LEAST_WIDTH = 16  # of a head that the kernel takes
_MOST_KERNELS = 128  # beyond its own limit of 8, torch would quietly compute every tile
# For wide heads in float32, torch's own take more shared memory than sm_86 and sm_89 have.
_SMALL_BLOCKS = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32, "fwd_num_stages": 2}


class FlexAttention:
    """One pass's attention. A block mask is made once for each window, and serves its layers."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree, self._device = tree, device
        self._masks: dict[int | None, BlockMask] = {}

    def mask(self, window: int | None = None) -> BlockMask:
        if window not in self._masks:
            self._masks[window] = _block_mask(self._tree, self._device, window)
        return self._masks[window]

    def __call__(self, qkv: Qkv, scale: float | None, window: int | None) -> Tensor:
        length, width = qkv[0].shape[2:]
        scale, mask = scale or width**-0.5, self.mask(window)
        padding = (0, max(_LEAST_WIDTH - width, 0), 0, 0, 0, mask.shape[-1] - length)
        # With tokens before heads, as the model has them, nothing else needs a copy.
        padded = [pad(each.transpose(1, 2), padding) for each in qkv]
        # With shared key heads, the backward kernel has too few programs, and takes twice as long.
        copies = padded[0].shape[2] // padded[1].shape[2]
        padded[1:] = [
            each[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3) for each in padded[1:]
        ]
        padded = [each.contiguous().transpose(1, 2) for each in padded]
        options = _SMALL_BLOCKS if qkv[0].dtype == torch.float32 and width > 64 else None
        with torch._dynamo.config.patch(recompile_limit=_MOST_KERNELS):
            output = _kernel()(*padded, block_mask=mask, scale=scale, kernel_options=options)
        return output[:, :, :length, :width]


def _block_mask(tree: PrefixTree, device: torch.device, window: int | None) -> BlockMask:
    """Builds the mask from each tile's extremes, so nothing has the size of nodes times nodes."""
    # A kernel is compiled for each length, so lengths are powers of two. Padding costs little.
    tiles = 1 << (max(-(-len(tree) // TILE), _LEAST_TILES) - 1).bit_length()
    # The padding sees itself, since a row that sees nothing has no softmax.
    ends = np.append(tree.subtree_ends, np.arange(len(tree), tiles * TILE) + 1)
    by_tile, number = ends.reshape(tiles, TILE), np.arange(tiles)
    query_tile = number[:, None]
    some = (number <= query_tile) & (query_tile * TILE < by_tile.max(1))
    whole = (number < query_tile) & ((query_tile + 1) * TILE <= by_tile.min(1))
    subtree_ends = to_device(ends, device, torch.int32)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < subtree_ends[key])

    if window is not None:
        starts = np.append(window_starts(tree, window), np.arange(len(tree), tiles * TILE))
        starts_by_tile = starts.reshape(tiles, TILE)
        some &= starts_by_tile.min(1, keepdims=True) < (number + 1) * TILE
        whole &= starts_by_tile.max(1, keepdims=True) <= number * TILE
        earliest = to_device(starts, device, torch.int32)

    def sees_within_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return sees(batch, head, query, key) & (earliest[query] <= key)

    def listed(chosen: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
        counts, order = chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable")
        return (
            to_device(counts, device, torch.int32)[None, None],
            to_device(order, device, torch.int32)[None, None],
        )

    return BlockMask.from_kv_blocks(
        *listed(some & ~whole),
        *listed(whole),
        BLOCK_SIZE=TILE,
        mask_mod=sees if window is None else sees_within_window,
    )


@cache
def _kernel() -> Callable[..., Tensor]:
    kernel: Callable[..., Tensor] = torch.compile(
        flex_attention, dynamic=False, options={"deterministic": True}
    )
    return kernel
