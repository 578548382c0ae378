"""The trainer: recovers, and then takes a batch and commits a step until the run is done."""

import asyncio
import math
import time

from rollstream.algorithms.admission import untrainable
from rollstream.algorithms.schedule import course_at
from rollstream.images.vision import Vision
from rollstream.log.commits import fence, require_not_replaced
from rollstream.log.control import portable
from rollstream.log.history import History, run_files
from rollstream.log.orders import Orders
from rollstream.log.reader import Reader
from rollstream.log.retention import Janitor
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.errors import BadRecord, RunFailed
from rollstream.schemas.events import Extent, Stop
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Sample
from rollstream.text.model_files import fetch_model, read_facts
from rollstream.trainer.crew import Crew
from rollstream.trainer.publisher import Publisher
from rollstream.trainer.queue import Queued, SampleQueue
from rollstream.trainer.recovery import recover, stored_folders

_POLL_SECONDS = 1.0


async def run_trainer(recipe: Recipe, log: RunLog) -> Stop:
    crew = await Crew.assemble(recipe)
    if not crew.leads:
        await crew.obey()
    if crew.notice:
        await log.report("trainer", "notice", crew.notice)
    files = await run_files(log, recipe)
    if not (await log.ends(Topic.WEIGHTS))[0]:
        await asyncio.to_thread(files.prepare)
    stored = await asyncio.to_thread(stored_folders, files)
    async with fence(log) as commit:
        history = await History.since_checkpoint(log, files)
        own = max(at for at, each in history.recipes.items() if portable(each) == portable(recipe))
        janitor = await Janitor.open(log, recipe.kafka.keep_gb)
        publisher = Publisher(recipe, own, log, files, crew, commit, janitor, history.last)
        try:
            exact = await recover(history, crew, stored)
            async with publisher.at_work():
                await _train(recipe, history, publisher, exact, crew.vision)
        except RunFailed:
            await require_not_replaced(log, publisher.version)
            raise
        finally:
            files.close()
    if not publisher.version:
        raise RunFailed(
            "every row was dropped, so nothing was trained: `rollstream tail RUN drops` says why. "
            "Once that is mended, start over with --fresh"
        )
    return Stop(outcome="done", message=f"trained to version {publisher.version}")


async def _train(
    recipe: Recipe, history: History, publisher: Publisher, exact: bool, vision: Vision | None
) -> None:
    log, state = history.log, history.last.trainer if history.last else None
    facts = read_facts(fetch_model(recipe.model.path))
    train = recipe.train

    def unfit(sample: Sample) -> BadRecord | None:
        return untrainable(sample, recipe) or (
            vision.misfit(sample.trajectories) if vision else None
        )

    queue = SampleQueue(facts, recipe.lag_limit, state, train.groups_per_step, unfit)
    starts = dict(enumerate(state.offsets)) if state else await log.starts(Topic.SAMPLES)
    async with log.reader(Topic.SAMPLES, starts) as samples, Orders.open(log) as orders:
        await log.report("trainer", "ready")
        last_erasure = orders.last_erasure
        while publisher.version < recipe.train.steps:
            batch = await _next_batch(recipe, log, samples, orders, queue, publisher)
            state = queue.state(samples.restart_offsets())
            if len(orders.rollbacks) > publisher.rollbacks:
                await publisher.roll_back(orders.rollbacks[-1], len(orders.rollbacks), state)
                continue
            if not batch:
                return
            # After an inexact recovery or an erasure, the log no longer leads to this state.
            exact &= last_erasure == orders.last_erasure
            extent = orders.extent
            is_last = publisher.version + 1 == train.steps
            is_last |= _data_has_ended(extent, queue) and not len(queue)
            closed = max(queue.closed_tickets - len(batch), 0)
            course = course_at(publisher.version, closed, train, extent)
            await publisher.step(batch, state, checkpoint=is_last or not exact, course=course)
            exact, last_erasure = True, orders.last_erasure


async def _next_batch(
    recipe: Recipe,
    log: RunLog,
    samples: Reader,
    orders: Orders,
    queue: SampleQueue,
    publisher: Publisher,
) -> list[Queued]:
    """Empty if a rollback comes first, or the end of the data."""
    size = recipe.train.groups_per_step
    # All the tickets that can be open fit, and a flood of outside groups stays on the log.
    enough = (recipe.staleness.run_ahead + 1) * size
    wait, empty_at = 0.0, time.monotonic()
    while True:
        await publisher.tidy()
        entries = await samples.poll(wait) if len(queue) < enough else []
        await orders.poll(0)
        drops = [drop for entry in entries if (drop := queue.offer(entry))]
        drops += queue.drop_erased(orders.erased) + queue.drop_stale(publisher.version)
        if drops:
            await publisher.settle()  # or a crash could take back the version that aged them
            await require_not_replaced(log, publisher.version)
        for drop in drops:
            await log.write(Topic.DROPS, drop)
        if len(orders.rollbacks) > publisher.rollbacks:
            return []
        if not len(queue):
            empty_at = time.monotonic()
        overdue = time.monotonic() - empty_at > (recipe.batch_wait or math.inf)
        extent = orders.extent
        if recipe.train.epochs and extent is None:  # the schedule needs the length of the run
            await orders.poll(_POLL_SECONDS)
            continue
        is_full = len(queue) >= size and not entries
        if is_full or (len(queue) and overdue) or _data_has_ended(extent, queue):
            return queue.take(size)
        wait = _POLL_SECONDS if len(queue) < size else 0.0


def _data_has_ended(extent: Extent | None, queue: SampleQueue) -> bool:
    return extent is not None and extent.remaining is not None and queue.has_had(extent.remaining)
