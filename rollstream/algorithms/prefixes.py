"""How long a beginning two sequences share."""

from collections.abc import Iterable
from itertools import takewhile
from operator import eq

import numpy as np
from numpy.typing import NDArray


def shared_length(one: Iterable[object], other: Iterable[object]) -> int:
    """Of characters or messages."""
    return sum(takewhile(bool, map(eq, one, other)))


def shared_token_count(a: NDArray[np.int32], b: NDArray[np.int32]) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length
