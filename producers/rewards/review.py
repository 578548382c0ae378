"""What is added to a rollout's own reward: a judge's verdict, and a reward for its whole group."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Self

from rollstream.producers.chat_clients.opening import ChatClients
from rollstream.producers.jobs import Job
from rollstream.producers.rewards.interface import (
    RewardFailed,
    Score,
    Transcript,
    read_score,
    score_of_parts,
)
from rollstream.producers.rewards.judge import ModelJudge
from rollstream.producers.user_code.forks import ForkedFunction
from rollstream.producers.user_code.functions import returned, show
from rollstream.producers.user_code.process import ChildFailed
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task
from rollstream.schemas.user_functions import Contract

GROUP_REWARD = Contract("group reward", "reward.group", ("task", "transcripts"))

Parts = dict[str, float]


@dataclass
class _PendingGroup:
    """One group's rollouts, as they end. One that failed has None."""

    transcripts: dict[int, Transcript | None] = field(default_factory=dict)
    full: asyncio.Event = field(default_factory=asyncio.Event)
    verdict: asyncio.Task[dict[int, Parts]] | None = None
    left: int = 0


class Review:
    """Adds a judge's verdict and a group reward to a rollout's own score. By default, nothing."""

    def __init__(
        self, judge: ModelJudge | None = None, function: ForkedFunction | None = None
    ) -> None:
        self._judge, self._function = judge, function
        self._ranks = judge is not None and judge.settings.mode == "rank"
        self._by_group = self._ranks or function is not None
        self._groups: dict[str, _PendingGroup] = {}

    @classmethod
    @asynccontextmanager
    async def open(cls, recipe: Recipe, clients: ChatClients | None = None) -> AsyncIterator[Self]:
        judge = function = None
        async with AsyncExitStack() as stack:
            if recipe.judge and recipe.judge.rubric:
                client = await (clients or ChatClients(recipe, stack)).get("judge")
                judge = ModelJudge(client, recipe.judge)
            if name := recipe.reward.group:
                function = ForkedFunction(name, GROUP_REWARD, recipe, recipe.reward.timeout)
                await stack.enter_async_context(function)
            yield cls(judge, function)

    @property
    def active(self) -> bool:
        return self._judge is not None or self._function is not None

    async def add_to(self, own: Score, job: Job, transcript: Transcript) -> Score:
        """Adds the review, which may wait for the rest of the group. Raises RewardFailed."""
        if not self.active:
            return own
        parts: Parts = {}
        if self._judge and not self._ranks:
            parts["judge"] = await self._judge.grade(job.task, transcript)
        if self._by_group:
            parts |= await self._with_the_others(job, transcript)
        weight = self._judge.settings.weight if self._judge else 0
        total = own.total + weight * parts.get("judge", 0) + parts.get("group", 0)
        return score_of_parts(own.parts | parts | {"reward": total}, job.task)

    def leave(self, job: Job) -> None:
        """Takes a rollout out of its group. Each must, however it ends, or the rest would wait."""
        if self._by_group and job.whole_group:
            group = self._join(job, None)
            group.left += 1
            if group.left == job.group_size:
                del self._groups[job.group]
                if group.verdict:
                    group.verdict.cancel()

    async def _with_the_others(self, job: Job, transcript: Transcript) -> Parts:
        if not job.whole_group:
            problem = "another worker began this group, so its rollouts cannot be compared"
            raise RewardFailed("reward_error", f"{problem}, on {job.task.source}")
        group = self._join(job, transcript)
        await group.full.wait()
        group.verdict = group.verdict or asyncio.create_task(self._compare(job.task, group))
        return (await asyncio.shield(group.verdict))[job.slot]

    def _join(self, job: Job, transcript: Transcript | None) -> _PendingGroup:
        group = self._groups.setdefault(job.group, _PendingGroup())
        group.transcripts.setdefault(job.slot, transcript)
        if len(group.transcripts) == job.group_size:
            group.full.set()
        return group

    async def _compare(self, task: Task, group: _PendingGroup) -> dict[int, Parts]:
        ended = {s: each for s, each in sorted(group.transcripts.items()) if each is not None}
        transcripts, scores = list(ended.values()), {}
        if self._judge and self._ranks:
            scores["judge"] = await self._judge.rank(task, transcripts)
        if self._function:
            scores["group"] = await _group_rewards(self._function, task, transcripts)
        return {slot: {k: v[n] for k, v in scores.items()} for n, slot in enumerate(ended)}


async def _group_rewards(
    function: ForkedFunction, task: Task, transcripts: list[Transcript]
) -> list[float]:
    try:
        result = await function.call(task.row, transcripts)
        if not isinstance(result, list) or len(result) != len(transcripts):
            raise ValueError(f"returned {show(result)}, not {len(transcripts)} rewards")
        return [read_score(returned(each)).total for each in result]
    except (ChildFailed, ValueError) as error:
        raise RewardFailed("reward_error", f"reward.group {error}, on {task.source}") from None
