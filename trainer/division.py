"""Dividing a step among updates, ranks and passes. Every rank works out the same division."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstream.model.cutting import cut
from rollstream.model.tree import packed_size
from rollstream.schemas.rollouts import Sample, Trajectory

FILLER = slice(0, 0)


class Minibatch(NamedTuple):
    rollouts: slice
    """Of the step's."""
    passes: list[list[slice]]
    """Of its own rollouts, equally many for each rank: under ZeRO, one that sat out would hang."""
    budget: int
    unit: int

    def within(self, limit: int | None, trajectories: Sequence[Trajectory]) -> list[list[slice]]:
        """The passes, cut anew if `limit` is below the budget. Each rank keeps its rollouts."""
        if limit is None or limit >= self.budget:
            return self.passes
        shares = [slice(own[0].start, max(each.stop for each in own)) for own in self.passes]
        return _passes(trajectories, shares, limit, self.unit)


def divide(
    samples: Sequence[Sample], *, minibatches: int, budget: int, ranks: int, unit: int = 1
) -> list[Minibatch]:
    """A minibatch holds whole groups. Every `unit` consecutive rollouts stay in one pass."""
    count = min(minibatches, len(samples))
    edges = [len(samples) * number // count for number in range(count + 1)]
    starts = np.cumsum([0, *(len(sample.trajectories) for sample in samples)]).tolist()
    plan = []
    for a, b in pairwise(edges):
        trajectories = [t for sample in samples[a:b] for t in sample.trajectories]
        passes = _passes(trajectories, _shares(samples[a:b], ranks, unit), budget, unit)
        plan.append(Minibatch(slice(starts[a], starts[b]), passes, budget, unit))
    return plan


def _passes(
    trajectories: Sequence[Trajectory], shares: list[slice], budget: int, unit: int
) -> list[list[slice]]:
    passes = [
        [
            slice(share.start + piece[0], share.start + piece[-1] + 1)
            for piece in cut(trajectories[share], budget, unit)
        ]
        for share in shares
    ]
    most = max(map(len, passes))
    return [own + [FILLER] * (most - len(own)) for own in passes]


def _shares(samples: Sequence[Sample], ranks: int, unit: int) -> list[slice]:
    """Consecutive rollouts for each rank, about equal in packed tokens. Few groups are parted."""
    if ranks == 1:
        return [slice(0, None)]
    costs = np.concatenate([_costs(sample) for sample in samples]).reshape(-1, unit).sum(1)
    middles = costs.cumsum() - costs / 2
    edges = (unit * np.searchsorted(middles, np.linspace(0, costs.sum(), ranks + 1))).tolist()
    return [slice(*pair) for pair in pairwise(edges)]


def _costs(sample: Sample) -> NDArray[np.float64]:
    """The group's packed tokens, charged to its rollouts by their length."""
    sizes = np.array([t.token_count for t in sample.trajectories], np.float64)
    return sizes * (packed_size(sample.trajectories) / sample.token_count)
