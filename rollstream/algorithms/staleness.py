"""How far sampling may run ahead of training, and which version sampled each token."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rollstream.schemas.rollouts import Trajectory


def capacity(
    *,
    version: int,
    accepted: int,
    running: int,
    groups_per_step: int,
    run_ahead: int,
    max_concurrent: int | None = None,
) -> int:
    """How many more groups may start now; zero or less means none.

    `accepted` counts every finished group since version 0 that was not dropped, trained or not.
    """
    room = (version + run_ahead + 1) * groups_per_step - accepted - running
    return room if max_concurrent is None else min(room, max_concurrent - running)


def token_versions(trajectories: Iterable[Trajectory]) -> NDArray[np.int64]:
    """In the order of `sampled_logprobs`. A reply that spans a weight swap has several."""
    sampled = [s for trajectory in trajectories for s in trajectory.segments if s.sampled]
    versions = np.array([segment.version for segment in sampled], np.int64)
    return np.repeat(versions, np.array([len(s.tokens) for s in sampled], np.intp))
