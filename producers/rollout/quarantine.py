"""Finding the task that ends a worker, among all those that the worker runs side by side."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from rollstream.log.attempts import Attempts, may_be_item_fault
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.inbox import Claim
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Failure

# Running alone is slow, and deadlines pass meanwhile, so a chance kill or two must not lead to it.
SUSPECT_AFTER = 3


class Quarantine:
    def __init__(self, recipe: Recipe, log: RunLog) -> None:
        self._log = log
        self._attempts = Attempts(recipe, log, "rollout")
        self._entrance = asyncio.Lock()
        self._running = 0
        self._idle = asyncio.Event()
        self._idle.set()

    async def run(self, claim: Claim, roll_out: Callable[[], Awaitable[None]]) -> None:
        """A ticket that workers keep dying with runs alone. If that ends them too, it fails."""
        ticket = claim.ticket
        if not claim.slots:
            return
        name = f"the task {ticket.task.source} ({ticket.group})"
        if fault := await self._attempts.verdict(ticket.group, name):
            place = ticket.model_dump(include={"group", "floor", "group_size"})
            for slot in claim.slots:
                rollout = f"{ticket.group}-{slot}-{fault.reason}"
                failure = Failure(
                    **place, slot=slot, rollout=rollout, reason=fault.reason, detail=str(fault)
                )
                await self._log.write(Topic.TRAJECTORIES, failure)
            return
        alone = self._attempts.failures(ticket.group) >= SUSPECT_AFTER
        async with self._alone() if alone else self._beside_others():
            with self._attempts.at(ticket.group, alone=alone, blames=may_be_item_fault):
                await roll_out()

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        async with self._entrance:
            await self._idle.wait()
            yield

    @asynccontextmanager
    async def _beside_others(self) -> AsyncIterator[None]:
        async with self._entrance:
            self._running += 1
            self._idle.clear()
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()
