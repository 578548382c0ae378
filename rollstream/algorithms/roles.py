"""Rollouts of several agents, taken apart so that each role is compared only with itself.

Turns that name no role count as one more, `None`. A rollout without roles has only that one.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.advantages import (
    has_signal,
    penalised_return,
    rollout_scores,
    shaped_rewards,
)
from rollstream.algorithms.baseline import updated_baseline
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Baseline
from rollstream.schemas.rollouts import MAX_ROLES, Group, Trajectory

Role = str | None
LoneRatings = dict[Role, tuple[float, str | None]]
"""For each role that is alone in a group, its shaped reward and who gave that."""

MAX_BASELINES = 256

_AS_CONTEXT = {"logprobs": None, "allowed": None, "turn_return": None, "role": None}


def has_roles(trajectories: Iterable[Trajectory]) -> bool:
    return any(s.role for t in trajectories for s in t.sampled_segments)


def role_views(trajectory: Trajectory) -> dict[Role, Trajectory]:
    """The rollout as each role had it: with its own reward, and the others' replies as context."""
    if not has_roles([trajectory]):
        return {None: trajectory}
    movers = [segment.role for segment in trajectory.segments if segment.sampled]
    views = {}
    for role in dict.fromkeys(movers):
        segments = [
            each.model_copy(update=_AS_CONTEXT) if each.sampled and each.role != role else each
            for each in trajectory.segments
        ]
        # A rollout's `finish` is that of its last reply.
        finish = trajectory.finish if role == movers[-1] else "stop"
        view = trajectory.model_copy(update={"segments": segments, "finish": finish})
        views[role] = view if role is None else _with_own_reward(view, role)
    return views


def _with_own_reward(view: Trajectory, role: str) -> Trajectory:
    if role in (stated := view.role_rewards or {}):
        return view.model_copy(update={"reward": stated[role], "role_rewards": None})
    returns = iter(view.returns())
    segments = [
        each.model_copy(update={"turn_return": next(returns)}) if each.sampled else each
        for each in view.segments
    ]
    own = {"reward": view.mean_return, "role_rewards": None, "segments": segments}
    return view.model_copy(update=own)


def by_role(trajectories: Iterable[Trajectory]) -> dict[Role, list[Trajectory]]:
    """Each role's views of the rollouts in which it moved."""
    found = defaultdict(list)
    for trajectory in trajectories:
        for role, view in role_views(trajectory).items():
            found[role].append(view)
    return dict(found)


def role_groups(trajectories: Sequence[Trajectory], recipe: Recipe) -> dict[Role, Group]:
    """One group's rollouts, as a scored group for each role."""
    groups = {}
    for role, views in by_role(trajectories).items():
        returns = [penalised_return(each, recipe) for each in views]
        scores = rollout_scores(returns, [len(views)], recipe.advantage).tolist()
        groups[role] = Group(group=views[0].group, trajectories=views, advantages=scores)
    return groups


def token_roles(trajectories: Iterable[Trajectory]) -> NDArray[np.object_]:
    """The role of each sampled token."""
    sampled = [s for t in trajectories for s in t.segments if s.sampled]
    return np.repeat(np.array([s.role for s in sampled], object), [len(s.tokens) for s in sampled])


def role_sequences(trajectories: Iterable[Trajectory]) -> list[NDArray[np.intp]]:
    """For each role of each rollout, the places of its tokens among all sampled ones."""
    sequences, start = [], 0
    for trajectory in trajectories:
        roles = token_roles([trajectory])
        sequences += [start + np.flatnonzero(roles == role) for role in dict.fromkeys(roles)]
        start += len(roles)
    return sequences


def some_role_has_signal(trajectories: Iterable[Trajectory]) -> bool:
    """Whether a role did better in one rollout of a group than in another."""
    return any(has_signal([t.reward or 0 for t in own]) for own in by_role(trajectories).values())


def rewards_by_role(trajectories: Iterable[Trajectory]) -> dict[str, list[float]]:
    """The rewards of the first `MAX_ROLES` names, for reports, even if they are not trained."""
    found = defaultdict(list)
    for trajectory in trajectories:
        own = {role: view.reward or 0.0 for role, view in role_views(trajectory).items() if role}
        for role, reward in (own | (trajectory.role_rewards or {})).items():
            found[role].append(reward)
    return dict(islice(sorted(found.items()), MAX_ROLES))


def role_means(trajectories: Iterable[Trajectory]) -> dict[str, float]:
    return {role: fmean(own) for role, own in rewards_by_role(trajectories).items()}


def in_words(rewards: Mapping[str, float], style: str = "g") -> str:
    """The rewards as text, such as `white 1, black -1`."""
    return ", ".join(f"{role} {reward:{style}}" for role, reward in rewards.items())


def baseline_of(baseline: Baseline | None, role: Role) -> Baseline | None:
    return baseline if baseline is None or role is None else (baseline.roles or {}).get(role)


def lone_ratings(group: Sequence[Trajectory], recipe: Recipe) -> LoneRatings:
    lone = {role: views[0] for role, views in by_role(group).items() if len(views) == 1}
    return {
        role: (float(shaped_rewards(penalised_return(view, recipe), recipe.advantage)), view.rater)
        for role, view in lone.items()
    }


def updated_baselines(
    baseline: Baseline | None, groups: Iterable[LoneRatings], recipe: Recipe
) -> Baseline | None:
    """Updates the baseline of each role that is alone in a group. Only the latest are kept."""
    lone, window = defaultdict(list), recipe.advantage.baseline_window
    for ratings in groups:
        for role, rating in ratings.items():
            lone[role].append(rating)
    roles = dict(baseline.roles or {}) if baseline else {}
    for role, returns in lone.items():
        if role and (new := updated_baseline(roles.pop(role, None), returns, window)):
            roles[role] = new
    unnamed = updated_baseline(baseline, lone.get(None, []), window)
    if not roles:
        return unnamed
    kept = dict(list(roles.items())[-max(MAX_BASELINES, len(lone)) :])
    return (unnamed or Baseline()).model_copy(update={"roles": kept})
