"""Sending several of a step's arrays to the device in one copy."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollstream.algorithms.arrays import to_device


def upload_together(arrays: Sequence[NDArray[np.int64]], device: torch.device) -> list[Tensor]:
    return unpack(to_device(pack(arrays), device), [each.shape for each in arrays])


def pack(arrays: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    return np.concatenate([each.ravel() for each in arrays], dtype=np.int64)


def unpack(packed: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    parts = packed.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
