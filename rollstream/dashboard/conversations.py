"""An online run's conversations, and rating them."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from itertools import islice

from aiohttp import web

from rollstream.dashboard.area import Area, json_response
from rollstream.data.messages import as_line
from rollstream.images.markers import MARKER
from rollstream.producers.gateway.keys import ADMIN
from rollstream.producers.gateway.ratings import RatingBody, rate
from rollstream.producers.gateway.turn_log import KafkaTurnLog, TurnLog
from rollstream.runs.attach import AttachedRun
from rollstream.schemas.errors import InputError

_CONVERSATIONS, _LAST_MESSAGES, _MESSAGE_CHARS = 20, 6, 4000


class Conversations(Area):
    def __init__(self, runs: Sequence[AttachedRun], stack: AsyncExitStack) -> None:
        super().__init__(runs, stack)
        self._turn_log: TurnLog | None = None
        self._opening = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/api/conversations", self.conversations), web.post("/api/rate", self.rate)]

    async def conversations(self, _: web.Request) -> web.Response:
        """The latest conversations whose last turn can still be rated."""
        latest = reversed((await self._open_turn_log()).store.by_activity)
        rateable = (each for each in latest if each.nodes and each.is_open(each.nodes[-1].turn.id))
        found = [
            {
                "id": each.id,
                "turn": (turn := each.nodes[-1].turn.id),
                "reward": (rated := each.ratings.get(turn)) and rated.of(each.nodes[-1].turn.role),
                "messages": [
                    MARKER.sub("[image]", as_line(message))[:_MESSAGE_CHARS]
                    for message in each.nodes[-1].messages()[-_LAST_MESSAGES:]
                ],
            }
            for each in islice(rateable, _CONVERSATIONS)
        ]
        return json_response(found)

    async def rate(self, request: web.Request) -> web.Response:
        body = RatingBody.model_validate_json(await request.read())
        return json_response(await rate(await self._open_turn_log(), ADMIN, body))

    async def _open_turn_log(self) -> TurnLog:
        if not (self.run.recipe.online and (settings := self.run.recipe.gateway)):
            raise InputError("only an online run has conversations to rate")
        async with self._opening:
            if self._turn_log is None:
                opened = KafkaTurnLog.open(self.run.log, settings)
                self._turn_log = await self.stack.enter_async_context(opened)
        await self._turn_log.sync()
        return self._turn_log
