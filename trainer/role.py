"""The trainer: takes a batch, steps, stores the weights, and commits them with one event."""

import asyncio
import time
from statistics import fmean

from rollstream.algorithms.admission import lag_of
from rollstream.log.commits import Commit, fence
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.events import Checkpoint, Metric, Stop, Weights
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Sample
from rollstream.store.folders import checkpoint_folders, weight_folders
from rollstream.text.model_files import fetch_model, read_facts
from rollstream.trainer import crew as jobs
from rollstream.trainer.crew import Crew
from rollstream.trainer.queue import Queued, SampleQueue
from rollstream.trainer.recovery import recover

_POLL_SECONDS = 1.0


async def run_trainer(recipe: Recipe, log: RunLog) -> Stop:
    crew = await Crew.assemble(recipe)
    if not crew.leads:
        await crew.obey()
    if crew.notice:
        await log.report("trainer", "notice", crew.notice)
    async with fence(log) as commit:
        last = await recover(log, crew, recipe.run.folder)
        starts = dict(enumerate(last.trainer.offsets)) if last else await log.starts(Topic.SAMPLES)
        async with log.reader(Topic.SAMPLES, starts) as samples:
            await log.report("trainer", "ready")
            trainer = _Trainer(recipe, log, crew, commit, samples, last)
            while trainer.version < recipe.train.steps:
                await trainer.step()
    return Stop(outcome="done", message=f"trained to version {trainer.version}")


class _Trainer:
    def __init__(
        self,
        recipe: Recipe,
        log: RunLog,
        crew: Crew,
        commit: Commit,
        samples: Reader,
        last: Weights | None,
    ) -> None:
        self._recipe = recipe
        self._log = log
        self._crew = crew
        self._commit = commit
        self._samples = samples
        self._weight_folders = weight_folders(recipe.run.folder)
        self._checkpoint_folders = checkpoint_folders(recipe.run.folder)
        facts = read_facts(fetch_model(recipe.model.path))
        self._queue = SampleQueue(facts, recipe.staleness.lag_limit, last.trainer if last else None)
        self._checkpoint = last.checkpoint if last else None
        self.version = last.version if last else 0

    async def step(self) -> None:
        began = time.monotonic()
        batch = await self._next_batch()
        waited = time.monotonic() - began

        samples = [queued.sample for queued in batch]
        metrics = await self._crew.order(jobs.step, samples) | _describe(samples, self.version)
        version = self.version + 1
        folder = self._weight_folders.new(version)
        checksum = await self._crew.order(jobs.publish, folder)
        await self._checkpoint_if_due(version)
        metrics |= {"seconds": time.monotonic() - began, "waited_seconds": waited}
        await self._commit(
            Weights(
                version=version,
                uri=str(folder),
                checksum=checksum,
                groups=[sample.group for sample in samples],
                spans=[queued.span for queued in batch],
                checkpoint=self._checkpoint,
                trainer=self._queue.state(self._samples.restart_offsets()),
                metrics=metrics,
            )
        )
        self.version = version

        values = metrics | {"version": float(version)}
        await self._log.write(Topic.METRICS, Metric(role="trainer", name="step", values=values))
        await asyncio.to_thread(self._delete_old_files)

    async def _next_batch(self) -> list[Queued]:
        size = self._recipe.train.groups_per_step
        # All the tickets that can be open fit, and a flood of outside groups stays on the log.
        enough = (self._recipe.staleness.run_ahead + 1) * size
        wait = 0.0
        while True:
            entries = await self._samples.poll(wait) if len(self._queue) < enough else []
            drops = [drop for entry in entries if (drop := self._queue.offer(entry))]
            for drop in drops + self._queue.drop_stale(self.version):
                await self._log.write(Topic.DROPS, drop)
            if len(self._queue) >= size and not entries:
                return self._queue.take(size)
            wait = _POLL_SECONDS if len(self._queue) < size else 0.0

    async def _checkpoint_if_due(self, version: int) -> None:
        settings = self._recipe.train
        if version % settings.checkpoint_every == 0 or version == settings.steps:
            folder = self._checkpoint_folders.new(version)
            await self._crew.order(jobs.save_checkpoint, folder)
            self._checkpoint = Checkpoint(version=version, uri=str(folder))

    def _delete_old_files(self) -> None:
        """Only after the commit, so that a whole checkpoint and version exist at every moment."""
        self._weight_folders.delete_below(self.version - self._recipe.train.keep_versions + 1)
        if self._checkpoint:
            self._checkpoint_folders.delete_below(self._checkpoint.version)


def _describe(samples: list[Sample], version: int) -> dict[str, float]:
    lags = [lag_of(sample, version) for sample in samples]
    return {
        "lag_mean": fmean(lags),
        "lag_max": float(max(lags)),
        "rollouts": float(sum(len(sample.trajectories) for sample in samples)),
        "tokens": float(sum(sample.token_count for sample in samples)),
    }
