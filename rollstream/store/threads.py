"""Working on several files at once. Transfers, hashes and zstandard all release the GIL."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
T = TypeVar("T")

_THREADS = 8


def in_parallel(work: Callable[[A], T], items: Collection[A]) -> list[T]:
    """The results in order. The first item's error is raised, once nothing runs any more."""
    if len(items) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(_THREADS, "files") as pool:
        return list(pool.map(work, items))
