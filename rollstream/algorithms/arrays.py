"""What lets one formula serve NumPy arrays and torch tensors. Importing it does not import torch.

Nothing here makes the host wait for a device.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    import torch

Array = Any
"""A NumPy array or a torch tensor."""
Numbers = NDArray[np.float64]
Total = Callable[[NDArray[Any]], NDArray[Any]]
"""Adds up a small array over all the shares of a batch, each of which calls it with its own."""


def is_tensor(values: object) -> bool:
    return hasattr(values, "requires_grad")


def library_of(values: object) -> Any:
    """`torch` or `numpy`, for the functions that both have under one name."""
    if not is_tensor(values):
        return np
    import torch

    return torch


def to_device(
    values: Array, device: "torch.device", dtype: "torch.dtype | None" = None
) -> "torch.Tensor":
    """A tensor from the host's numbers, or from a tensor that is on the device already."""
    import torch

    if isinstance(values, torch.Tensor):
        return values.to(device, dtype)
    tensor = torch.tensor(values, dtype=dtype)
    if device.type in ("cpu", "mps", "meta"):
        return tensor.to(device)
    # A copy from any other memory waits for all the work that is queued before it.
    return tensor.pin_memory().to(device, non_blocking=True)


def count_true(mask: Array) -> Array:
    """Counts as an int, or as a tensor on the mask's device."""
    return mask.sum() if is_tensor(mask) else int(np.count_nonzero(mask))


def over_rollouts(
    kind: Literal["sum", "mean", "max"], values: Array, among: Array, lengths: ArrayLike
) -> Array:
    """For each token, that statistic of those of its rollout's values that are `among` them."""
    xp = library_of(values)
    counts = np.asarray(lengths, np.intp)
    counts = counts[counts > 0]
    values = xp.where(among, values, -np.inf if kind == "max" else 0)
    if xp is np:
        starts = counts.cumsum() - counts
        totals = (np.maximum if kind == "max" else np.add).reduceat(values, starts)
        if kind == "mean":
            totals = totals / np.maximum(np.add.reduceat(among, starts, dtype=np.intp), 1)
        return np.repeat(totals, counts)

    rollout = to_device(np.repeat(np.arange(len(counts)), counts), values.device)
    zeros = values.new_zeros(len(counts))
    if kind == "max":
        return zeros.scatter_reduce(0, rollout, values, "amax", include_self=False)[rollout]
    totals = added_at(zeros, rollout, values)
    if kind == "mean":
        totals = totals / added_at(zeros, rollout, among.to(values.dtype)).clamp(min=1)
    return totals[rollout]


def added_at(start: Array, rows: Array, values: Array) -> Array:
    """torch's `index_add` in a fixed order, which a replay needs. On a GPU its own has none."""
    if start.is_cpu:
        return start.index_add(0, rows, values)
    return start.index_put((rows,), values, accumulate=True)
