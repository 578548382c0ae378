"""A step's rollouts with per-token columns, and their division into minibatches and passes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.arrays import Numbers
from rollstream.algorithms.staleness import token_versions
from rollstream.model.tree import cut
from rollstream.schemas.rollouts import Sample, Trajectory, sampled_logprobs
from rollstream.trainer.outline import SampleOutline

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
    scores: Numbers | None = None
    """All that is earned from each token on, beside its group. Advantages are made of these."""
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

    @classmethod
    def joined(cls, parts: Sequence[Self], columns: Collection[str]) -> Self:
        """The parts, of which there may be none, one after another. Only these columns are kept."""
        empty = {"keep": np.empty(0, np.bool_)} | dict.fromkeys(columns, np.empty(0))
        whole: dict[str, Any] = {
            name: np.concatenate([start, *(getattr(part, name) for part in parts)])
            for name, start in empty.items()
        }
        return cls([t for part in parts for t in part.trajectories], **whole)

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
    """One share's part of a minibatch."""

    rollouts: slice
    """Its place among the share's own."""
    passes: list[slice]
    budget: int
    unit: int
    whole: slice
    """The whole minibatch's place among the step's rollouts."""

    def within(self, limit: int | None, trajectories: Sequence[Trajectory]) -> list[slice]:
        """The passes, cut anew if `limit` is below the budget."""
        if limit is None or limit >= self.budget:
            return self.passes
        return _passes(trajectories, limit, self.unit)


def minibatch_groups(groups: int, minibatches: int) -> list[slice]:
    """Each minibatch's place among a step's groups."""
    count = min(minibatches, groups)
    return [slice(groups * n // count, groups * (n + 1) // count) for n in range(count)]


def share_out(
    outlines: Sequence[SampleOutline], *, minibatches: int, shares: int, unit: int = 1
) -> list[list[slice]]:
    """For each minibatch of whole groups, each share's place among the step's rollouts.

    Shares are about equal in packed tokens. Every `unit` consecutive rollouts stay in one.
    """
    starts = np.cumsum([0, *(len(each.sizes) for each in outlines)]).tolist()
    places = []
    for groups in minibatch_groups(len(outlines), minibatches):
        edges = [starts[groups.start], starts[groups.stop]]
        if shares > 1:
            costs = np.concatenate(list(map(_costs, outlines[groups]))).reshape(-1, unit).sum(1)
            middles = costs.cumsum() - costs / 2
            cuts = np.searchsorted(middles, np.linspace(0, costs.sum(), shares + 1))
            edges = (edges[0] + unit * cuts).tolist()
        places.append([slice(*pair) for pair in pairwise(edges)])
    return places


def divide(
    own: Batch, places: list[list[slice]], share: int, *, budget: int, unit: int = 1
) -> list[MinibatchPlan]:
    """Cuts one share's rollouts into its parts of the minibatches, and those into passes."""
    plans, start = [], 0
    for of_shares in places:
        rollouts = slice(start, start := start + of_shares[share].stop - of_shares[share].start)
        passes = _passes(own.trajectories[rollouts], budget, unit)
        whole = slice(of_shares[0].start, of_shares[-1].stop)
        plans.append(MinibatchPlan(rollouts, passes, budget, unit, whole))
    return plans


def _passes(trajectories: Sequence[Trajectory], budget: int, unit: int) -> list[slice]:
    return [slice(piece[0], piece[-1] + 1) for piece in cut(trajectories, budget, unit)]


def _costs(outline: SampleOutline) -> Numbers:
    """The group's packed tokens, charged to its rollouts by their length."""
    return np.array(outline.sizes, np.float64) * (outline.packed / outline.token_count)
