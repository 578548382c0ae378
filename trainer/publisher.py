"""Making a version, in the order that a crash at any point survives.

A version is written, uploaded and committed while the next step runs. Only one is ever on its
way, so commits keep their order, and a crash loses no more than steps that were not committed.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from statistics import fmean

from rollstream.algorithms.admission import lag_of
from rollstream.algorithms.roles import role_means, updated_baselines
from rollstream.algorithms.schedule import lr_scale
from rollstream.log.commits import Commit
from rollstream.log.retention import Retention
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.model.thread import ModelThread
from rollstream.schemas.errors import RunFailed, WeightsUnreadable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import (
    Checkpoint,
    Metric,
    Progress,
    Rollback,
    TrainerState,
    VersionRange,
    Weights,
)
from rollstream.schemas.rollouts import Sample
from rollstream.store.checkpoints import write_place
from rollstream.store.run_files import RunFiles
from rollstream.trainer import jobs
from rollstream.trainer.passes import shortage_notices
from rollstream.trainer.queue import Queued
from rollstream.trainer.recovery import sound_copy
from rollstream.trainer.weight_repair import WeightRepair
from rollstream.trainer.worker_group import WorkerGroup


class Publisher:
    def __init__(
        self,
        recipe: Recipe,
        recipe_offset: int,
        log: RunLog,
        files: RunFiles,
        crew: WorkerGroup,
        commit: Commit,
        janitor: Retention,
        last: Weights | None,
    ) -> None:
        self._recipe = recipe
        self._recipe_offset = recipe_offset
        self._log = log
        self._crew = crew
        self._commit = commit
        self._janitor = janitor
        self._files = files
        self._mender = WeightRepair(log, files, last)
        self._writer = ModelThread("writer", recipe.run.work_timeout)
        self._delivery: asyncio.Task[None] | None = None
        self._idle_since = time.monotonic()
        self._told: set[str] = set()
        self.checkpoint = last.checkpoint if last else None
        self.version = last.version if last else 0
        """Of the learner's weights. It is the committed one after `settle`."""
        self.baseline = last.baseline if last else None
        self.rollbacks = last.rollbacks if last else 0
        self.lost = last.lost if last else None

    @asynccontextmanager
    async def at_work(self) -> AsyncIterator[None]:
        """A run that ends, even by a step that fails, ends with its last good version committed."""
        try:
            async with self._mender.listening():
                try:
                    yield
                except RunFailed:
                    await self.settle()
                    raise
                await self.settle()
        finally:
            if self._delivery:
                self._delivery.cancel()

    async def settle(self) -> None:
        """Waits for the version that is on its way."""
        if self._delivery:
            await self._delivery

    async def step(
        self,
        batch: Sequence[Queued],
        state: TrainerState,
        *,
        checkpoint: bool,
        course: Progress | None = None,
    ) -> None:
        waited, recipe = time.monotonic() - self._idle_since, self._recipe
        samples = [queued.sample for queued in batch]
        course = course or Progress(done=self.version, total=recipe.train.steps)
        share = lr_scale(course.done, course.total, recipe.train)
        metrics = {} if recipe.offline else self._weigh_up(samples)
        job = (samples, recipe, self.baseline, self.version, share)
        metrics |= await self._crew.order(jobs.step, *job) | {
            "rollouts": float(sum(len(sample.trajectories) for sample in samples)),
            "tokens": float(sum(sample.token_count for sample in samples)),
            "waited_seconds": waited,
            "lr": recipe.train.lr * share,
            "planned_steps": float(self.version + course.total - course.done),
        }
        for subject, notice in shortage_notices(metrics):
            if subject not in self._told:
                self._told.add(subject)
                await self._log.report("trainer", "notice", notice)
        version = self.version + 1
        due = checkpoint or version % self._recipe.train.checkpoint_every == 0
        await self.publish(
            version, batch, state, metrics, checkpoint=due, lr_scale=share, course=course
        )

    def _weigh_up(self, samples: list[Sample]) -> dict[str, float]:
        """Moves the baseline on, and returns what only sampled rollouts have."""
        groups = [sample.trajectories for sample in samples]
        self.baseline = updated_baselines(self.baseline, groups, self._recipe)
        means = role_means(each for group in groups for each in group)
        lags = [max(0, lag_of(sample, self.version)) for sample in samples]
        return {
            "lag_mean": fmean(lags),
            "lag_max": float(max(lags)),
            "trained_reward": fmean(reward for sample in samples for reward in sample.rewards),
            **{f"trained_reward/role/{role}": mean for role, mean in means.items()},
        }

    async def roll_back(self, order: Rollback, count: int, state: TrainerState) -> None:
        """Commits a new version with an old one's bytes, which settles `count` rollbacks."""
        await self.settle()
        self.rollbacks = count
        try:
            async with self._mender.paused():
                folder = await sound_copy(self._files, order)
                await self._crew.order(jobs.roll_back, folder, order.checksum)
        except WeightsUnreadable as fault:
            message = f"cannot roll back to version {order.version}: {fault}"
        else:
            version = self.version + 1
            await self.publish(version, [], state, {}, checkpoint=True, restores=order.version)
            await self.settle()
            # No step leads to this version, so a replay can only begin here.
            await self._janitor.replay_from(self.checkpoint)
            message = f"rolled back: version {version} is version {order.version} again"
        await self._log.report("trainer", "notice", message)

    async def publish_after(self, lost: VersionRange, state: TrainerState) -> None:
        """Commits the learner's weights under the first number that was never used."""
        self.lost = [*(self.lost or ()), lost]
        await self.publish(lost.last + 1, [], state, {}, checkpoint=True)
        await self.settle()
        await self._janitor.replay_from(self.checkpoint)

    async def publish(
        self,
        version: int,
        batch: Sequence[Queued],
        state: TrainerState,
        metrics: dict[str, float],
        *,
        checkpoint: bool,
        restores: int | None = None,
        lr_scale: float = 1.0,
        course: Progress | None = None,
    ) -> None:
        """Writes any checkpoint, and starts the version's delivery."""
        await self.settle()
        files = self._files
        uri = files.weights.new_uri(version)
        newest = await self._save_checkpoint(version, state) if checkpoint else self.checkpoint
        write = await self._crew.order(jobs.prepare_to_publish, files.draft(uri), files.shard_bytes)
        now = time.monotonic()
        event = Weights(
            version=version,
            uri=uri,
            checksum="",  # known once the files are written
            groups=[queued.sample.group for queued in batch],
            spans=[queued.span for queued in batch],
            checkpoint=newest,
            recipe_offset=self._recipe_offset,
            trainer=state,
            metrics=metrics | {"seconds": now - self._idle_since},
            baseline=self.baseline,
            restores=restores,
            rollbacks=self.rollbacks,
            lr_share=lr_scale,
            course=course,
            lost=self.lost,
        )
        self._idle_since = now
        self._delivery = asyncio.create_task(self._deliver(event, write))
        self.version = version

    async def tidy(self) -> None:
        """Also raises what a delivery has failed with, so that no wait for a batch hides it."""
        if self._delivery is None or self._delivery.done():
            await self.settle()
            await self._janitor.tidy_if_due(self.version, self.checkpoint)

    async def _deliver(self, event: Weights, write: Callable[[], str]) -> None:
        """Stores the weights, stores a checkpoint, commits, and only then deletes old files."""
        try:
            event = event.model_copy(update={"checksum": await self._writer.run(write)})
        except RunFailed:
            self.version = event.version - 1  # or a successor's commit would pass for our own
            raise
        async with self._mender.paused():
            metrics = event.metrics | await asyncio.to_thread(self._files.send_version, event)
            if event.checkpoint and event.checkpoint != self.checkpoint:
                await asyncio.to_thread(self._files.send_checkpoint, event.checkpoint)
            event = event.model_copy(update={"metrics": metrics, "time": time.time()})
            await self._commit(event)
            self.version, self.checkpoint = event.version, event.checkpoint
            self._mender.newest = event
            await asyncio.to_thread(self._delete_old_files)
        refusals = [*self._files.weights.refusals, *self._files.checkpoints.refusals]
        if refusals and "deleting" not in self._told:
            self._told.add("deleting")
            await self._log.report("trainer", "notice", f"old files pile up: {refusals[0]}")
        if event.groups:
            values = event.metrics | {"version": float(event.version)}
            await self._log.write(Topic.METRICS, Metric(role="trainer", name="step", values=values))
        # A busy trainer always has a delivery under way, so `tidy` would never get to it.
        await self._janitor.tidy_if_due(self.version, self.checkpoint)

    async def _save_checkpoint(self, version: int, state: TrainerState) -> Checkpoint:
        uri = self._files.checkpoints.new_uri(version)
        await self._crew.order(jobs.save_checkpoint, self._files.draft(uri))
        write_place(self._files.draft(uri), state)
        return Checkpoint(version=version, uri=uri)

    def _delete_old_files(self) -> None:
        """A follower that finds its version gone takes a newer one."""
        self._files.release()
        self._files.delete_versions_below(self.version - self._recipe.train.keep_versions + 1)
        if self.checkpoint:
            for_replay = [checkpoint.uri for checkpoint in self._janitor.checkpoints]
            self._files.checkpoints.delete_below(self.checkpoint.version, for_replay)
