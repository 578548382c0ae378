"""Reading `samples` and `control` until there is a batch to train on."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Self

from rollstream.algorithms.admission import untrainable
from rollstream.algorithms.schedule import progress_at
from rollstream.concurrency import GracefulStop
from rollstream.images.vision import Vision
from rollstream.log.commits import require_not_replaced
from rollstream.log.control import ControlState
from rollstream.log.history import History
from rollstream.log.parts import Entry
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.errors import BadRecord, RecordsGone
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import LOST, Progress, Span, TrainerState, VersionRange
from rollstream.schemas.rollouts import Sample
from rollstream.text.model_files import fetch_model, read_facts
from rollstream.trainer.outline import SampleOutline
from rollstream.trainer.publisher import Publisher
from rollstream.trainer.queue import Queued, SampleQueue
from rollstream.trainer.reading import DividedReader, read_logged
from rollstream.trainer.worker_group import WorkerGroup

_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Intake:
    _recipe: Recipe
    _log: RunLog
    _samples: Reader | DividedReader
    control: ControlState
    _queue: SampleQueue
    _publisher: Publisher

    @classmethod
    @asynccontextmanager
    async def open(
        cls, recipe: Recipe, history: History, publisher: Publisher, vision: Vision | None
    ) -> AsyncIterator[Self]:
        """Goes on where the last committed step left off."""

        def unfit(sample: Sample | SampleOutline) -> BadRecord | None:
            if isinstance(sample, SampleOutline):  # the rank that read it has checked the rest
                return _sampled_by_lost(sample, publisher.lost)
            fault = untrainable(sample, recipe) or _sampled_by_lost(sample, publisher.lost)
            return fault or (vision.misfit(sample.trajectories) if vision else None)

        log, state = history.log, history.last.trainer if history.last else None
        facts = read_facts(fetch_model(recipe.model.path))
        queue = SampleQueue(facts, recipe.lag_limit, state, recipe.train.groups_per_step, unfit)
        starts = dict(enumerate(state.offsets)) if state else await log.starts(Topic.SAMPLES)
        workers = publisher._workers
        async with AsyncExitStack() as stack:
            samples: Reader | DividedReader
            if workers.reader:
                samples = DividedReader(
                    recipe, facts, log, starts, workers.read, lambda: queue.spans
                )
            else:
                samples = await stack.enter_async_context(log.reader(Topic.SAMPLES, starts))
            control = await stack.enter_async_context(ControlState.open(log))
            yield cls(recipe, log, samples, control, queue, publisher)

    @property
    def rollback_is_due(self) -> bool:
        return len(self.control.rollbacks) > self._publisher.rollbacks

    @property
    def is_exhausted(self) -> bool:
        return self._data_has_ended() and not len(self._queue)

    def state(self) -> TrainerState:
        return self._queue.state(self._samples.restart_offsets())

    def progress_before(self, batch: list[Queued]) -> Progress:
        """How far the run was before this batch, which has just been taken."""
        closed = max(self._queue.closed_tickets - len(batch), 0)
        return progress_at(self._publisher.version, closed, self._recipe.train, self.control.extent)

    async def next_batch(self, stop: GracefulStop) -> list[Queued]:
        """Waits for a batch. It is empty if a rollback comes first, a stop, or the data's end."""
        recipe, queue, size = self._recipe, self._queue, self._recipe.train.groups_per_step
        # All the tickets that can be open fit, and a flood of outside groups stays on the log.
        enough = (recipe.staleness.most_ahead + 1) * size
        wait, empty_at = 0.0, time.monotonic()
        while not stop.is_requested:
            await self._publisher.trim()
            entries = await self._samples.poll(wait) if len(queue) < enough else []
            await self.control.poll(0)
            await self._queue_or_drop(entries)
            if self.rollback_is_due:
                return []
            if not len(queue):
                empty_at = time.monotonic()
            if recipe.train.epochs and self.control.extent is None:
                await self.control.poll(_POLL_SECONDS)  # the schedule needs the length of the run
                continue
            overdue = time.monotonic() - empty_at > (recipe.batch_wait or math.inf)
            is_full = len(queue) >= size and not entries
            if is_full or (len(queue) and overdue) or self._data_has_ended():
                return queue.take(size)
            wait = _POLL_SECONDS if len(queue) < size else 0.0
        return []

    def put_back(self, batch: list[Queued]) -> None:
        self._queue.put_back(batch)

    async def _queue_or_drop(self, entries: Sequence[Entry | Queued]) -> None:
        """Queues new samples, and drops those that are unfit, erased or stale, waiting ones too."""
        queue, publisher = self._queue, self._publisher
        drops = [drop for entry in entries if (drop := queue.offer(entry))]
        drops += queue.drop_erased(self.control.erased) + queue.drop_stale(publisher.version)
        if drops:
            await publisher.settle()  # or a crash could take back the version that aged them
            await require_not_replaced(self._log, publisher.version)
        for drop in drops:
            await self._log.write(Topic.DROPS, drop)

    def _data_has_ended(self) -> bool:
        remaining = self.control.extent.remaining if self.control.extent else None
        return remaining is not None and self._queue.has_had(remaining)


async def logged_samples(
    log: RunLog, workers: WorkerGroup, recipe: Recipe, spans: Sequence[Span]
) -> Sequence[Sample | SampleOutline]:
    """The batch of a step that is to be trained again. Raises RecordsGone if it cannot be."""
    if workers.reader:
        return await read_logged(recipe, spans, workers.reader.shares, workers.read)
    samples = await log.fetch(Topic.SAMPLES, Sample, spans)
    rollouts = [each for sample in samples for each in sample.trajectories]
    if workers.vision and (fault := await asyncio.to_thread(workers.vision.misfit, rollouts)):
        raise RecordsGone(str(fault))
    return [e.sample for e in await workers.hand_out(recipe, list(map(Queued, samples, spans)))]


def _sampled_by_lost(
    sample: Sample | SampleOutline, lost: list[VersionRange] | None
) -> BadRecord | None:
    for versions in lost or ():
        if any(version in versions for version in sample.versions):
            return BadRecord(LOST, f"the log has lost {versions}, by which it was sampled")
    return None
