"""Remembering where each prompt went, so that a group or a conversation stays on its cache."""

from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


class Affinity(Generic[T]):
    """Only a whole earlier prompt counts, or one system prompt would send all to one server."""

    def __init__(self, size: int = 16_384) -> None:
        self._lengths = np.zeros(size, np.int64)
        self._hashes = np.zeros(size, np.uint64)
        self._homes: dict[int, T] = {}
        self._remembered = 0

    def home_of(self, prompt: NDArray[np.int32]) -> T | None:
        """That of the longest earlier prompt with which this one begins."""
        slots = self._prefixes(_running_hashes(prompt))
        return self._homes[int(slots[self._lengths[slots].argmax()])] if len(slots) else None

    def remember(self, prompt: NDArray[np.int32], home: T) -> None:
        hashes = _running_hashes(prompt)
        same = [int(slot) for slot in self._prefixes(hashes) if self._lengths[slot] == len(prompt)]
        slot = same[0] if same else self._remembered % len(self._lengths)
        self._remembered += not same
        self._lengths[slot], self._hashes[slot], self._homes[slot] = len(prompt), hashes[-1], home

    def _prefixes(self, hashes: NDArray[np.uint64]) -> NDArray[np.intp]:
        slots = np.flatnonzero((self._lengths > 0) & (self._lengths <= len(hashes)))
        return np.extract(hashes[self._lengths[slots] - 1] == self._hashes[slots], slots)


def _running_hashes(tokens: NDArray[np.int32]) -> NDArray[np.uint64]:
    """Entry i covers the tokens up to i."""
    factors = np.random.PCG64(0).random_raw(len(tokens))
    return np.cumsum((tokens.astype(np.uint64) + np.uint64(1)) * factors, dtype=np.uint64)
