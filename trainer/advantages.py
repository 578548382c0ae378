"""Each token's advantage and return, in two parts.

Scores compare a group's rollouts, so the rank that has the whole group makes them. Advantages need
the models' outputs, so the ranks that train on a rollout make them. Between ranks go only rewards
and sums, and only if the recipe normalises.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.advantages import (
    length_penalty,
    normalize,
    scores_need_batch,
    turn_scores,
)
from rollstream.algorithms.arrays import Numbers, Total
from rollstream.algorithms.credit import assign_credit
from rollstream.algorithms.kl import kl_estimate
from rollstream.algorithms.roles import Role, baseline_of, role_groups, role_views, token_roles
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Baseline
from rollstream.schemas.rollouts import Group, Sample
from rollstream.trainer.batch import Batch
from rollstream.trainer.plugins import own_scores


def with_advantages(
    batch: Batch,
    samples: Sequence[Sample],
    recipe: Recipe,
    baseline: Baseline | None = None,
    final_values: Numbers | None = None,
) -> Batch:
    """Both parts, for a whole batch in one process."""
    roles = {segment.role for t in batch.trajectories for segment in t.sampled_segments}
    scores = token_scores(dict(enumerate(samples)), roles, recipe, baseline)
    groups = np.repeat(np.arange(len(samples)), [len(each.trajectories) for each in samples])
    scored = replace(batch, scores=np.concatenate(list(scores.values())))
    return with_credit(scored, groups, len(samples), roles, recipe, final_values)


def token_scores(
    samples: Mapping[int, Sample],
    roles: Collection[Role],
    recipe: Recipe,
    baseline: Baseline | None,
    gather: Callable[[Any], list[Any]] = lambda own: [own],
) -> dict[int, Numbers]:
    """The score of each sampled token, for some of a batch's samples, by their places in it.

    `roles` are those of the whole batch, and `gather` lists a value from each rank.
    """
    if not any(roles):
        return _scores_of_one_role(samples, recipe, baseline, gather)
    split = {place: role_groups(each.trajectories, recipe) for place, each in samples.items()}
    movers = {place: token_roles(each.trajectories) for place, each in samples.items()}
    scores = {place: np.zeros(len(each)) for place, each in movers.items()}
    for role in sorted(roles, key=repr):
        groups = {place: each[role] for place, each in split.items() if role in each}
        found = _scores_of_one_role(groups, recipe, baseline_of(baseline, role), gather)
        for place, own in found.items():
            scores[place][movers[place] == role] = own
    return scores


def with_credit(
    batch: Batch,
    groups: NDArray[np.intp],
    group_count: int,
    roles: Collection[Role],
    recipe: Recipe,
    final_values: Numbers | None = None,
    total: Total = np.asarray,
) -> Batch:
    """Turns a share's scores into advantages and returns. No credit passes between roles.

    `groups` has the place of each rollout's group among all of the batch.
    """
    assert batch.scores is not None
    if not any(roles):
        sizes = np.bincount(groups, minlength=group_count)
        return _credit_of_one_role(batch, sizes, recipe, final_values, total)
    advantages, returns = np.zeros((2, len(batch.keep)))
    movers, views = token_roles(batch.trajectories), list(map(role_views, batch.trajectories))
    for role in sorted(roles, key=repr):
        tokens, moved = movers == role, np.array([role in each for each in views], np.bool_)
        own = Batch(
            [each[role] for each in views if role in each],
            batch.keep[tokens],
            scores=batch.scores[tokens],
            reference=None if batch.reference is None else batch.reference[tokens],
            values=None if batch.values is None else batch.values[tokens],
        )
        final = None if final_values is None else final_values[moved]
        sizes = np.bincount(groups[moved], minlength=group_count)
        own = _credit_of_one_role(own, sizes, recipe, final, total)
        advantages[tokens], returns[tokens] = own.advantages, own.returns
    return replace(batch, scores=None, advantages=advantages, returns=returns)


def _credit_of_one_role(
    batch: Batch,
    group_sizes: NDArray[np.intp],
    recipe: Recipe,
    final_values: Numbers | None,
    total: Total,
) -> Batch:
    settings, trajectories, scores = recipe.advantage, batch.trajectories, batch.scores
    assert scores is not None
    cut_short = np.array([t.finish == "length" for t in trajectories], np.bool_)
    if settings.mask_no_eos_with_zero:
        scores = np.where(np.repeat(cut_short, np.array(batch.lengths, np.intp)), 0, scores)
    kl = None
    if settings.kl_ctl:
        assert batch.reference is not None
        # A token without a log-prob is masked, and must not spoil the returns of those before it.
        kl = np.nan_to_num(kl_estimate(batch.behaviour, batch.reference, settings.kl_estimator))
    bootstraps = cut_short * (0.0 if final_values is None else final_values)
    credit = [
        assign_credit(
            scores[span],
            trajectory.turn_lengths(),
            settings,
            None if kl is None else kl[span],
            None if batch.values is None else batch.values[span],
            bootstrap,
        )
        for trajectory, span, bootstrap in zip(trajectories, batch.spans(), bootstraps, strict=True)
    ]
    advantages, returns = map(np.concatenate, zip(*credit or [(scores, scores)], strict=True))
    advantages = normalize(advantages, group_sizes, settings.adv_norm, batch.lengths, total)
    return replace(batch, scores=None, advantages=advantages, returns=returns)


class _GroupReturns(NamedTuple):
    """What one group's scores are made of."""

    returns: Numbers
    lengths: NDArray[np.intp]
    """Like `returns`, for each sampled segment."""
    counts: list[int]
    """Of each rollout's sampled segments."""
    raters: list[str | None]


def _scores_of_one_role(
    groups: Mapping[int, Group | Sample],
    recipe: Recipe,
    baseline: Baseline | None,
    gather: Callable[[Any], list[Any]],
) -> dict[int, Numbers]:
    """Each sampled token's score. The grouper's scores stand wherever it could know them."""
    settings = recipe.advantage
    if settings.function:
        return {place: own_scores(group, recipe) for place, group in groups.items()}
    unknown = {
        place: _returns_of(group, recipe)
        for place, group in groups.items()
        if scores_need_batch(settings)
        or (baseline is not None and len(group.trajectories) == 1)
        or any(s.turn_return is not None for t in group.trajectories for s in t.segments)
    }
    if scores_need_batch(settings):
        unknown = {place: each for of_rank in gather(unknown) for place, each in of_rank.items()}
    scores = {
        place: np.repeat(group.advantages, [t.sampled_count for t in group.trajectories])
        for place, group in groups.items()
        if place not in unknown
    }
    if places := sorted(unknown):
        ordered = [unknown[place] for place in places]
        flat = turn_scores(
            np.concatenate([each.returns for each in ordered]),
            np.concatenate([each.lengths for each in ordered]),
            [count for each in ordered for count in each.counts],
            [len(each.counts) for each in ordered],
            settings,
            baseline,
            [rater for each in ordered for rater in each.raters],
        )
        ends = np.cumsum([len(each.returns) for each in ordered])
        for place, own in zip(places, np.split(flat, ends[:-1]), strict=True):
            if place in groups:
                scores[place] = np.repeat(own, unknown[place].lengths)
    return {place: scores[place] for place in groups}


def _returns_of(group: Group | Sample, recipe: Recipe) -> _GroupReturns:
    rollouts = group.trajectories
    returns = [np.add(t.returns(), length_penalty(t.sampled_count, recipe)) for t in rollouts]
    lengths = np.array([len(s.tokens) for t in rollouts for s in t.sampled_segments], np.intp)
    raters = [t.rater for t in rollouts]
    return _GroupReturns(np.concatenate(returns), lengths, list(map(len, returns)), raters)
