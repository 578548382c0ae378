"""The order in which tasks are handed out."""

import hashlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def task_index(seed: int, number: int, count: int) -> int:
    """Which of `count` rows ticket `number` gets. Each epoch is a fresh shuffle of all rows."""
    epoch, position = divmod(number, count)
    return int(_shuffle(seed, epoch, count)[position])


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, count: int) -> NDArray[np.intp]:
    # Stored runs depend on this order. A library's generator may change; a hash and a sort cannot.
    keys = hashlib.shake_256(f"{seed}:{epoch}".encode()).digest(8 * count)
    return np.argsort(np.frombuffer(keys, dtype="<u8"), kind="stable")
