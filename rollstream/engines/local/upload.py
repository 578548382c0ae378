"""Sending a step's inputs to the device without waiting for it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    # Apple's GPU would read the array later, when it may be gone. Others take a copy at once.
    return torch.from_numpy(array).to(device, non_blocking=device.type != "mps")


def upload_together(arrays: Sequence[NDArray[np.int64]], device: torch.device) -> list[Tensor]:
    return unpack(upload(pack(arrays), device), [each.shape for each in arrays])


def pack(arrays: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    return np.concatenate([each.ravel() for each in arrays], dtype=np.int64)


def unpack(packed: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    parts = packed.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
