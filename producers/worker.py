"""The rollout worker: runs each ticket's rollouts, and publishes each as soon as it ends."""

import asyncio

from rollstream.engines.follower import Follower
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.inbox import Claim, Inbox
from rollstream.producers.rewards.pool import RewardPool
from rollstream.producers.setup import open_workflow
from rollstream.producers.workflow import Job, SingleTurn
from rollstream.schemas.recipe import Recipe
from rollstream.store.folders import weight_folders


async def run_worker(recipe: Recipe, log: RunLog) -> None:
    async with open_workflow(recipe, RewardPool(recipe.reward)) as (workflow, notice):
        if notice:
            await log.report("rollout", "notice", notice)
        await serve_tickets(recipe, log, workflow)


async def serve_tickets(recipe: Recipe, log: RunLog, workflow: SingleTurn) -> None:
    async with Follower.open(log, weight_folders(recipe.run.folder)) as follower:
        await follower.load_newest(workflow.engine.load)
        async with Inbox.open(log) as inbox, asyncio.TaskGroup() as running:
            worker = _Worker(recipe, log, workflow, follower, inbox)
            running.create_task(worker.follow_weights())
            await log.report("rollout", "ready")
            while True:
                for claim in await inbox.poll():
                    running.create_task(worker.serve(claim))


class _Worker:
    def __init__(
        self, recipe: Recipe, log: RunLog, workflow: SingleTurn, follower: Follower, inbox: Inbox
    ) -> None:
        self._recipe = recipe
        self._log = log
        self._workflow = workflow
        self._follower = follower
        self._inbox = inbox
        self._loaded = asyncio.Condition()

    async def follow_weights(self) -> None:
        while True:
            await self._follower.wait_for_newer()
            await self._follower.load_newest(self._workflow.engine.load)
            async with self._loaded:
                self._loaded.notify_all()

    async def serve(self, claim: Claim) -> None:
        ticket = claim.ticket
        async with self._loaded:
            await self._loaded.wait_for(lambda: self._follower.loaded >= ticket.min_version)
        async with asyncio.TaskGroup() as rollouts:
            for slot in claim.slots:
                job = Job(ticket.task, ticket.group, ticket.group_size, slot, ticket.floor)
                rollouts.create_task(self._roll_out(job))
        self._inbox.finish(claim)

    async def _roll_out(self, job: Job) -> None:
        rollout = await self._workflow.run(job, self._recipe.rollout.deadline)
        await self._log.write(Topic.TRAJECTORIES, rollout.record)
