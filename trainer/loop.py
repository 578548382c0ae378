"""The trainer: recovers, and then takes a batch and runs a step until the run is done."""

import asyncio
import secrets
from collections.abc import Sequence
from functools import partial

from rollstream.concurrency import GracefulStop
from rollstream.log.commits import fence, require_not_replaced
from rollstream.log.control import portable
from rollstream.log.history import History, run_files
from rollstream.log.repair import lost_versions
from rollstream.log.retention import Retention
from rollstream.log.run_log import RunLog
from rollstream.log.stripes import Stripes
from rollstream.log.topics import Topic
from rollstream.model.turns import take_turns
from rollstream.schemas.errors import RunFailed, WeightsUnreadable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Rollback, Stop, TrainerState
from rollstream.store.run_files import close_received_files
from rollstream.trainer.intake import Intake
from rollstream.trainer.learner import Learner
from rollstream.trainer.publisher import Publisher
from rollstream.trainer.ranks import own_device
from rollstream.trainer.recovery import go_on_after, recover, stored_folders
from rollstream.trainer.screening import Screening
from rollstream.trainer.step import run_step
from rollstream.trainer.worker_group import WorkerGroup


async def run_trainer(recipe: Recipe, log: RunLog, stop: GracefulStop | None = None) -> Stop:
    stop = stop or GracefulStop()
    async with (
        take_turns(recipe, own_device(recipe.model.device)) as turns,
        Stripes.open(log, recipe.train.ranks > 1) as stripes,
    ):
        workers = await WorkerGroup.start(recipe, turns, stripes)
        if workers.ranks.rank > 0:
            with stop.postponed():  # until rank 0 has saved, and exits
                try:
                    await workers.serve()
                finally:
                    close_received_files()
        return await _lead(recipe, log, workers, stop)


async def _lead(recipe: Recipe, log: RunLog, workers: WorkerGroup, stop: GracefulStop) -> Stop:
    """Rank 0's part: fences earlier trainers, recovers, and trains."""
    if notice := workers.learner.notice:
        await log.report("trainer", "notice", notice)
    files = await run_files(log, recipe)
    if not (await log.ends(Topic.WEIGHTS))[0]:
        await asyncio.to_thread(files.prepare)
    stored = await asyncio.to_thread(stored_folders, files)
    choices = recipe.choices
    if workers.ranks.device.type != "cpu":
        # Recovery uses a logged step's pass size, for the same bits. On a GPU that may not fit.
        choices = choices | {"train.micro_batch_tokens": recipe.train.micro_batch_tokens}
    async with fence(log) as commit:
        history = (await History.since_checkpoint(log, files)).with_choices(choices)
        offset = max(
            at for at, each in history.recipes.items() if portable(each) == portable(recipe)
        )
        retention = await Retention.open(log, recipe.kafka.keep_gb)
        publisher = Publisher(recipe, offset, log, files, workers, commit, retention, history.last)
        try:
            if lost := await lost_versions(log, publisher.version):
                await go_on_after(lost, history, workers, publisher)
                history = (await History.since_checkpoint(log, files)).with_choices(choices)
            exact = lost is not None or await recover(history, workers, stored)
            if recipe.offers_shares:
                where = log.cluster.bootstrap, secrets.token_hex(32)
                publisher.offer = await workers.execute(Learner.offer_shares, *where)
            with stop.postponed():
                async with publisher.running():
                    is_done = await _run_steps(recipe, history, workers, publisher, exact, stop)
                if not is_done:
                    await publisher.save_at_stop()
            if not is_done:
                await asyncio.Event().wait()  # the run is not over, so this returns no `Stop`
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


async def _run_steps(
    recipe: Recipe,
    history: History,
    workers: WorkerGroup,
    publisher: Publisher,
    exact: bool,
    stop: GracefulStop,
) -> bool:
    """Runs a step on each batch. False if a stop came before the last.

    `exact` is whether logged steps lead to the learner's state.
    """
    async with Intake.open(recipe, history, publisher, workers.vision) as intake:
        await history.log.report("trainer", "ready")
        control, steps = intake.control, recipe.train.steps
        # If a step fails on its batch, this finds and drops the groups at fault.
        screening = Screening(recipe, history.log, workers, publisher, intake)
        last_erasure = control.last_erasure
        # A broker that lost its tail may have lost rollbacks that were carried out.
        publisher.rollbacks = min(publisher.rollbacks, len(control.rollbacks))
        while publisher.version < steps:
            batch = await intake.next_batch(stop)
            state = intake.state()
            if intake.rollback_is_due:
                await _roll_back(control.rollbacks, state, history, workers, publisher)
                continue
            if not batch:
                return not stop.is_requested
            # An erasure may have taken a logged step's samples, so a checkpoint must replace them.
            exact &= last_erasure == control.last_erasure
            checkpoint = not exact or publisher.version + 1 == steps or intake.is_exhausted
            progress = intake.progress_before(batch)
            step = partial(
                run_step, recipe, workers, publisher, batch, state, progress, checkpoint=checkpoint
            )
            async with workers.turns.holding():  # or the version would wait for the next turn
                if await screening.attempt(batch, step):
                    exact, last_erasure = True, control.last_erasure
    return True


async def _roll_back(
    rollbacks: Sequence[Rollback],
    state: TrainerState,
    history: History,
    workers: WorkerGroup,
    publisher: Publisher,
) -> None:
    """Commits a new version with the bytes that the last rollback names, which settles them all."""
    wanted, count = rollbacks[-1], len(rollbacks)
    await publisher.settle()
    publisher.rollbacks = count
    try:
        async with publisher.repair.lock:
            await workers.execute_on(history.files, Learner.roll_back, wanted)
    except WeightsUnreadable as fault:
        message = f"cannot roll back to version {wanted.version}: {fault}"
    else:
        await publisher.publish_starting_point(publisher.version + 1, state, wanted.version)
        message = f"rolled back: version {publisher.version} is version {wanted.version} again"
    await history.log.report("trainer", "notice", message)
