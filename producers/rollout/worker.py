"""The rollout worker: runs each ticket's rollouts, and publishes each as soon as it ends."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, NoReturn

from rollstream.engines.follower import Follower
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.agents.workflow import AgentWorkflow
from rollstream.producers.environments.sandbox.sandbox import export_settings
from rollstream.producers.gateway.keys import admin_key
from rollstream.producers.inbox import Claim, Inbox
from rollstream.producers.jobs import Job
from rollstream.producers.offline.examples import Examples
from rollstream.producers.rewards.recipe_reward import reward_runner
from rollstream.producers.rollout.quarantine import Quarantine
from rollstream.producers.rollout.single_turn import SingleTurn
from rollstream.schemas.recipe import Recipe


async def run_worker(recipe: Recipe, log: RunLog) -> None:
    export_settings(recipe.sandbox)
    run = _run_offline if recipe.offline else _run_agents if recipe.agent else _run_built_in
    await run(recipe, log)


async def _run_offline(recipe: Recipe, log: RunLog) -> None:
    """The replies are in the data, so this worker has a tokenizer and no model."""
    examples = await asyncio.to_thread(Examples, recipe)
    turn = asyncio.Lock()

    async def publish(job: Job) -> None:
        async with turn:
            record = await asyncio.to_thread(examples.record, job)
        await log.write(Topic.TRAJECTORIES, record)

    await _serve_tickets(recipe, log, publish)


async def _run_agents(recipe: Recipe, log: RunLog) -> None:
    """The gateway has the model, and publishes what the agent does."""
    assert recipe.gateway is not None
    reward = reward_runner(recipe) if recipe.scores_replies else None
    async with AgentWorkflow.open(
        recipe, recipe.gateway.address, admin_key(recipe), reward
    ) as agent:
        await agent.gateway.wait_until_up()
        await _serve_tickets(recipe, log, agent.run)


async def _run_built_in(recipe: Recipe, log: RunLog) -> None:
    from rollstream.producers.rollout.single_turn import open_workflow

    async with (
        open_workflow(recipe, reward_runner(recipe), log) as workflow,
        Follower.open(log, recipe, files=recipe.rollout.engine_reads_files) as follower,
    ):
        await follower.load_newest(workflow.engine.load)
        worker = _BuiltInWorker(recipe, log, workflow, follower)
        async with asyncio.TaskGroup() as running:
            running.create_task(worker.follow_weights())
            running.create_task(_serve_tickets(recipe, log, worker.roll_out))


async def _serve_tickets(
    recipe: Recipe, log: RunLog, roll_out: Callable[[Job], Coroutine[Any, Any, object]]
) -> None:
    quarantine = Quarantine(recipe, log)

    async def fill(claim: Claim) -> None:
        t = claim.ticket
        whole = len(claim.slots) == t.group_size
        async with asyncio.TaskGroup() as rollouts:
            for slot in claim.slots:
                job = Job(t.task, t.group, t.group_size, slot, t.floor, t.min_version, whole)
                rollouts.create_task(roll_out(job))

    async def serve(claim: Claim) -> None:
        await quarantine.run(claim, partial(fill, claim))
        inbox.finish(claim)

    async with Inbox.open(log) as inbox, asyncio.TaskGroup() as running:
        await log.report("rollout", "ready")
        while True:
            for claim in await inbox.poll():
                running.create_task(serve(claim))


class _BuiltInWorker:
    def __init__(
        self, recipe: Recipe, log: RunLog, workflow: SingleTurn, follower: Follower
    ) -> None:
        self._recipe = recipe
        self._log = log
        self._workflow = workflow
        self._follower = follower
        self._loaded = asyncio.Condition()

    async def follow_weights(self) -> NoReturn:
        while True:
            await self._follower.wait_for_newer()
            await self._follower.load_newest(self._workflow.engine.load)
            async with self._loaded:
                self._loaded.notify_all()

    async def roll_out(self, job: Job) -> None:
        async with self._loaded:
            await self._loaded.wait_for(lambda: self._follower.loaded >= job.min_version)
        rollout = await self._workflow.run(job, self._recipe.rollout.deadline)
        await self._log.write(Topic.TRAJECTORIES, rollout.record)
