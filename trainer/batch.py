"""A step's rollouts with per-token columns, and their division into minibatches and passes."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.arrays import Numbers
from rollstream.algorithms.staleness import token_versions
from rollstream.model.tree import cut, packed_size
from rollstream.schemas.rollouts import Sample, Trajectory, sampled_logprobs

FILLER = slice(0, 0)
"""A pass over no rollouts."""


@dataclass(frozen=True)
class Batch:
    """Rollouts, and a column for each thing that is known about their sampled tokens.

    Columns follow the order of `sampled_logprobs`. One that no setting needs stays unset.
    """

    trajectories: list[Trajectory]
    keep: NDArray[np.bool_]
    """The masker's verdict."""
    reference: Numbers | None = None
    teacher: Numbers | None = None
    advantages: Numbers | None = None
    values: Numbers | None = None
    returns: Numbers | None = None
    prox: Numbers | None = None
    """Unset in a step's first update too, whose own log-probs they are."""
    counted: NDArray[np.bool_] | None = None
    """The tokens that M2PO leaves."""

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Self:
        return cls(
            [t for sample in samples for t in sample.trajectories],
            np.concatenate([sample.keep for sample in samples]),
            _joined([sample.reference_logprobs for sample in samples]),
            _joined([sample.teacher_logprobs for sample in samples]),
        )

    def __getitem__(self, rollouts: slice) -> Self:
        tokens = slice(self._starts[rollouts.start], self._starts[rollouts.stop])
        columns = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        parts = {name: column[tokens] for name, column in columns.items() if column is not None}
        return replace(self, trajectories=self.trajectories[rollouts], **parts)

    @cached_property
    def lengths(self) -> list[int]:
        return [t.sampled_count for t in self.trajectories]

    @property
    def behaviour(self) -> Numbers:
        return sampled_logprobs(self.trajectories).astype(np.float64)

    @property
    def versions(self) -> NDArray[np.int64]:
        return token_versions(self.trajectories)

    @property
    def counted_tokens(self) -> int:
        """The loss's denominator. Rejected tokens count, so that they do not amplify the others."""
        return len(self.keep) if self.counted is None else int(self.counted.sum())

    def spans(self) -> list[slice]:
        """Each rollout's place in the arrays."""
        return list(map(slice, self._starts, self._starts[1:]))

    @cached_property
    def _starts(self) -> list[int]:
        return list(np.cumsum([0, *self.lengths]).tolist())


def _joined(columns: list[NDArray[np.float32] | None]) -> Numbers | None:
    present = [column for column in columns if column is not None]
    return np.concatenate(present, dtype=np.float64) if len(present) == len(columns) else None


class MinibatchPlan(NamedTuple):
    rollouts: slice
    """Its place among the step's."""
    passes: list[list[slice]]
    """Each rank's slices of it. All have equally many: under ZeRO, one that sat out would hang."""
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
) -> list[MinibatchPlan]:
    """Plans the minibatches, each of whole groups. Every rank works out the same plans.

    Every `unit` consecutive rollouts stay in one pass.
    """
    count = min(minibatches, len(samples))
    edges = [len(samples) * number // count for number in range(count + 1)]
    starts = np.cumsum([0, *(len(sample.trajectories) for sample in samples)]).tolist()
    plan = []
    for a, b in pairwise(edges):
        trajectories = [t for sample in samples[a:b] for t in sample.trajectories]
        passes = _passes(trajectories, _shares(samples[a:b], ranks, unit), budget, unit)
        plan.append(MinibatchPlan(slice(starts[a], starts[b]), passes, budget, unit))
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


def _costs(sample: Sample) -> Numbers:
    """The group's packed tokens, charged to its rollouts by their length."""
    sizes = np.array([t.token_count for t in sample.trajectories], np.float64)
    return sizes * (packed_size(sample.trajectories) / sample.token_count)
