"""The little that rank 0 must know of a sample to queue it, and all ranks to plan a step on it."""

from dataclasses import dataclass
from statistics import fmean
from typing import Self

from rollstream.algorithms.roles import LoneRatings, Role, lone_ratings, rewards_by_role
from rollstream.model.tree import packed_size
from rollstream.schemas.errors import BadRecord
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Span
from rollstream.schemas.rollouts import Sample


@dataclass(frozen=True)
class SampleOutline:
    """It has no tokens. What it has in common with a `Sample` goes by the same names."""

    group: str
    floor: int
    time: float
    versions: list[int]
    rewards: list[float]
    sizes: list[int]
    """Each rollout's tokens."""
    packed: int
    """The group's tokens with shared prefixes counted once. 0 if no batch is divided by it."""
    roles: set[Role]
    role_rewards: dict[str, list[float]]
    lone: LoneRatings
    frozen: set[str]
    """The columns of `Batch` that the masker has filled."""
    holder: int = 0
    """The rank that has the sample."""
    share: int = 0
    """The share of a batch that it works on."""
    span: Span | None = None
    """By which it finds the sample."""
    fault: BadRecord | None = None
    """Why it found the sample unfit, if it did."""

    @classmethod
    def of(cls, sample: Sample, recipe: Recipe, *, divided: bool = False) -> Self:
        rollouts = sample.trajectories
        roles = {segment.role for each in rollouts for segment in each.sampled_segments}
        has_rewards = roles != {None} or any(each.role_rewards for each in rollouts)
        frozen = {"reference": sample.reference_logprobs, "teacher": sample.teacher_logprobs}
        return cls(
            sample.group,
            sample.floor,
            sample.time,
            sample.versions,
            sample.rewards,
            sizes=[each.token_count for each in rollouts],
            packed=packed_size(rollouts) if divided else 0,
            roles=roles,
            role_rewards=rewards_by_role(rollouts) if has_rewards else {},
            lone={} if recipe.offline else lone_ratings(rollouts, recipe),
            frozen={name for name, column in frozen.items() if column is not None},
        )

    @property
    def mean_reward(self) -> float:
        return fmean(self.rewards)

    @property
    def token_count(self) -> int:
        return sum(self.sizes)


def outline_of(
    sample: Sample | SampleOutline, recipe: Recipe, *, divided: bool = False
) -> SampleOutline:
    if isinstance(sample, SampleOutline):
        return sample
    return SampleOutline.of(sample, recipe, divided=divided)
