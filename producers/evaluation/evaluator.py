"""The evaluator: measures versions beside training, and keeps the best one's files."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from rollstream.data import evaluation_tasks
from rollstream.engines.follower import Follower, fetch_promoted
from rollstream.events import Notify
from rollstream.log.control import ControlState
from rollstream.log.evaluations import is_better
from rollstream.log.history import run_files
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.evaluation.by_reward import RewardHarness
from rollstream.producers.evaluation.harness import Harness, NothingMeasured
from rollstream.producers.evaluation.promotion import Promoter
from rollstream.producers.evaluation.results import ROLE, Results
from rollstream.producers.policy.loading import open_policy
from rollstream.schemas.errors import WeightsUnreadable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Evaluation, Stop, StoredVersion, Weights
from rollstream.store.run_files import RunFiles, delete_superseded

_POLL_SECONDS = 0.5


async def run_evaluator(recipe: Recipe, log: RunLog) -> Stop:
    async with (
        open_harness(recipe, log) as harness,
        ControlState.open(log) as control,
        Follower.open(log, recipe) as follower,
    ):
        files = await run_files(log, recipe)
        role = Promoter if recipe.promotes else _Evaluator
        results = await Results.open(recipe, log, control)
        return await role(recipe, log, files, harness, control, results).run(follower)


class _Evaluator:
    def __init__(
        self,
        recipe: Recipe,
        log: RunLog,
        files: RunFiles,
        harness: Harness,
        control: ControlState,
        results: Results,
    ) -> None:
        self._recipe, self._log, self._files = recipe, log, files
        self._harness, self._control = harness, control
        self._results = results
        self._last = max((each.version for each in self._results.earlier), default=0)

    async def run(self, follower: Follower) -> Stop:
        """Measures versions until training ends. It may pass over some, but never the last."""
        await self._log.report(ROLE, "ready")
        if not await self._results.find_base() and (base := await self._measure(0)):
            await self._results.publish(base)
        await self._measure_the_best_anew()
        every = self._recipe.eval.every
        while True:
            await self._control.poll(_POLL_SECONDS)
            ending = self._control.ending
            await follower.catch_up()
            newest = follower.newest
            if newest // every > self._last // every or (ending and newest > self._last):
                await follower.load_newest(self._consider)
            elif ending:
                message = "; ".join(
                    filter(None, [ending.message, self._control.measured.verdict()])
                )
                return ending.model_copy(update={"message": message})

    async def _consider(self, event: Weights) -> None:
        def keep() -> StoredVersion:
            return self._files.keep_for_serving(event, Path(event.uri))

        # In the run's folder, training may delete the files while they are being measured.
        kept = None if self._files.in_store else await asyncio.to_thread(keep)
        await self._harness.load(kept or event)
        if result := await self._measure(event.version):
            best, results = self._control.measured.kept, self._results
            if best is None or best.setup != results.setup or is_better(result, best, results.base):
                kept = kept or await asyncio.to_thread(keep)
                result = result.model_copy(update={"uri": kept.uri, "checksum": kept.checksum})
            await results.publish(result)
        known = [*self._control.bests, *([kept] if kept else [])]
        await asyncio.to_thread(delete_superseded, self._files, known, self._control.needed)

    async def _measure_the_best_anew(self) -> None:
        """Measures the kept version again if the setup is new, or its rows are not logged."""
        if (best := self._control.measured.kept) is None:
            return
        lacks_rows = self._log.partitions[Topic.HELD_OUT] and not best.logged
        if best.setup == self._results.setup and not lacks_rows:
            return
        try:
            await self._harness.load(await fetch_promoted(self._recipe, self._control.bests[-1]))
        except WeightsUnreadable as error:
            await self._log.report(ROLE, "notice", f"the best version is lost: {error}")
            return
        if result := await self._measure(best.version):
            files = best.model_dump(include={"uri", "checksum"})
            await self._results.publish(result.model_copy(update=files))

    async def _measure(self, version: int) -> Evaluation | None:
        self._last = max(self._last, version)
        try:
            measures = await self._harness.measure()
        except NothingMeasured as error:
            await self._log.report(ROLE, "notice", f"version {version}: {error}")
            return None
        return await self._results.write(version, measures)


@asynccontextmanager
async def open_harness(
    recipe: Recipe, log: RunLog | None = None, notify: Notify = lambda notice: None
) -> AsyncIterator[Harness]:
    """Opens what measures this recipe's versions. With a log, it is that run's evaluator."""
    tasks = evaluation_tasks(recipe)
    if recipe.offline:
        from rollstream.producers.evaluation.by_loss import LossHarness  # needs torch

        harness = await LossHarness.start(recipe, tasks)
        if log and harness.notice:
            await log.report(ROLE, "notice", harness.notice)
        yield harness
    else:
        async with open_policy(recipe, log, ROLE, notify) as policy:
            yield RewardHarness(recipe, tasks, policy)
