"""A few rollouts of a recipe, with no broker and no training, to see whether its task works."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from rollstream.algorithms.advantages import with_lowest_rewards
from rollstream.algorithms.roles import role_means, some_role_has_signal
from rollstream.events import Notify
from rollstream.planning.checks.preflight import read_inputs
from rollstream.planning.gpus import require_usable_gpus
from rollstream.producers.jobs import Job
from rollstream.producers.policy.loading import open_policy
from rollstream.producers.rollout.in_process import local_rollouts
from rollstream.producers.rollout.single_turn import FinishedRollout
from rollstream.schemas.base import ticket_group
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task
from rollstream.schemas.rollouts import Failure, Trajectory


class TrialRollout(NamedTuple):
    group: int
    source: str
    """Where its row lies, such as `data.jsonl:12`."""
    row: dict[str, Any]
    transcript: list[Message]
    turns: Sequence[str | None]
    """For each turn of an agent: None if it would be trained, and otherwise why not."""
    reward: float | None
    """None if the rollout failed."""
    reward_parts: dict[str, float]
    """Each role's reward, and the named parts of the whole."""
    notes: list[str]
    """Which limits it reached."""


@dataclass(frozen=True)
class Trial:
    rollouts: list[TrialRollout]
    """Rows that `pandas.DataFrame` takes."""
    mean_reward: float
    role_rewards: dict[str, float]
    groups_with_signal: int
    """In how many groups the rewards differ. Only those teach anything."""
    problem: str | None
    """Why a run would learn nothing from these rollouts."""


def trial_tasks(recipe: Recipe, count: int, notify: Notify) -> list[Task]:
    """Checks that the recipe can be tried, and returns the tasks of its run's first tickets."""
    if recipe.offline:
        raise InputError(f"{recipe.algorithm} samples nothing: `rollstream check` shows a row")
    tasks = read_inputs(recipe, notify, trains=False).tasks
    if not tasks:
        raise InputError("there is nothing to try: the recipe has no data.train")
    if recipe.agent and recipe.agent.remote:
        raise InputError("a remote agent comes to a run that is up: `try` has none to start")
    require_usable_gpus(recipe, ["evaluator"])  # which samples much as this does
    return [tasks.for_ticket(recipe.run.seed, number) for number in range(count)]


async def run_trial(
    recipe: Recipe,
    tasks: Sequence[Task],
    notify: Notify,
    on_group: Callable[[list[TrialRollout]], None] = lambda rollouts: None,
    *,
    debugging: bool = False,
) -> Trial:
    """Samples a group for each task. A rollout that fails raises, once `on_group` has had it.

    While `debugging`, the reward runs in this process, which must be on its main thread.
    """
    size = recipe.rollout.group_size
    rollouts, groups = [], []
    async with (
        open_policy(recipe, notify=notify) as policy,
        local_rollouts(recipe, policy, debugging=debugging, say=notify) as run,
    ):
        if policy.notice:
            notify(policy.notice)
        for number, task in enumerate(tasks):
            jobs = [Job(task, ticket_group(number), size, slot) for slot in range(size)]
            finished = await asyncio.gather(*map(run, jobs))
            on_group(group := trial_group(number, task, finished, recipe))
            for failure in (each.record for each in finished if isinstance(each.record, Failure)):
                raise InputError(failure.detail)
            rollouts += group
            groups.append(_trajectories(finished, recipe))
    return _summary(rollouts, groups, recipe)


def trial_group(
    number: int, task: Task, finished: Sequence[FinishedRollout], recipe: Recipe
) -> list[TrialRollout]:
    """The rollouts of one task, up to the first that failed."""
    rollouts: list[TrialRollout] = []
    trajectories = iter(_trajectories(finished, recipe))
    for each in finished:
        common = number, task.source, task.row, each.transcript, each.turns
        if isinstance(each.record, Failure):
            return [*rollouts, TrialRollout(*common, None, {}, [])]
        record = next(trajectories)
        notes = ["cut at the length limit"] if record.finish == "length" else []
        if record.unscored:
            notes.append("reached agent.max_calls or the end of the context, with no reward")
        parts = role_means([record]) | record.reward_parts
        rollouts.append(TrialRollout(*common, record.reward, parts, notes))
    return rollouts


def _trajectories(finished: Sequence[FinishedRollout], recipe: Recipe) -> list[Trajectory]:
    records = [each.record for each in finished if isinstance(each.record, Trajectory)]
    return with_lowest_rewards(records, recipe)


def _was_always_refused(rollout: TrialRollout) -> bool:
    return rollout.reward_parts.get("tool_errors", 0) >= rollout.reward_parts.get("turns", 0) > 0


def _summary(rollouts: list[TrialRollout], groups: list[list[Trajectory]], recipe: Recipe) -> Trial:
    trained = [[each for each in group if each.sampled_count] for group in groups]
    with_signal, problem = sum(map(some_role_has_signal, filter(None, trained))), None
    if not any(trained):
        problem = "no rollout has a turn that would be trained, so a run would make no step"
    elif not with_signal and recipe.environment and all(map(_was_always_refused, rollouts)):
        problem = (
            "the environment refused every action. If the errors above are not the model's "
            "doing, they are a bug in the environment"
        )
    elif not with_signal and recipe.advantage.drop_no_signal:
        problem = "a group teaches only if its rewards differ, so none of these would be trained on"
    elif not with_signal and recipe.advantage.group_relative:
        problem = "a group teaches only if its rewards differ, so these would give no gradient"
    by_role = role_means([each for group in groups for each in group])
    mean = fmean(each.reward or 0 for each in rollouts)
    return Trial(rollouts, mean, by_role, with_signal, problem)
