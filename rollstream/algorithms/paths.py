"""A trajectory's tree as plain sequences, for training that knows no branches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rollstream.schemas.rollouts import Trajectory


@dataclass(frozen=True)
class TokenPath:
    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]


def token_paths(trajectory: Trajectory) -> Iterator[TokenPath]:
    """From the root to each leaf. A sampled segment is trained on the first path through it.

    A path that would train nothing is left out.
    """
    segments, parents = trajectory.segments, trajectory.parents()
    untrained = {index for index, segment in enumerate(segments) if segment.sampled}
    for leaf in sorted(set(range(len(segments))) - set(parents)):
        path = path_to(leaf, parents)
        if any(trained := [index in untrained for index in path]):
            untrained -= set(path)
            parts = [segments[index].tokens for index in path]
            yield TokenPath(np.concatenate(parts), np.repeat(trained, list(map(len, parts))))


def path_to(segment: int, parents: list[int]) -> list[int]:
    """The segments from its root to it."""
    path = [segment]
    while parents[path[-1]] >= 0:
        path.append(parents[path[-1]])
    return path[::-1]
