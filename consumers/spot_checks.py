"""Sparing the masker a pass whose result the sampler has already given."""

import numpy as np
from numpy.typing import NDArray

from rollstream.schemas.base import ticket_number
from rollstream.schemas.rollouts import Group, sampled_logprobs

EVERY = 8
ROUNDING = 1e-3
"""A mean gap between log-probs that float32 stays far below, and bfloat16 far above."""


class SpotChecks:
    """Of the groups that the newest version sampled, scores the first and then every eighth.

    One that differs from its record by more than rounding ends the sparing for good.
    """

    def __init__(self) -> None:
        self._fresh_groups = 0
        self._trusts = True

    def spares(self, group: Group, newest: int) -> bool:
        if not (self._trusts and _is_fresh(group, newest)):
            return False
        self._fresh_groups += 1
        return self._fresh_groups % EVERY != 1

    def compare(self, group: Group, scored: NDArray[np.float32], version: int) -> str | None:
        """Returns a notice for the user if this group ends the sparing."""
        if not (self._trusts and _is_fresh(group, version)):
            return None
        gap = np.abs(scored - sampled_logprobs(group.trajectories)).mean()
        if gap <= ROUNDING:
            return None
        self._trusts = False
        return (
            f"the log-probs of {group.group} are a mean of {gap:.2g} from the masker's, so "
            "masker.spot_check now spares no group of its partition"
        )


def _is_fresh(group: Group, version: int) -> bool:
    """An outside producer's engine is not the one that was checked."""
    return ticket_number(group.group) is not None and group.versions == [version]
