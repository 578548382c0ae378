"""Shared beginnings: how long two sequences agree, and a trajectory's tree as plain paths."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

import numpy as np
from numpy.typing import NDArray

from rollstream.schemas.rollouts import Trajectory


def shared_length(one: Iterable[object], other: Iterable[object]) -> int:
    """How many characters or messages the two begin with alike."""
    return sum(takewhile(bool, map(eq, one, other)))


def shared_token_count(a: NDArray[np.int32], b: NDArray[np.int32]) -> int:
    length = min(len(a), len(b))
    (differences,) = (a[:length] != b[:length]).nonzero()
    return int(differences[0]) if len(differences) else length


@dataclass(frozen=True)
class TokenPath:
    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]
    images: list[str]
    """Their digests, in order."""


def token_paths(trajectory: Trajectory) -> Iterator[TokenPath]:
    """Yields each path from the root to a leaf, unless it would train nothing.

    A sampled segment is trained on the first path through it.
    """
    segments, parents = trajectory.segments, trajectory.parents()
    untrained = {index for index, segment in enumerate(segments) if segment.sampled}
    for leaf in sorted(set(range(len(segments))) - set(parents)):
        path = path_to(leaf, parents)
        if any(trained := [index in untrained for index in path]):
            untrained -= set(path)
            parts = [segments[index].tokens for index in path]
            mask = np.repeat(trained, list(map(len, parts)))
            images = [each.digest for index in path for each in segments[index].images or ()]
            yield TokenPath(np.concatenate(parts), mask, images)


def path_to(segment: int, parents: list[int]) -> list[int]:
    """The segments from its root to it."""
    path = [segment]
    while parents[path[-1]] >= 0:
        path.append(parents[path[-1]])
    return path[::-1]
