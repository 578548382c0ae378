"""From rewards to advantages.

Arrays are flat. `group_sizes` counts the rollouts of consecutive groups, and `lengths` the
sampled tokens of consecutive rollouts.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from rollstream.algorithms.arrays import Numbers, Total
from rollstream.algorithms.baseline import MAX_DEVIATIONS, baseline_for, within_reach
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.algorithm import AdvantageSettings, Level, Normalization
from rollstream.schemas.records import Baseline
from rollstream.schemas.rollouts import MAX_REWARD, Trajectory


def has_signal(rewards: ArrayLike) -> bool:
    """Whether some rollout of a group did better than another."""
    return len(np.unique(np.asarray(rewards))) > 1


def length_penalty(length: int, recipe: Recipe) -> float:
    """What is added to a reward: it falls from 0 over the last tokens before the length limit."""
    settings, limit = recipe.advantage, recipe.rollout.max_new_tokens
    if not settings.overlong_reward_penalty:
        return 0.0
    span = settings.overlong_tokens or math.ceil(limit / 8)
    return -settings.overlong_penalty_factor * max(0, length - (limit - span)) / span


def penalised_return(trajectory: Trajectory, recipe: Recipe) -> float:
    """A rollout's return with its length penalty, by which it is compared with others."""
    return trajectory.mean_return + length_penalty(trajectory.sampled_count, recipe)


def rollout_scores(
    rewards: ArrayLike, group_sizes: ArrayLike, settings: AdvantageSettings
) -> Numbers:
    """One score for each rollout: its reward shifted, scaled, clipped and normalised."""
    return normalize(shaped_rewards(rewards, settings), group_sizes, settings.reward_norm)


def turn_scores(
    returns: ArrayLike,
    turn_lengths: ArrayLike,
    turn_counts: ArrayLike,
    group_sizes: ArrayLike,
    settings: AdvantageSettings,
    baseline: Baseline | None,
    raters: Sequence[str | None] = (None,),
) -> Numbers:
    """One score for each turn's return. A rollout counts once, however many turns it has.

    It enters the mean with its mean over tokens, and the variance also with the spread of its own
    turns. One that is alone in its group is compared with `baseline` in place of the group.
    `raters` has one for each rollout, or one for all.
    """
    norm, sizes = settings.reward_norm, np.asarray(group_sizes, np.intp)
    shaped, weights = shaped_rewards(returns, settings), np.asarray(turn_lengths, np.float64)
    if norm is None:
        return shaped
    rollout = np.repeat(np.arange(sizes.sum()), np.asarray(turn_counts, np.intp))
    lone = np.repeat(sizes == 1, sizes)
    bounded = np.zeros(len(rollout), np.bool_)
    own = {rater: baseline_for(baseline or Baseline(), rater) for rater in set(raters)}
    moments = [(own[rater].mean, own[rater].variance) for rater in raters]
    usual_mean, usual_variance = np.broadcast_to(moments, (len(lone), 2)).T
    if baseline and baseline.recent is not None and "group" in (norm.mean_level, norm.std_level):
        bounded = lone[rollout]
        near = within_reach(shaped, usual_mean[rollout], usual_variance[rollout])
        shaped = np.where(bounded, near, shaped)
    weights = weights / np.bincount(rollout, weights)[rollout]
    first = shaped[np.searchsorted(rollout, np.arange(sizes.sum()))]  # keeps equal returns exact
    values = first + np.bincount(rollout, weights * (shaped - first[rollout]))
    within = np.asarray(np.bincount(rollout, weights * (shaped - values[rollout]) ** 2), np.float64)

    mean = np.zeros_like(values)
    if norm.mean_level is not None:
        mean = _Pools(norm.mean_level, sizes, None).mean(values, norm.mean_leave1out)
        if baseline is not None and norm.mean_level == "group":
            mean = np.where(lone, usual_mean, mean)
    if norm.std_level is None:
        return np.asarray(shaped - mean[rollout], np.float64)
    pools = _Pools(norm.std_level, sizes, None)
    between = pools.deviation(values - mean, norm.std_unbiased) ** 2
    if baseline is not None and norm.std_level == "group":
        between = np.where(lone, usual_variance, between)
    deviation = np.sqrt(between + pools.mean(within, False))
    scores = (shaped - mean[rollout]) / (deviation[rollout] + norm.eps)
    limit = np.where(bounded, MAX_DEVIATIONS, np.inf)
    return np.asarray(np.clip(scores, -limit, limit), np.float64)


def shaped_rewards(rewards: ArrayLike, settings: AdvantageSettings) -> Numbers:
    """The rewards shifted, scaled and clipped."""
    with np.errstate(over="ignore"):
        scaled = (np.asarray(rewards, np.float64) + settings.reward_bias) * settings.reward_scaling
    limit = settings.reward_clip or MAX_REWARD
    return np.clip(scaled, -limit, limit)


def scores_need_batch(settings: AdvantageSettings) -> bool:
    """Whether a rollout's score depends on other groups than its own."""
    norm = settings.reward_norm
    return norm is not None and "batch" in (norm.mean_level, norm.std_level)


def normalize(
    values: ArrayLike,
    group_sizes: ArrayLike,
    settings: Normalization | None,
    lengths: ArrayLike | None = None,
    total: Total = np.asarray,
) -> Numbers:
    """Centres and scales values: one for each rollout or, given `lengths`, for each token.

    For a share of a batch, `group_sizes` counts the share's own rollouts in each of all groups.
    """
    result = np.asarray(values, np.float64)
    if settings is None:
        return result
    if settings.mean_level is not None:
        pools = _Pools(settings.mean_level, group_sizes, lengths, total)
        result = result - pools.mean(result, settings.mean_leave1out)
    if settings.std_level is not None:
        pools = _Pools(settings.std_level, group_sizes, lengths, total)
        result = result / (pools.deviation(result, settings.std_unbiased) + settings.eps)
    return result


class _Pools:
    """Statistics of each value's group, or of the whole batch, with one entry for each value."""

    def __init__(
        self,
        level: Level,
        group_sizes: ArrayLike,
        lengths: ArrayLike | None,
        total: Total = np.asarray,
    ) -> None:
        sizes = np.asarray(group_sizes, np.intp)
        group = np.repeat(np.arange(len(sizes)), sizes)
        if lengths is not None:
            group = np.repeat(group, np.asarray(lengths, np.intp))
        self._pool = group if level == "group" else np.zeros_like(group)
        self._count, self._total = len(sizes) if level == "group" else 1, total
        self._size = total(np.bincount(self._pool, minlength=self._count))[self._pool]
        self._others = np.maximum(self._size - 1, 1)
        self._lone_rollout = (total(sizes)[group] == 1) & (level == "group")

    def mean(self, values: Numbers, leave_one_out: bool) -> Numbers:
        if not leave_one_out:
            return self._sum(values) / self._size
        return np.where(self._lone_rollout, values, (self._sum(values) - values) / self._others)

    def deviation(self, centred: Numbers, unbiased: bool) -> Numbers:
        squares = self._sum(centred**2)
        if not unbiased:
            return np.sqrt(squares / self._size)
        undefined = self._lone_rollout | (self._size == 1)
        return np.where(undefined, 1.0, np.sqrt(squares / self._others))

    def _sum(self, values: Numbers) -> Numbers:
        sums = np.bincount(self._pool, values, self._count).astype(np.float64)
        return np.asarray(self._total(sums)[self._pool], np.float64)


def with_lowest_rewards(trajectories: Sequence[Trajectory], recipe: Recipe) -> list[Trajectory]:
    """Rewards the rollouts that got none, and ran into `agent.max_calls` or the context's end.

    Each gets the lowest of 0 and what any turn or role of the others got.
    """
    if not any(each.unscored for each in trajectories):
        return list(trajectories)
    scored = (each for each in trajectories if not each.unscored)
    lowest = max(-MAX_REWARD, min([0.0, *(r for each in scored for r in _rewards(each, recipe))]))
    return [_rewarded(each, lowest) if each.unscored else each for each in trajectories]


def _rewards(trajectory: Trajectory, recipe: Recipe) -> Iterable[float]:
    penalty = penalised_return(trajectory, recipe) - trajectory.mean_return
    by_role = (trajectory.role_rewards or {}).values()
    return (each + penalty for each in (trajectory.reward or 0.0, *by_role, *trajectory.returns()))


def _rewarded(trajectory: Trajectory, reward: float) -> Trajectory:
    by_role = dict.fromkeys(trajectory.role_rewards or (), reward) or None
    return trajectory.model_copy(update={"reward": reward, "role_rewards": by_role})
