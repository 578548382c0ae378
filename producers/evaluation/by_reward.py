"""Evaluation by sampling: the mean reward, pass@k and pass^k."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from statistics import fmean

from rollstream.algorithms.advantages import with_lowest_rewards
from rollstream.algorithms.estimates import mean_reward, reward_estimates
from rollstream.algorithms.roles import role_means
from rollstream.producers.evaluation.harness import Measures, NothingMeasured, scored_by_set
from rollstream.producers.evaluation.row_text import shown_prompt, shown_reply, shown_task
from rollstream.producers.jobs import Job
from rollstream.producers.policy.loading import Policy
from rollstream.producers.rewards.interface import Transcript
from rollstream.producers.rollout.in_process import local_rollouts
from rollstream.producers.rollout.single_turn import FinishedRollout
from rollstream.schemas.base import ticket_group
from rollstream.schemas.held_out import HeldOutReply, HeldOutRow
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Estimate, StoredVersion, Task
from rollstream.schemas.rollouts import MAX_ROLES, Failure, Trajectory
from rollstream.schemas.user_functions import first_cause


class RewardHarness:
    def __init__(self, recipe: Recipe, tasks: Sequence[Task], policy: Policy) -> None:
        self._recipe = _for_evaluation(recipe)
        self._tasks = tasks
        self._policy = policy

    async def load(self, weights: StoredVersion) -> None:
        await self._policy.engine.load(weights)

    async def measure(self) -> Measures:
        """Rolls out every task. One with a failed rollout is left out and counted, not scored 0."""
        made = await self._roll_out()
        if self._policy.require_held:  # or an agent's rows would be left out for a server's fault
            await self._policy.require_held()
        records = [[each.record for each in own] for own in made]
        trajectories = [each for own in records for each in own if isinstance(each, Trajectory)]
        failures = list(filter(None, map(_failure, records)))
        if len(failures) == len(records):
            raise NothingMeasured(failures[0].detail)
        # A rollout that looped and has no reward counts as the lowest of all.
        scored = iter(with_lowest_rewards(trajectories, self._recipe))
        records = [[r if isinstance(r, Failure) else next(scored) for r in own] for own in records]
        rows = [
            self._row(number, own, [each.transcript for each in made[number]])
            for number, own in enumerate(records)
        ]
        return Measures(self._metrics(rows) | _by_role(records), rows)

    async def _roll_out(self) -> list[list[FinishedRollout]]:
        recipe, samples = self._recipe, self._recipe.eval.samples
        made: list[list[FinishedRollout]] = [[] for _ in range(len(self._tasks))]
        unbegun = enumerate(self._tasks)

        async def work() -> None:
            for number, task in unbegun:
                jobs = (Job(task, ticket_group(number), samples, slot) for slot in range(samples))
                made[number] = await asyncio.gather(*map(run, jobs))

        try:
            async with local_rollouts(recipe, self._policy) as run, asyncio.TaskGroup() as workers:
                # Enough to fill the engine, and too few to use up their deadlines in its queue.
                for _ in range(2 * recipe.rollout.max_batch // samples + 1):
                    workers.create_task(work())
        except ExceptionGroup as group:
            raise first_cause(group) from None
        return made

    def _row(
        self, number: int, records: list[Trajectory | Failure], transcripts: list[Transcript]
    ) -> HeldOutRow:
        shared = _prompt_length(transcripts, is_agent=self._recipe.agent is not None)
        replies = [
            _reply(record, transcript[shared:], len(records))
            for record, transcript in zip(records, transcripts, strict=True)
        ]
        rewards, failure = [each.reward or 0 for each in replies], _failure(records)
        passes = sum(each >= self._recipe.reward.solved_at for each in rewards)
        return HeldOutRow(
            row=number,
            task=shown_task(self._tasks[number]),
            prompt=shown_prompt(max(transcripts, key=len)[:shared]),
            replies=replies,
            figures={} if failure else {"reward": fmean(rewards)},
            passed=None if failure else 2 * passes > len(rewards),
            left_out=failure.reason if failure else None,
        )

    def _metrics(self, rows: list[HeldOutRow]) -> dict[str, Estimate]:
        recipe, metrics = self._recipe, dict[str, Estimate]()
        for ending, own in scored_by_set(rows).items():
            table = [[each.reward or 0 for each in row.replies] for row in own]
            found = reward_estimates(
                table, recipe.reward.solved_at, every_k=bool(recipe.environment)
            )
            metrics |= {name + ending: each for name, each in found.items()}
        return metrics


def _failure(records: list[Trajectory | Failure]) -> Failure | None:
    return next((each for each in records if isinstance(each, Failure)), None)


def _by_role(records: list[list[Trajectory | Failure]]) -> dict[str, Estimate]:
    tables = defaultdict(list)
    for own in (own for own in records if not _failure(own)):
        for role, mean in role_means([r for r in own if isinstance(r, Trajectory)]).items():
            tables[f"reward/role/{role}"].append([mean])
    return {name: mean_reward(table) for name, table in sorted(tables.items())[:MAX_ROLES]}


def _prompt_length(transcripts: list[Transcript], *, is_agent: bool) -> int:
    """How many messages all of a row's rollouts were given before their first reply."""
    longest = max(transcripts, key=len)
    if not is_agent:  # its prompt may hold replies as examples
        return len(longest) - any(each["role"] == "assistant" for each in longest[-1:])
    given = takewhile(lambda each: each.get("role") != "assistant", longest)
    same = (all(own[n : n + 1] in ([], [m]) for own in transcripts) for n, m in enumerate(given))
    return sum(takewhile(bool, same))


def _reply(record: Trajectory | Failure, messages: Transcript, replies: int) -> HeldOutReply:
    shown = shown_reply(messages, replies)
    if isinstance(record, Failure):
        return HeldOutReply(messages=shown, failure=record.reason, error=record.detail)
    return HeldOutReply(
        messages=shown,
        reward=record.reward or 0.0,
        reward_parts=record.reward_parts,
        finish=record.finish,
    )


def _for_evaluation(recipe: Recipe) -> Recipe:
    """The recipe with every episode scored, a judge that grades, and evaluation's temperature."""
    # Leaving out long episodes would flatter a model. Ranks and self-play have a fixed mean.
    recipe = _changed(recipe, "environment", overflow="score", self_play=False)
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
