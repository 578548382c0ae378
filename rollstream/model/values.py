"""A model with a scalar head, over prefix trees: the critic, and the reward model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rollstream.algorithms.arrays import to_device
from rollstream.model.tree import PrefixTree
from rollstream.model.tree_model import RankView, TreeModel
from rollstream.schemas.rollouts import Segment, Trajectory

_BEYOND = Segment(tokens=np.zeros(1, np.int32), logprobs=np.zeros(1, np.float32), version=0)


def with_end(trajectory: Trajectory) -> Trajectory:
    """A tree holds only tokens that predict another, so one more brings the last one in."""
    return trajectory.model_copy(update={"segments": [*trajectory.segments, _BEYOND]})


class Values(NamedTuple):
    before: torch.Tensor
    """Of the state before each sampled token, in the order of `sampled_logprobs`."""
    final: torch.Tensor
    """At each trajectory's last token."""


class ValueScorer(TreeModel):
    """A call gives `Values`."""

    def _tree(self, trajectories: Sequence[Trajectory]) -> PrefixTree:
        return super()._tree(list(map(with_end, trajectories)))

    def _read(self, view: RankView, trajectories: Sequence[Trajectory], beside: None) -> Values:
        own = self.model.get_submodule("score")(self._predicting(view))
        values = self._joined(own.T.float(), view)[0]
        ends = np.cumsum([t.sampled_count + 1 for t in trajectories], dtype=int) - 1
        others = np.delete(np.arange(len(values)), ends)
        return Values(*(values[to_device(each, values.device)] for each in (others, ends)))
