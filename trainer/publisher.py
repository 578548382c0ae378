"""Storing and committing each version, in an order that survives a crash at any point.

While the next step runs, each rank writes and uploads its share (saving.py), and then rank 0
commits. Only one version is ever on its way, so commits keep their order, and a crash loses no
more than steps that were not committed.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from typing import NoReturn

from rollstream.concurrency import background_tasks
from rollstream.engines.follower import UNREADABLE
from rollstream.log.commits import Commit, require_not_replaced
from rollstream.log.control import logged_recipes
from rollstream.log.history import version_of
from rollstream.log.retention import Retention
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.model.thread import ModelThread
from rollstream.monitor.steps import report_missing_steps, report_step
from rollstream.schemas.errors import RollstreamError, RunFailed
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import (
    Checkpoint,
    Metric,
    Offer,
    Progress,
    SavedCheckpoint,
    StoredVersion,
    TrainerState,
    Weights,
)
from rollstream.store.run_files import RunFiles
from rollstream.trainer.learner import Learner
from rollstream.trainer.queue import Queued
from rollstream.trainer.saving import Storing
from rollstream.trainer.worker_group import WorkerGroup

# Every follower reports a fault, and does so again until it sees the repair.
_QUIET_SECONDS = 30


class Publisher:
    """Its public attributes are what each `weights` event hands on to the next."""

    def __init__(
        self,
        recipe: Recipe,
        recipe_offset: int,
        log: RunLog,
        files: RunFiles,
        workers: WorkerGroup,
        commit: Commit,
        retention: Retention,
        last: Weights | None,
    ) -> None:
        self._recipe = recipe
        self._recipe_offset = recipe_offset
        self._log = log
        self._workers = workers
        self._commit = commit
        self._retention = retention
        self._files = files
        self.repair = WeightRepair(log, files, workers, last)
        self._writer = ModelThread("writer", recipe.run.work_timeout)
        self._delivery: asyncio.Task[None] | None = None
        self._published_at = time.monotonic()
        self._told: set[str] = set()
        self._kept: list[str] | None = None
        """The URIs of the versions that `train.keep_every` keeps."""
        self.checkpoint = last.checkpoint if last else None
        self.version = last.version if last else 0
        """Of the learner's weights. It is the committed one after `settle`."""
        self.baseline = last.baseline if last else None
        self.rollbacks = last.rollbacks if last else 0
        self.lost = last.lost if last else None
        self.offer: Offer | None = None

    @property
    def seconds_since_last(self) -> float:
        return time.monotonic() - self._published_at

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Surrounds the steps. Even if one fails, the last good version ends up committed."""
        in_store = self._files.in_store
        await report_missing_steps(self._log)
        try:
            async with background_tasks(self.repair.listen) if in_store else nullcontext():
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

    async def publish(
        self,
        version: int,
        state: TrainerState,
        *,
        checkpoint: bool,
        batch: Sequence[Queued] = (),
        metrics: dict[str, float] | None = None,
        lr_scale: float = 1.0,
        progress: Progress | None = None,
        restores: int | None = None,
    ) -> None:
        """Starts to deliver the learner's weights as `version`, and any checkpoint with them."""
        await self.settle()
        files = self._files
        uri = files.weights.new_uri(version)
        new = self._new_checkpoint(version) if checkpoint else None
        draft = StoredVersion(type="weights", version=version, uri=uri, checksum="")
        storing = await self._workers.execute(
            Learner.begin_storing, files, draft, new, state if new else None
        )
        event = Weights(
            version=version,
            uri=uri,
            checksum="",  # known once the files are written
            groups=[queued.sample.group for queued in batch],
            rewards=[queued.sample.mean_reward for queued in batch],
            spans=[queued.span for queued in batch],
            checkpoint=new or self.checkpoint,
            recipe_offset=self._recipe_offset,
            trainer=state,
            metrics=(metrics or {}) | {"seconds": self.seconds_since_last},
            baseline=self.baseline,
            restores=restores,
            rollbacks=self.rollbacks,
            lr_share=lr_scale,
            course=progress,
            lost=self.lost,
            offer=self.offer,
        )
        self._published_at = time.monotonic()
        self._delivery = asyncio.create_task(self._deliver(event, storing))
        self.version = version

    async def publish_starting_point(
        self, version: int, state: TrainerState, restores: int | None = None
    ) -> None:
        """Commits weights that no step leads to, with a checkpoint at which a replay must begin."""
        await self.publish(version, state, checkpoint=True, restores=restores)
        await self.settle()
        await self._retention.replay_from(self.checkpoint)

    async def save_at_stop(self) -> None:
        """Saves a checkpoint of the committed version, so that a resume trains no step again."""
        await self.settle()
        event, files = self.repair.newest, self._files
        if event is None or version_of(self.checkpoint) == event.version:
            return
        await require_not_replaced(self._log, event.version)
        checkpoint = self._new_checkpoint(event.version)
        try:
            storing = await self._workers.execute(
                Learner.begin_storing, files, None, checkpoint, event.trainer
            )
            await self._writer.run(storing.written)
            await asyncio.to_thread(storing.durable)
        except RollstreamError as error:  # the run has not failed for that
            await asyncio.to_thread(files.checkpoints.delete, checkpoint.uri)
            notice = f"saved no checkpoint, so a resume trains the last steps again: {error}"
        else:
            saved = SavedCheckpoint(checkpoint=checkpoint, weights=event.uri)
            await self._log.write(Topic.CONTROL, saved)
            self.checkpoint = checkpoint
            await asyncio.to_thread(self._delete_old_checkpoints)
            notice = f"saved a checkpoint of version {event.version}"
        await self._log.report("trainer", "notice", notice)

    async def notify_once(self, subject: str, notice: str) -> None:
        if subject not in self._told:
            self._told.add(subject)
            await self._log.report("trainer", "notice", notice)

    async def trim(self) -> None:
        """Lets retention work while no version is on its way, and raises a delivery's failure."""
        if self._delivery is None or self._delivery.done():
            await self.settle()
            await self._retention.trim_if_due(self.version, self.checkpoint)

    async def _deliver(self, event: Weights, storing: Storing) -> None:
        """Stores the weights, stores a checkpoint, commits, and only then deletes old files."""
        try:
            checksum = await self._writer.run(storing.written)
            sent = await asyncio.to_thread(storing.durable)
        except RunFailed:
            self.version = event.version - 1  # or a successor's commit would pass for our own
            raise
        async with self.repair.lock:
            known = {"checksum": checksum, "metrics": event.metrics | sent, "time": time.time()}
            event = event.model_copy(update=known)
            await self._commit(event)
            self.version, self.checkpoint = event.version, event.checkpoint
            self.repair.newest = event
            await asyncio.to_thread(self._delete_old_files, await self._kept_with(event))
        refusals = [*self._files.weights.refusals, *self._files.checkpoints.refusals]
        if refusals:
            await self.notify_once("deleting", f"old files pile up: {refusals[0]}")
        if event.groups:
            await report_step(self._log, event)
        # A busy trainer always has a delivery under way, so `trim` would never get to it.
        await self._retention.trim_if_due(self.version, self.checkpoint)

    def _new_checkpoint(self, version: int) -> Checkpoint:
        return Checkpoint(version=version, uri=self._files.checkpoints.new_uri(version))

    async def _kept_with(self, event: Weights) -> list[str]:
        """The versions to keep for good, by this recipe's `train.keep_every` or an earlier one."""
        if self._kept is None:
            recipes = (await logged_recipes(self._log)).values()
            intervals = {every for each in recipes if (every := each.train.keep_every)}
            self._kept = await asyncio.to_thread(self._files.whole_multiples, intervals)
        if (every := self._recipe.train.keep_every) and event.version % every == 0:
            self._kept.append(event.uri)
        return self._kept

    def _delete_old_files(self, kept: Sequence[str]) -> None:
        """Keeps those versions, and what recovery and replay need.

        A follower whose version is gone takes a newer one.
        """
        oldest = self.version - self._recipe.train.keep_versions + 1
        self._files.delete_versions_below(oldest, kept)
        self._delete_old_checkpoints()

    def _delete_old_checkpoints(self) -> None:
        if self.checkpoint:
            for_replay = [checkpoint.uri for checkpoint in self._retention.checkpoints]
            self._files.checkpoints.delete_below(self.checkpoint.version, for_replay)


class WeightRepair:
    """Stores the newest version whole again, when a follower reports that it cannot read it.

    Waiting for the next snapshot would not do: the next batch may need that very version.
    """

    def __init__(
        self, log: RunLog, files: RunFiles, workers: WorkerGroup, newest: Weights | None
    ) -> None:
        self._log = log
        self._files = files
        self._workers = workers
        self.lock = asyncio.Lock()
        """Held by a repair, and by whatever must not run beside one: a commit, or a rollback."""
        self._quiet_until = 0.0
        self._repaired = ""
        self.newest = newest

    async def listen(self) -> NoReturn:
        ends = await self._log.ends(Topic.METRICS)
        async with self._log.reader(Topic.METRICS, ends, skip_deleted=True) as reader:
            while True:
                for metric in only(Metric, await reader.poll(1.0)):
                    if metric.name == UNREADABLE:
                        await self._repair(metric.message)

    async def _repair(self, fault: str) -> None:
        async with self.lock:
            event = self.newest
            if not event or (event.uri == self._repaired and time.monotonic() < self._quiet_until):
                return
            repaired = await self._workers.begin_repair(self._files, event)
            if await asyncio.to_thread(repaired):
                self._repaired, self._quiet_until = event.uri, time.monotonic() + _QUIET_SECONDS
                message = f"{fault}: stored version {event.version} whole again"
                await self._log.report("trainer", "notice", message)
