"""The trainer: recovers, and then takes a batch and commits a step until the run is done."""

import asyncio
from functools import partial

import torch

from rollstream.log.commits import fence, require_not_replaced
from rollstream.log.control import portable
from rollstream.log.history import History, run_files
from rollstream.log.repair import lost_versions
from rollstream.log.retention import Retention
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.model.turns import take_turns
from rollstream.schemas.errors import RunFailed
from rollstream.schemas.recipe import Choices, Recipe
from rollstream.schemas.records import Stop
from rollstream.trainer.intake import Intake
from rollstream.trainer.lost_versions import go_on_after
from rollstream.trainer.publisher import Publisher
from rollstream.trainer.ranks import own_device
from rollstream.trainer.recovery import recover, stored_folders
from rollstream.trainer.screening import Screening
from rollstream.trainer.worker_group import WorkerGroup


async def run_trainer(recipe: Recipe, log: RunLog) -> Stop:
    device = own_device(recipe.model.device)
    async with take_turns(recipe, device) as turns:
        crew = await WorkerGroup.assemble(recipe, turns)
        if not crew.leads:
            await crew.obey()
        return await _lead(recipe, log, crew, _for_logged_steps(recipe, device))


def _for_logged_steps(recipe: Recipe, device: torch.device) -> Choices:
    """A CPU repeats their passes, to get the same bits. On a GPU only today's are known to fit."""
    if device.type == "cpu":
        return recipe.choices
    return recipe.choices | {"train.micro_batch_tokens": recipe.train.micro_batch_tokens}


async def _lead(recipe: Recipe, log: RunLog, crew: WorkerGroup, choices: Choices) -> Stop:
    if crew.notice:
        await log.report("trainer", "notice", crew.notice)
    files = await run_files(log, recipe)
    if not (await log.ends(Topic.WEIGHTS))[0]:
        await asyncio.to_thread(files.prepare)
    stored = await asyncio.to_thread(stored_folders, files)
    async with fence(log) as commit:
        history = (await History.since_checkpoint(log, files)).with_choices(choices)
        own = max(at for at, each in history.recipes.items() if portable(each) == portable(recipe))
        janitor = await Retention.open(log, recipe.kafka.keep_gb)
        publisher = Publisher(recipe, own, log, files, crew, commit, janitor, history.last)
        try:
            if lost := await lost_versions(log, publisher.version):
                await go_on_after(lost, history, crew, publisher)
                history = (await History.since_checkpoint(log, files)).with_choices(choices)
            exact = lost is not None or await recover(history, crew, stored)
            async with publisher.at_work():
                await _train(recipe, history, publisher, exact, crew)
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
    recipe: Recipe, history: History, publisher: Publisher, exact: bool, crew: WorkerGroup
) -> None:
    async with Intake.open(recipe, history, publisher, crew.vision) as intake:
        await history.log.report("trainer", "ready")
        orders, steps = intake.orders, recipe.train.steps
        screening = Screening(recipe, history.log, crew, publisher, intake)
        last_erasure = orders.last_erasure
        # `control` may have lost some that were carried out.
        publisher.rollbacks = min(publisher.rollbacks, len(orders.rollbacks))
        while publisher.version < steps:
            batch = await intake.next_batch()
            state = intake.state()
            if intake.rollback_is_due:
                await publisher.roll_back(orders.rollbacks[-1], len(orders.rollbacks), state)
                continue
            if not batch:
                return
            # After an inexact recovery or an erasure, the log no longer leads to this state.
            exact &= last_erasure == orders.last_erasure
            is_last = publisher.version + 1 == steps or intake.is_exhausted
            course = intake.course_of(batch)
            step = partial(
                publisher.step, batch, state, checkpoint=is_last or not exact, course=course
            )
            async with crew.turns.holding():  # or the version would wait for the next turn
                if await screening.step(batch, step):
                    exact, last_erasure = True, orders.last_erasure
