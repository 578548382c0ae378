"""Making a version, in the order that a crash at any point survives."""

import asyncio
import time
from collections.abc import Sequence
from statistics import fmean

from rollstream.algorithms.admission import lag_of
from rollstream.algorithms.advantages import updated_baseline
from rollstream.log.commits import Commit
from rollstream.log.retention import Janitor
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.events import Checkpoint, Metric, Rollback, TrainerState, Weights
from rollstream.schemas.recipe import Recipe
from rollstream.store.folders import checkpoint_folders, promoted_folders, weight_folders
from rollstream.trainer import crew as jobs
from rollstream.trainer.crew import Crew
from rollstream.trainer.queue import Queued
from rollstream.trainer.recovery import fault_in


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
        self.baseline = last.baseline if last else None
        self.rollbacks = last.rollbacks if last else 0

    async def step(self, batch: Sequence[Queued], state: TrainerState, *, checkpoint: bool) -> None:
        waited = time.monotonic() - self._idle_since
        samples = [queued.sample for queued in batch]
        lags = [max(0, lag_of(sample, self.version)) for sample in samples]
        lone = [each.trajectories[0].mean_return for each in samples if len(each.trajectories) == 1]
        self.baseline = updated_baseline(self.baseline, lone, self._recipe.advantage)
        metrics = await self._crew.order(jobs.step, samples, self._recipe, self.baseline) | {
            "lag_mean": fmean(lags),
            "lag_max": float(max(lags)),
            "rollouts": float(sum(len(sample.trajectories) for sample in samples)),
            "tokens": float(sum(sample.token_count for sample in samples)),
            "trained_reward": fmean(reward for sample in samples for reward in sample.rewards),
            "waited_seconds": waited,
        }
        version = self.version + 1
        due = checkpoint or version % self._recipe.train.checkpoint_every == 0
        event = await self.publish(version, batch, state, metrics, checkpoint=due)
        values = event.metrics | {"version": float(version)}
        await self._log.write(Topic.METRICS, Metric(role="trainer", name="step", values=values))

    async def roll_back(self, order: Rollback, count: int, state: TrainerState) -> None:
        """Commits a new version with an old one's bytes, which settles `count` rollbacks."""
        self.rollbacks = count
        files = promoted_folders(self._recipe.run.folder).locate(order.uri)
        if fault := await fault_in(files, order):
            message = f"cannot roll back to version {order.version}: {fault}"
        else:
            await self._crew.order(jobs.roll_back, files, order.checksum)
            version = self.version + 1
            await self.publish(version, [], state, {}, checkpoint=True, restores=order.version)
            # No step leads to this version, so a replay can only begin here.
            await self._janitor.replay_from(self.checkpoint)
            message = f"rolled back: version {version} is version {order.version} again"
        await self._log.report("trainer", "notice", message)

    async def publish(
        self,
        version: int,
        batch: Sequence[Queued],
        state: TrainerState,
        metrics: dict[str, float],
        *,
        checkpoint: bool,
        restores: int | None = None,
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
            baseline=self.baseline,
            restores=restores,
            rollbacks=self.rollbacks,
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
