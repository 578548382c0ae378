"""Making a version, in the order that a crash at any point survives."""

import asyncio
import time
from collections.abc import Sequence
from statistics import fmean

from rollstream.algorithms.admission import lag_of
from rollstream.log.commits import Commit
from rollstream.log.retention import Janitor
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.events import Checkpoint, Metric, TrainerState, Weights
from rollstream.schemas.recipe import Recipe
from rollstream.store.folders import checkpoint_folders, weight_folders
from rollstream.trainer import crew as jobs
from rollstream.trainer.crew import Crew
from rollstream.trainer.queue import Queued


class Publisher:
    def __init__(
        self,
        recipe: Recipe,
        recipe_offset: int,
        log: RunLog,
        crew: Crew,
        commit: Commit,
        janitor: Janitor,
        last: Weights | None,
    ) -> None:
        self._recipe = recipe
        self._recipe_offset = recipe_offset
        self._log = log
        self._crew = crew
        self._commit = commit
        self._janitor = janitor
        self._weight_folders = weight_folders(recipe.run.folder)
        self._checkpoint_folders = checkpoint_folders(recipe.run.folder)
        self._idle_since = time.monotonic()
        self.checkpoint = last.checkpoint if last else None
        self.version = last.version if last else 0

    async def step(self, batch: Sequence[Queued], state: TrainerState, *, checkpoint: bool) -> None:
        waited = time.monotonic() - self._idle_since
        samples = [queued.sample for queued in batch]
        lags = [max(0, lag_of(sample, self.version)) for sample in samples]
        metrics = await self._crew.order(jobs.step, samples, self._recipe) | {
            "lag_mean": fmean(lags),
            "lag_max": float(max(lags)),
            "rollouts": float(sum(len(sample.trajectories) for sample in samples)),
            "tokens": float(sum(sample.token_count for sample in samples)),
            "waited_seconds": waited,
        }
        version = self.version + 1
        due = checkpoint or version % self._recipe.train.checkpoint_every == 0
        event = await self.publish(version, batch, state, metrics, checkpoint=due)
        values = event.metrics | {"version": float(version)}
        await self._log.write(Topic.METRICS, Metric(role="trainer", name="step", values=values))

    async def publish(
        self,
        version: int,
        batch: Sequence[Queued],
        state: TrainerState,
        metrics: dict[str, float],
        *,
        checkpoint: bool,
    ) -> Weights:
        """Stores the weights, stores a checkpoint, commits, and only then deletes old files."""
        folder = self._weight_folders.new(version)
        checksum = await self._crew.order(jobs.publish, folder)
        newest = await self._save_checkpoint(version) if checkpoint else self.checkpoint
        now = time.monotonic()
        event = Weights(
            version=version,
            uri=str(folder),
            checksum=checksum,
            groups=[queued.sample.group for queued in batch],
            spans=[queued.span for queued in batch],
            checkpoint=newest,
            recipe_offset=self._recipe_offset,
            trainer=state,
            metrics=metrics | {"seconds": now - self._idle_since},
        )
        await self._commit(event)
        self.version, self.checkpoint, self._idle_since = version, newest, now
        await asyncio.to_thread(self._delete_old_files)
        return event

    async def tidy(self) -> None:
        await self._janitor.tidy_if_due(self.version, self.checkpoint)

    async def _save_checkpoint(self, version: int) -> Checkpoint:
        folder = self._checkpoint_folders.new(version)
        await self._crew.order(jobs.save_checkpoint, folder)
        return Checkpoint(version=version, uri=str(folder))

    def _delete_old_files(self) -> None:
        """A follower that finds its version gone takes a newer one."""
        self._weight_folders.delete_below(self.version - self._recipe.train.keep_versions + 1)
        if self.checkpoint:
            for_replay = [checkpoint.uri for checkpoint in self._janitor.checkpoints]
            self._checkpoint_folders.delete_below(self.checkpoint.version, for_replay)
