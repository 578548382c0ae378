"""What a group becomes when it closes: rollouts with advantages, or a drop."""

from collections import defaultdict
from statistics import fmean

from rollstream.algorithms.advantages import penalised_return, rollout_scores
from rollstream.algorithms.roles import (
    has_roles,
    in_words,
    rewards_by_role,
    role_means,
    some_role_has_signal,
)
from rollstream.algorithms.unscored import with_lowest_rewards
from rollstream.consumers.cursor import Output
from rollstream.consumers.grouper.open_group import OpenGroup
from rollstream.log.topics import Topic
from rollstream.schemas.base import Record
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Drop, Metric
from rollstream.schemas.rollouts import Failure, Group, Trajectory

STAGE = "grouper"


def close_group(name: str, group: OpenGroup, recipe: Recipe) -> list[Output]:
    finished = [each for each in group.slots.values() if isinstance(each, Trajectory)]
    finished = with_lowest_rewards(finished, recipe)
    verdict = _judge(name, group, finished, recipe)
    outputs: list[Output] = [(Topic.GROUPS if isinstance(verdict, Group) else Topic.DROPS, verdict)]
    if finished and not recipe.offline:
        outputs.append((Topic.METRICS, _reward_metric(finished)))
    return outputs


def as_failure(record: Record) -> Failure | None:
    if isinstance(record, Trajectory) and not record.sampled_count:
        return Failure(
            group=record.group,
            group_size=record.group_size,
            rollout=record.rollout,
            reason="nothing_sampled",
            detail=record.untrained
            or "no segment has logprobs and a temperature above 0, so it teaches nothing",
        )
    return record if isinstance(record, Failure) else None


def _judge(name: str, group: OpenGroup, finished: list[Trajectory], recipe: Recipe) -> Group | Drop:
    settings = recipe.advantage

    def drop(reason: str, detail: str) -> Drop:
        reward = fmean(_rewards(finished)) if finished else None
        return Drop(group=name, stage=STAGE, reason=reason, detail=detail, reward=reward)

    if not group.complete:
        done = f"{len(group.slots)} of {group.size}" if group.size else "none"
        return drop("expired", f"its deadline passed with {done} of its rollouts finished")
    usable = [trajectory for trajectory in finished if trajectory.sampled_count]
    failures = [failure for each in group.slots.values() if (failure := as_failure(each))]
    if failures and len(usable) < (2 if settings.group_relative else 1):
        return drop(failures[0].reason, failures[0].detail)
    if settings.drop_no_signal and group.size != 1 and all(each.unscored for each in usable):
        limits = "agent.max_calls or the end of the context"
        return drop("no_signal", f"every rollout reached {limits}, and none got a reward")
    # The trainer compares a lone rollout with a running baseline.
    if settings.drop_no_signal and group.size != 1 and not some_role_has_signal(usable):
        if means := role_means(usable):
            same = f"each role got the same reward in all its rollouts: {in_words(means)}"
            return drop("no_signal", same)
        return drop("no_signal", f"all {len(usable)} rollouts got the reward {usable[0].reward:g}")
    # A rollout with roles has no one score. The trainer works out each role's.
    scores = [0.0] * len(usable)
    if not has_roles(usable):
        rewards = [penalised_return(t, recipe) for t in usable]
        scores = rollout_scores(rewards, [len(rewards)], settings).tolist()
    return Group(
        group=name,
        floor=max(trajectory.floor for trajectory in usable),
        trajectories=usable,
        advantages=scores,
    )


def _rewards(trajectories: list[Trajectory]) -> list[float]:
    return [each.reward for each in trajectories if each.reward is not None]


def _reward_metric(finished: list[Trajectory]) -> Metric:
    """Covers dropped groups too: a mean over trained groups alone is biased by the filter."""
    parts = defaultdict(list)
    for trajectory in finished:
        for part, value in trajectory.reward_parts.items():
            parts[f"reward/{part}"].append(value)
    values = {"rollouts": float(len(finished)), "reward": fmean(_rewards(finished))}
    values |= {part: fmean(scores) for part, scores in parts.items()}
    for role, own in rewards_by_role(finished).items():
        values |= {f"reward/role/{role}": fmean(own), f"rollouts/role/{role}": float(len(own))}
    return Metric(role=STAGE, name="group", values=values)
