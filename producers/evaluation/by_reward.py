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
from rollstream.schemas.records import StoredVersion, Task
from rollstream.schemas.rollouts import MAX_ROLES, Failure, Trajectory


class RewardHarness:
    def __init__(self, recipe: Recipe, tasks: Sequence[Task], policy: Policy) -> None:
        self._recipe = _for_evaluation(_unbiased(recipe))
        self._tasks = tasks
        self._policy = policy

    async def load(self, weights: StoredVersion) -> None:
        await self._policy.engine.load(weights)

    async def measure(self) -> Measures:
        """Rolls out every task. One with a failed rollout is left out and counted, not scored 0."""
        recipe, samples = self._recipe, self._recipe.eval.samples
        finished: dict[int, list[Trajectory]] = {}
        by_set: dict[str, list[int]] = defaultdict(list)
        by_role: dict[str, dict[int, float]] = defaultdict(dict)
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
                    if task.dataset:
                        by_set[task.dataset].append(number)

        async with local_rollouts(recipe, self._policy) as run, asyncio.TaskGroup() as workers:
            # Enough to fill the engine, and too few to use up their deadlines in its queue.
            for _ in range(2 * recipe.rollout.max_batch // samples + 1):
                workers.create_task(work())
        if not finished:
            raise NothingMeasured(failures[0].detail)
        # A rollout that looped and has no reward counts as the lowest of all.
        every = [each for own in finished.values() for each in own]
        scored = with_lowest_rewards(every, recipe)
        rewards: dict[int, list[float]] = {}
        for index, number in enumerate(finished):
            own = scored[index * samples : (index + 1) * samples]
            rewards[number] = [each.reward or 0 for each in own]
            for role, mean in role_means(own).items():
                by_role[role][number] = mean
        table = [rewards[number] for number in sorted(rewards)]
        metrics = reward_estimates(table, recipe.reward.solved_at, every_k=bool(recipe.environment))
        for name, numbers in sorted(by_set.items()):
            metrics[f"reward/{name}"] = mean_reward([rewards[each] for each in sorted(numbers)])
        for role, means in sorted(by_role.items())[:MAX_ROLES]:
            metrics[f"reward/role/{role}"] = mean_reward([[means[each]] for each in sorted(means)])
        return Measures(metrics, len(table), Counter(each.reason for each in failures))


def _unbiased(recipe: Recipe) -> Recipe:
    """The recipe with every episode scored, and a judge that grades and does not rank."""
    # Leaving out long episodes would flatter a model, and ranks always have the same mean.
    changes: dict[str, object] = {}
    if recipe.environment:
        changes["environment"] = recipe.environment.model_copy(update={"overflow": "score"})
    if recipe.judge:
        changes["judge"] = recipe.judge.model_copy(update={"mode": "alone"})
    return recipe.model_copy(update=changes)


def _for_evaluation(recipe: Recipe) -> Recipe:
    """Sets the temperature. A lone reply is greedy, to rule out luck. An agent may need to vary."""
    temperature = recipe.eval.temperature
    if recipe.gateway and temperature is not None:
        gateway = recipe.gateway.model_copy(update={"temperature": None})
        recipe = recipe.model_copy(update={"gateway": gateway})
    if temperature is None:
        lone = recipe.eval.samples == 1 and not recipe.agent
        temperature = 0.0 if lone else recipe.rollout.temperature
    rollout = recipe.rollout.model_copy(update={"temperature": temperature})
    return recipe.model_copy(update={"rollout": rollout})
