"""An online run's conversations: finding them, reading them, and rating them."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from itertools import groupby
from typing import Any

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, Json

from rollstream.dashboard.area import Area, json_response, query_of
from rollstream.dashboard.conversation_index import ConversationIndex, ConversationSearch
from rollstream.dashboard.following import Following, TopicFollower
from rollstream.dashboard.groups import outcomes_of
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.gateway.errors import ApiError, LogDown
from rollstream.producers.gateway.keys import ADMIN
from rollstream.producers.gateway.ratings import RatingBody, rate
from rollstream.producers.gateway.turn_log import KafkaTurnLog
from rollstream.runs.attach import AttachedRun
from rollstream.schemas.base import Count, Id
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.agents import GatewaySettings

PAGE = 10
FIRST_CHARS, FURTHER_CHARS = 20_000, 200_000
"""How much of a conversation is sent at once. A turn is never cut."""
_MAX_NEWS = 100
_CHECK_SECONDS = 1
_UNCONFIRMED = (
    "the broker did not confirm the rating. It may still record it when it is back, and this "
    "reply will then show it"
)

States = list[dict[str, Any]]


class _Watch(ConversationSearch):
    """The search of a page that is open, and what it shows."""

    shown: Json[list[Id]] = Field(max_length=PAGE)
    since: Count


class _Further(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: Id
    start: Count


class TurnFollower(TopicFollower):
    """Keeps an index level with `turns`, and drops from it what the log has deleted."""

    def __init__(self, log: RunLog, settings: GatewaySettings) -> None:
        super().__init__(log)
        self._settings = settings
        self._index = ConversationIndex(log.partitions[Topic.TURNS])
        self.turn_log: KafkaTurnLog | None = None
        """Set once all is read. Before that, the index may hold what was forgotten later."""

    @property
    def index(self) -> ConversationIndex:
        """Without what is over `gateway.max_age`, which a broker deletes only about then."""
        if max_age := self._settings.max_age:
            self._index.drop_older(time=time.time() - max_age)
        return self._index

    async def run(self) -> None:
        """Ends if records were deleted before it had read them."""
        async with KafkaTurnLog.open(self._log, self._settings, self._index) as turn_log:
            while True:
                for partition, start in (await self._log.starts(Topic.TURNS)).items():
                    if start > turn_log.positions[partition]:
                        return
                    self.index.drop_older(offset=start, partition=partition)
                self.turn_log = turn_log
                await asyncio.sleep(_CHECK_SECONDS)

    def close(self) -> None:
        self._index.close()


class Conversations(Area):
    def __init__(self, runs: Sequence[AttachedRun], stack: AsyncExitStack) -> None:
        super().__init__(runs, stack)
        self._turns = Following(lambda: TurnFollower(self.run.log, self._settings()), stack)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/conversations", self.conversations),
            web.get("/api/conversation_news", self.news),
            web.get("/api/conversation", self.further_turns),
            web.post("/api/rate", self.rate),
        ]

    async def conversations(self, request: web.Request) -> web.Response:
        """A page of those that fit, each with its first turns. Null while the log is being read."""
        search = query_of(request, ConversationSearch)
        if (index := self._index()) is None:
            return json_response(None)
        since, found = index.end, await index.find(search, PAGE + 1)
        states = await self._states(index, [name for name, _ in found[:PAGE]])
        cards = [
            about | {"turns": index.read(name, 0, FIRST_CHARS), "state": state}
            for name, state in states.items()
            if (about := index.about(name))
        ]
        older = found[PAGE - 1][1] if found[PAGE:] else None
        return json_response({"conversations": cards, "older": older, "since": since})

    async def news(self, request: web.Request) -> web.Response:
        """The state of those that a page shows, and how many others have come since."""
        watch = query_of(request, _Watch)
        if (index := self._index()) is None:
            return json_response(None)
        newer = await index.find(watch.model_copy(update={"before": None}), _MAX_NEWS, watch.since)
        new = len({name for name, _ in newer} - set(watch.shown))
        states = await self._states(index, watch.shown)
        return json_response({"states": states, "new": new, "more": len(newer) == _MAX_NEWS})

    async def further_turns(self, request: web.Request) -> web.Response:
        wanted = query_of(request, _Further)
        if (index := self._index()) is None:
            raise ApiError(503, "the dashboard is still reading the conversations: try again")
        turns = index.read(wanted.id, wanted.start, FURTHER_CHARS)
        states = await self._states(index, [wanted.id])
        return json_response({"turns": turns, "state": states[wanted.id]})

    async def rate(self, request: web.Request) -> web.Response:
        """Rates now or refuses. It never waits for the log to be read."""
        body = RatingBody.model_validate_json(await request.read())
        follower = self._turns.current()
        if (turn_log := follower.turn_log) is None:
            raise ApiError(503, "the dashboard is still reading the conversations: try again")
        try:
            await turn_log.sync()
        except LogDown:
            raise ApiError(503, "the dashboard cannot reach the broker: try again") from None
        try:
            answer = await rate(turn_log, ADMIN, body)
        except LogDown:
            raise ApiError(504, _UNCONFIRMED) from None
        # Nothing more may fail here, or a rating that counts would be told as refused.
        return json_response(
            answer | {"state": _in_runs(follower.index, answer["conversation_id"])}
        )

    def _settings(self) -> GatewaySettings:
        if not (self.run.recipe.online and (settings := self.run.recipe.gateway)):
            raise InputError("only an online run has conversations to rate")
        return settings

    def _index(self) -> ConversationIndex | None:
        follower = self._turns.current()
        return follower.index if follower.turn_log else None

    async def _states(self, index: ConversationIndex, names: list[str]) -> dict[str, States]:
        """Their turns' states, each with its `group` once the groups' index has been read."""
        states = {name: _in_runs(index, name) for name in names}
        if sent := [each for own in states.values() for each in own if each["sent_as"]]:
            groups = await outcomes_of(self.run, self.stack, list({e["sent_as"] for e in sent}))
            if groups is not None:
                for each in sent:
                    each["group"] = groups.get(each["sent_as"], {"outcome": "unsent"})
        return states


def _in_runs(index: ConversationIndex, name: str) -> States:
    """Its turns' states, with a `count` of equal ones in a row. Empty if it is gone."""
    return [state | {"count": len(list(equal))} for state, equal in groupby(index.states(name))]
