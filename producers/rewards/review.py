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
from rollstream.producers.user_code.forks import ChildFailed, ForkServer
from rollstream.producers.user_code.function_host import FUNCTION_HOST
from rollstream.producers.user_code.functions import returned, show
from rollstream.producers.user_code.variables import user_environment
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task
from rollstream.schemas.user_functions import Contract

GROUP_REWARD = Contract("group reward", "reward.group", ("task", "transcripts"))

Parts = dict[str, float]


@dataclass
class _Table:
    """One group's rollouts, as they end. One that failed has None."""

    transcripts: dict[int, Transcript | None] = field(default_factory=dict)
    full: asyncio.Event = field(default_factory=asyncio.Event)
    verdict: asyncio.Task[dict[int, Parts]] | None = None
    left: int = 0


class Review:
    """By default it adds nothing."""

    def __init__(
        self,
        judge: ModelJudge | None = None,
        function: ForkServer | None = None,
        timeout: float = 0,
    ) -> None:
        self._judge, self._function, self._timeout = judge, function, timeout
        self._ranks = judge is not None and judge.settings.mode == "rank"
        self._by_group = self._ranks or function is not None
        self._tables: dict[str, _Table] = {}

    @classmethod
    @asynccontextmanager
    async def open(cls, recipe: Recipe, clients: ChatClients | None = None) -> AsyncIterator[Self]:
        judge = function = None
        async with AsyncExitStack() as stack:
            if recipe.judge and recipe.judge.rubric:
                client = await (clients or ChatClients(recipe, stack)).get("judge")
                judge = ModelJudge(client, recipe.judge)
            if name := recipe.reward.group:
                env = user_environment(recipe)
                function = ForkServer(GROUP_REWARD.key, FUNCTION_HOST, [name, GROUP_REWARD], env)
                await stack.enter_async_context(function)
            yield cls(judge, function, recipe.reward.timeout)

    @property
    def active(self) -> bool:
        return self._judge is not None or self._function is not None

    async def add_to(self, own: Score, job: Job, transcript: Transcript) -> Score:
        """May wait for the rest of the group. Raises RewardFailed."""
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
        """Every rollout must, however it ends, or the others would wait for it."""
        if self._by_group and job.whole_group:
            table = self._sit_down(job, None)
            table.left += 1
            if table.left == job.group_size:
                del self._tables[job.group]
                if table.verdict:
                    table.verdict.cancel()

    async def _with_the_others(self, job: Job, transcript: Transcript) -> Parts:
        if not job.whole_group:
            problem = "another worker began this group, so its rollouts cannot be compared"
            raise RewardFailed("reward_error", f"{problem}, on {job.task.source}")
        table = self._sit_down(job, transcript)
        await table.full.wait()
        table.verdict = table.verdict or asyncio.create_task(self._compare(job.task, table))
        return (await asyncio.shield(table.verdict))[job.slot]

    def _sit_down(self, job: Job, transcript: Transcript | None) -> _Table:
        table = self._tables.setdefault(job.group, _Table())
        table.transcripts.setdefault(job.slot, transcript)
        if len(table.transcripts) == job.group_size:
            table.full.set()
        return table

    async def _compare(self, task: Task, table: _Table) -> dict[int, Parts]:
        ended = {s: each for s, each in sorted(table.transcripts.items()) if each is not None}
        transcripts, scores = list(ended.values()), {}
        if self._judge and self._ranks:
            scores["judge"] = await self._judge.rank(task, transcripts)
        if self._function:
            scores["group"] = await self._call(self._function, task, transcripts)
        return {slot: {k: v[n] for k, v in scores.items()} for n, slot in enumerate(ended)}

    async def _call(
        self, function: ForkServer, task: Task, transcripts: list[Transcript]
    ) -> list[float]:
        try:
            async with function.fork() as fork:
                result = await fork.call("call", task.row, transcripts, timeout=self._timeout)
            if not isinstance(result, list) or len(result) != len(transcripts):
                raise ValueError(f"returned {show(result)}, not {len(transcripts)} rewards")
            return [read_score(returned(each)).total for each in result]
        except (ChildFailed, ValueError) as error:
            raise RewardFailed("reward_error", f"reward.group {error}, on {task.source}") from None
