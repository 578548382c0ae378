"""The evaluator: measures versions beside training, and keeps the best one's files."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import xxhash

from rollstream.data import evaluation_tasks
from rollstream.engines.follower import Follower, fetch_promoted
from rollstream.log.control import ControlState
from rollstream.log.history import run_files
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.environments.tau2.benchmark import caveat
from rollstream.producers.evaluation.by_reward import RewardHarness
from rollstream.producers.evaluation.harness import Harness, NothingMeasured, is_better
from rollstream.producers.evaluation.promotion import ROLE, run_promoter
from rollstream.producers.policy.loading import open_policy
from rollstream.schemas.errors import WeightsUnreadable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Evaluation, Metric, Stop, StoredVersion, Weights
from rollstream.store.run_files import RunFiles, delete_superseded

_POLL_SECONDS = 0.5


async def run_evaluator(recipe: Recipe, log: RunLog) -> Stop:
    if recipe.promotes:
        await run_promoter(recipe, log)
    async with (
        open_harness(recipe, log) as harness,
        ControlState.open(log) as control,
        Follower.open(log, recipe) as follower,
    ):
        files = await run_files(log, recipe)
        return await _Evaluator(recipe, log, files, harness, control).run(follower)


class _Evaluator:
    def __init__(
        self, recipe: Recipe, log: RunLog, files: RunFiles, harness: Harness, control: ControlState
    ) -> None:
        self._recipe, self._log, self._files = recipe, log, files
        self._harness, self._control = harness, control
        self._setup = _setup_digest(recipe)
        done = [each.version for each in control.evaluations if each.setup == self._setup]
        self._last = max(done, default=-1)

    async def run(self, follower: Follower) -> Stop:
        """Measures versions until training ends. It may pass over some, but never the last."""
        await self._log.report(ROLE, "ready")
        if self._last < 0 and (base := await self._measure(0)):
            await self._publish(base)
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
                return ending

    async def _consider(self, event: Weights) -> None:
        def keep() -> StoredVersion:
            return self._files.keep_for_serving(event, Path(event.uri))

        # In the run's folder, training may delete the files while they are being measured.
        kept = None if self._files.in_store else await asyncio.to_thread(keep)
        await self._harness.load(kept or event)
        result, best = await self._measure(event.version), self._control.best
        if result and (best is None or best.setup != self._setup or is_better(result, best)):
            kept = kept or await asyncio.to_thread(keep)
            result = result.model_copy(update={"uri": kept.uri, "checksum": kept.checksum})
        if result:
            await self._publish(result)
        known = [*self._control.bests, *([kept] if kept else [])]
        await asyncio.to_thread(delete_superseded, self._files, known, self._control.needed)

    async def _measure_the_best_anew(self) -> None:
        """Measures the best version again if the data or the settings have changed."""
        if (best := self._control.best) is None or best.setup == self._setup:
            return
        try:
            await self._harness.load(await fetch_promoted(self._recipe, self._control.bests[-1]))
        except WeightsUnreadable as error:
            await self._log.report(ROLE, "notice", f"the best version is lost: {error}")
            return
        if result := await self._measure(best.version):
            files = best.model_dump(include={"uri", "checksum"})
            await self._publish(result.model_copy(update=files))

    async def _measure(self, version: int) -> Evaluation | None:
        self._last = max(self._last, version)
        try:
            metrics, rows, left_out = await self._harness.measure()
        except NothingMeasured as error:
            await self._log.report(ROLE, "notice", f"version {version}: {error}")
            return None
        return Evaluation(
            version=version,
            metrics=metrics,
            rows=rows,
            left_out=left_out,
            setup=self._setup,
            caveat=caveat(self._recipe),
        )

    async def _publish(self, result: Evaluation) -> None:
        await self._log.write(Topic.CONTROL, result)
        values = {name: each.mean for name, each in result.metrics.items()}
        values["version"] = float(result.version)
        metric = Metric(role=ROLE, name="evaluation", values=values, message=result.summary())
        await self._log.write(Topic.METRICS, metric)
        await self._control.catch_up()


def _setup_digest(recipe: Recipe) -> str:
    sampling = recipe.rollout.model_dump(include={"max_new_tokens", "temperature", "top_p"})
    scoring = recipe.reward.model_dump(exclude={"timeout", "workers", "group"})
    judging = [recipe.algorithm, recipe.loss.beta] if recipe.offline else [sampling, scoring]
    blocks = (recipe.data, recipe.environment, recipe.user, recipe.judge, recipe.swe)
    settings: list[object] = [judging, recipe.eval.model_dump(exclude={"every"})]
    settings += [block.model_dump() for block in blocks if block]
    if recipe.reward.group:
        settings.append(recipe.reward.group)
    digest = xxhash.xxh3_64(json.dumps(settings).encode())
    for task in evaluation_tasks(recipe):
        digest.update(json.dumps(task.row).encode())
    return digest.hexdigest()


@asynccontextmanager
async def open_harness(recipe: Recipe, log: RunLog | None = None) -> AsyncIterator[Harness]:
    """Opens what measures this recipe's versions. With a log, it is that run's evaluator."""
    tasks = evaluation_tasks(recipe)
    if recipe.offline:
        from rollstream.producers.evaluation.by_loss import LossHarness  # needs torch

        harness = await LossHarness.start(recipe, tasks)
        if log and harness.notice:
            await log.report(ROLE, "notice", harness.notice)
        yield harness
    else:
        async with open_policy(recipe, log, ROLE) as policy:
            yield RewardHarness(recipe, tasks, policy)
