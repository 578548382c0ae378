"""A step's rollouts, with all that is known about their sampled tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.staleness import token_versions
from rollstream.schemas.rollouts import Sample, Trajectory, sampled_logprobs

Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Batch:
    """Arrays follow the order of `sampled_logprobs`. One that no setting needs stays unset."""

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
        """Rejected tokens count, so that they do not amplify the others."""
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
