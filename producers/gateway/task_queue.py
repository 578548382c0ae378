"""The rollouts that wait for remote agents to ask for them."""

import asyncio
from collections import deque
from typing import Any, NoReturn

from rollstream.data.prompts import prompt_if_any
from rollstream.log.run_log import RunLog
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.sessions import start_session
from rollstream.producers.inbox import Claim, Inbox
from rollstream.schemas.conversations import Slot


class TaskQueue:
    """Hands out the slots of tickets. Once a slot has a session, the finalizer sees to it."""

    def __init__(self, gateway: GatewayContext) -> None:
        self._gateway = gateway
        self._waiting: deque[tuple[Claim, int]] = deque()
        self._claims: list[Claim] = []
        self._arrived = asyncio.Event()

    async def follow(self, log: RunLog) -> NoReturn:
        self._waiting.clear()
        self._claims.clear()
        floor = 0
        async with Inbox.open(log) as inbox:
            while True:
                for claim in sorted(await inbox.poll(), key=lambda claim: claim.ticket.number):
                    floor = max(floor, claim.ticket.floor)
                    self._claims.append(claim)
                    self._waiting += [(claim, slot) for slot in claim.slots]
                    self._arrived.set()
                self._waiting = deque(w for w in self._waiting if w[0].ticket.number >= floor)
                for claim in list(self._claims):
                    begun = all(self._begun(claim, slot) for slot in claim.slots)
                    if begun or claim.ticket.number < floor:
                        inbox.finish(claim)
                        self._claims.remove(claim)

    async def next_task(self, seconds: float) -> dict[str, Any]:
        try:
            async with asyncio.timeout(seconds):
                claim, slot = await self._take()
        except TimeoutError:
            return {"task": None}
        ticket = claim.ticket
        place = Slot(slot=slot, **ticket.model_dump(include={"group", "group_size", "floor"}))
        try:
            session = await start_session(self._gateway, ticket.group, slot=place)
        except BaseException:
            self._waiting.appendleft((claim, slot))
            self._arrived.set()
            raise
        messages = prompt_if_any(ticket.task, self._gateway.recipe.data)
        return {"task": ticket.task.row, "messages": messages, **session}

    async def _take(self) -> tuple[Claim, int]:
        while True:
            if not self._waiting:
                self._arrived.clear()
                await self._arrived.wait()
            elif self._begun(*self._waiting[0]):
                self._waiting.popleft()
            elif (needed := self._waiting[0][0].ticket.min_version) > self._gateway.version:
                await self._gateway.reach_version(needed)
            else:
                return self._waiting.popleft()

    def _begun(self, claim: Claim, slot: int) -> bool:
        return (claim.ticket.group, slot) in self._gateway.store.slots
