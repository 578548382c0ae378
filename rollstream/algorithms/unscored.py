"""The reward of a rollout that got none, and ran into `agent.max_calls` or the context's end."""

from collections.abc import Iterable, Sequence

from rollstream.algorithms.advantages import penalised_return
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import MAX_REWARD, Trajectory


def with_lowest_rewards(trajectories: Sequence[Trajectory], recipe: Recipe) -> list[Trajectory]:
    """Each unscored one gets the lowest of 0 and what any turn or role of the others got."""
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
