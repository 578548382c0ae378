"""Evaluation by sampling: the mean reward, pass@k and pass^k."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence

from rollstream.algorithms.advantages import with_lowest_rewards
from rollstream.algorithms.estimates import mean_reward, reward_estimates
from rollstream.algorithms.roles import role_means
from rollstream.producers.evaluation.harness import Measures, NothingMeasured
from rollstream.producers.jobs import Job
from rollstream.producers.policy.loading import Policy
from rollstream.producers.rollout.in_process import local_rollouts
from rollstream.schemas.base import ticket_group
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Estimate, StoredVersion, Task
from rollstream.schemas.rollouts import MAX_ROLES, Failure, Trajectory


class RewardHarness:
    def __init__(self, recipe: Recipe, tasks: Sequence[Task], policy: Policy) -> None:
        self._recipe = _for_evaluation(recipe)
        self._tasks = tasks
        self._policy = policy

    async def load(self, weights: StoredVersion) -> None:
        await self._policy.engine.load(weights)

    async def measure(self) -> Measures:
        """Rolls out every task. One with a failed rollout is left out and counted, not scored 0."""
        recipe, samples = self._recipe, self._recipe.eval.samples
        finished: dict[int, list[Trajectory]] = {}
        failures: list[Failure] = []
        unbegun = enumerate(self._tasks)

        async def work() -> None:
            for number, task in unbegun:
                jobs = (Job(task, ticket_group(number), samples, slot) for slot in range(samples))
                records = [each.record for each in await asyncio.gather(*map(run, jobs))]
                if failed := [each for each in records if isinstance(each, Failure)]:
                    failures.append(failed[0])
                else:
                    finished[number] = [each for each in records if isinstance(each, Trajectory)]

        async with local_rollouts(recipe, self._policy) as run, asyncio.TaskGroup() as workers:
            # Enough to fill the engine, and too few to use up their deadlines in its queue.
            for _ in range(2 * recipe.rollout.max_batch // samples + 1):
                workers.create_task(work())
        if not finished:
            raise NothingMeasured(failures[0].detail)
        left_out = Counter(each.reason for each in failures)
        return Measures(self._metrics(dict(sorted(finished.items()))), len(finished), left_out)

    def _metrics(self, finished: dict[int, list[Trajectory]]) -> dict[str, Estimate]:
        recipe, samples = self._recipe, self._recipe.eval.samples
        # A rollout that looped and has no reward counts as the lowest of all.
        scored = with_lowest_rewards([each for own in finished.values() for each in own], recipe)
        table, by_set, by_role = [], defaultdict(list), defaultdict(list)
        for index, number in enumerate(finished):
            own = scored[index * samples : (index + 1) * samples]
            table.append(rewards := [each.reward or 0 for each in own])
            if dataset := self._tasks[number].dataset:
                by_set[f"reward/{dataset}"].append(rewards)
            for role, mean in role_means(own).items():
                by_role[f"reward/role/{role}"].append([mean])
        metrics = reward_estimates(table, recipe.reward.solved_at, every_k=bool(recipe.environment))
        parts = sorted(by_set.items()) + sorted(by_role.items())[:MAX_ROLES]
        return metrics | {name: mean_reward(rows) for name, rows in parts}


def _for_evaluation(recipe: Recipe) -> Recipe:
    """The recipe with every episode scored, a judge that grades, and evaluation's temperature."""
    # Leaving out long episodes would flatter a model, and ranks always have the same mean.
    recipe = _changed(recipe, "environment", overflow="score")
    recipe = _changed(recipe, "judge", mode="alone")
    if recipe.eval.temperature is not None:
        recipe = _changed(recipe, "gateway", temperature=None)
        return _changed(recipe, "rollout", temperature=recipe.eval.temperature)
    # A lone reply is greedy, to rule out luck. An agent may need to vary.
    lone = recipe.eval.samples == 1 and not recipe.agent
    return _changed(recipe, "rollout", temperature=0.0) if lone else recipe


def _changed(recipe: Recipe, name: str, **keys: object) -> Recipe:
    """A copy with these keys in one of its blocks, if it has that block."""
    block = getattr(recipe, name)
    return recipe.model_copy(update={name: block and block.model_copy(update=keys)})
