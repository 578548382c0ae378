"""The evaluator of a run that serves only promoted versions: it promotes those that pass."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from rollstream.engines.follower import Follower, fetch_promoted
from rollstream.log.control import ControlState
from rollstream.log.run_log import RunLog
from rollstream.producers.evaluation.harness import Harness, NothingMeasured
from rollstream.producers.evaluation.results import ROLE, Results
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.agents import PromotionSettings
from rollstream.schemas.records import Promotion, StoredVersion, Weights
from rollstream.store.run_files import RunFiles

_POLL_SECONDS = 0.5


class _Unscored(RollstreamError):
    """A rollout failed, so the version has no score."""


def shortfall(reward: float, served_reward: float, settings: PromotionSettings) -> str | None:
    """Why a version with this reward is not promoted."""
    if settings.min_reward is not None and reward < settings.min_reward:
        return f"below promotion.min_reward ({settings.min_reward:g})"
    if reward < served_reward - settings.tolerance:
        return f"below the served version's {served_reward:.4g}"
    return None


@dataclass
class Promoter:
    recipe: Recipe
    log: RunLog
    files: RunFiles
    harness: Harness
    control: ControlState
    results: Results

    def __post_init__(self) -> None:
        self._served: tuple[int, float] | None = None
        """Scored by this process, since the data or the reward may have changed."""

    async def run(self, follower: Follower) -> NoReturn:
        await self.log.report(ROLE, "ready")
        try:
            if not await self.results.find_base() and self.control.served:
                await self._score(None)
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
            if self._served is None:  # version 0 cannot be scored once another has been loaded
                await self._served_reward()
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
            await self.harness.load(await fetch_promoted(self.recipe, stored))
        try:
            measures = await self.harness.measure()
        except NothingMeasured as error:
            raise _Unscored(f"an evaluation failed: {error}") from None
        result = await self.results.write(stored.version if stored else 0, measures)
        await self.results.publish(result)
        errors = (each.error for row in measures.rows for each in row.replies if each.failure)
        if result.left_out:
            raise _Unscored(f"an evaluation failed: {next(errors)}")
        return result.score.mean
