"""Whatever needs the whole batch, and then its division into forward and backward passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.advantages import scores_need_batch, token_advantages, turn_scores
from rollstream.model.cutting import cut
from rollstream.model.tree import pack
from rollstream.schemas.events import Baseline
from rollstream.schemas.recipe_algorithm import AdvantageSettings
from rollstream.schemas.rollouts import Sample, Trajectory


@dataclass(frozen=True)
class MicroBatch:
    """The whole rollouts of one pass. Arrays follow the order of `sampled_logprobs`."""

    trajectories: list[Trajectory]
    advantages: NDArray[np.float64]
    keep: NDArray[np.bool_]
    """The masker's verdict."""


FILLER = MicroBatch([], np.empty(0), np.empty(0, np.bool_))


@dataclass(frozen=True)
class Batch:
    """One step's work. Every rank computes the same one from the same samples."""

    passes: list[list[MicroBatch]]
    """For each rank, equally many: under ZeRO a rank that sat one out would hang its peers."""
    sampled_tokens: int
    """The loss's denominator. Rejected tokens count, so that they do not amplify the others."""

    @classmethod
    def of(
        cls,
        samples: Sequence[Sample],
        settings: AdvantageSettings,
        *,
        budget: int,
        ranks: int,
        baseline: Baseline | None = None,
    ) -> Self:
        trajectories = [t for sample in samples for t in sample.trajectories]
        lengths = [t.sampled_count for t in trajectories]
        advantages = _advantages(samples, settings, baseline)
        keep = np.concatenate([sample.keep for sample in samples])
        starts = np.cumsum([0, *lengths])

        def micro_batch(first: int, end: int) -> MicroBatch:
            tokens = slice(starts[first], starts[end])
            return MicroBatch(trajectories[first:end], advantages[tokens], keep[tokens])

        passes = [
            [
                micro_batch(share.start + piece[0], share.start + piece[-1] + 1)
                for piece in cut(trajectories[share], budget)
            ]
            for share in _shares(samples, ranks)
        ]
        most = max(map(len, passes))
        return cls([own + [FILLER] * (most - len(own)) for own in passes], sum(lengths))


def _advantages(
    samples: Sequence[Sample], settings: AdvantageSettings, baseline: Baseline | None
) -> NDArray[np.float64]:
    """For each sampled token. The grouper's scores stand wherever it could know them."""
    trajectories = [t for sample in samples for t in sample.trajectories]
    group_sizes = [len(sample.trajectories) for sample in samples]
    segments = [segment for t in trajectories for segment in t.segments if segment.sampled]
    returns = [t.returns() for t in trajectories]
    counts = list(map(len, returns))
    turn_lengths = [len(segment.tokens) for segment in segments]
    scores = np.repeat(np.concatenate([sample.advantages for sample in samples]), counts)
    unknown = [
        scores_need_batch(settings)
        or (baseline is not None and len(sample.trajectories) == 1)
        or any(s.turn_return is not None for t in sample.trajectories for s in t.segments)
        for sample in samples
    ]
    if any(unknown):
        flat = np.concatenate(returns)
        own = turn_scores(flat, turn_lengths, counts, group_sizes, settings, baseline)
        scores = np.where(np.repeat(np.repeat(unknown, group_sizes), counts), own, scores)
    lengths = [t.sampled_count for t in trajectories]
    return token_advantages(scores, lengths, group_sizes, settings, turn_lengths)


def _shares(samples: Sequence[Sample], ranks: int) -> list[slice]:
    """Consecutive rollouts for each rank, about equal in packed tokens. Few groups are parted."""
    if ranks == 1:
        return [slice(0, None)]
    costs = np.concatenate([_costs(sample) for sample in samples])
    middles = costs.cumsum() - costs / 2
    edges = np.searchsorted(middles, np.linspace(0, costs.sum(), ranks + 1)).tolist()
    return [slice(edges[rank], edges[rank + 1]) for rank in range(ranks)]


def _costs(sample: Sample) -> NDArray[np.float64]:
    """The group's packed tokens, charged to its rollouts by their length."""
    sizes = np.array([t.token_count for t in sample.trajectories], np.float64)
    return sizes * (len(pack(sample.trajectories)) / sample.token_count)
