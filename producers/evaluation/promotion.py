"""The evaluator of a run that serves only promoted versions: it promotes those that pass."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NoReturn

from rollstream.data import evaluation_tasks
from rollstream.engines.follower import Follower, fetch_promoted
from rollstream.log.control import ControlState
from rollstream.log.history import run_files
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.jobs import Job
from rollstream.producers.rollout.single_turn import SingleTurn, open_workflow
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.agents import PromotionSettings
from rollstream.schemas.records import Metric, Promotion, StoredVersion, Weights
from rollstream.schemas.rollouts import Failure, Trajectory
from rollstream.store.run_files import RunFiles

ROLE = "evaluator"
_POLL_SECONDS = 0.5


class _Unscored(RollstreamError):
    """A rollout failed, so the version has no score."""


async def run_promoter(recipe: Recipe, log: RunLog) -> NoReturn:
    # Greedy, so that a version's score does not depend on luck.
    rollout = recipe.rollout.model_copy(update={"temperature": 0.0})
    greedy = recipe.model_copy(update={"rollout": rollout})
    async with (
        open_workflow(greedy, log, ROLE) as workflow,
        ControlState.open(log) as control,
        Follower.open(log, recipe) as follower,
    ):
        files = await run_files(log, recipe)
        await _Promoter(recipe, log, files, workflow, control).run(follower)


def shortfall(reward: float, served_reward: float, settings: PromotionSettings) -> str | None:
    """Why a version with this reward is not promoted."""
    if settings.min_reward is not None and reward < settings.min_reward:
        return f"below promotion.min_reward ({settings.min_reward:g})"
    if reward < served_reward - settings.tolerance:
        return f"below the served version's {served_reward:.4g}"
    return None


@dataclass
class _Promoter:
    recipe: Recipe
    log: RunLog
    files: RunFiles
    workflow: SingleTurn
    control: ControlState

    def __post_init__(self) -> None:
        self._tasks = evaluation_tasks(self.recipe)
        self._served: tuple[int, float] | None = None
        """Scored by this process, since the data or the reward may have changed."""

    async def run(self, follower: Follower) -> NoReturn:
        await self.log.report(ROLE, "ready")
        try:
            await self._served_reward()
        except _Unscored as error:
            await self.log.report(ROLE, "notice", str(error))
        while True:
            await self.control.poll(_POLL_SECONDS)
            await follower.catch_up()
            served = self.control.served_version
            if follower.newest >= max(served, follower.loaded) + self.recipe.promotion.every:
                await follower.load_newest(self._consider)

    async def _consider(self, event: Weights) -> None:
        if event.restores is not None:  # the version that it copies is the served one
            return
        kept = await asyncio.to_thread(self.files.keep_for_serving, event, Path(event.uri))
        # Scored from the kept copy, which shows that gateways can load it.
        candidate = Promotion(version=event.version, uri=kept.uri, checksum=event.checksum)
        try:
            reward = await self._score(candidate)
            await self.control.catch_up()
            why_not = shortfall(reward, await self._served_reward(), self.recipe.promotion)
            await self.control.catch_up()
            if event.rollbacks < len(self.control.rollbacks):
                why_not = "but a rollback has given it up"
            verdict = f"version {event.version} scores {reward:.4g}, {why_not or 'and is promoted'}"
        except _Unscored as error:
            why_not = verdict = f"version {event.version} is not promoted: {error}"
        if why_not:
            await asyncio.to_thread(self.files.promoted.delete, kept.uri)
        else:
            self._served = event.version, reward
            await self.control.decide(candidate.model_copy(update={"reward": reward}), self.files)
        await self.log.report(ROLE, "notice", verdict)

    async def _served_reward(self) -> float:
        version = self.control.served_version
        if self._served is None or self._served[0] != version:
            self._served = version, await self._score(self.control.served)
        return self._served[1]

    async def _score(self, stored: StoredVersion | None) -> float:
        """A version's mean reward. None is version 0, which the engine has at its start."""
        if stored:
            await self.workflow.engine.load(await fetch_promoted(self.recipe, stored))
        jobs = [Job(task, f"eval-{number}", 1, 0) for number, task in enumerate(self._tasks)]
        deadline = self.recipe.rollout.deadline
        rollouts = await asyncio.gather(*(self.workflow.run(job, deadline) for job in jobs))
        records = [rollout.record for rollout in rollouts]
        if failure := next((each for each in records if isinstance(each, Failure)), None):
            raise _Unscored(f"an evaluation failed: {failure.detail}")
        reward = fmean(each.reward or 0 for each in records if isinstance(each, Trajectory))
        values = {"version": float(stored.version if stored else 0), "reward": reward}
        await self.log.write(Topic.METRICS, Metric(role=ROLE, name="evaluation", values=values))
        return reward
