"""All that the page can ask about one run. Nothing is read until it first does."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import islice
from typing import Any, Self

from rollstream.dashboard.follower import LogFollower
from rollstream.dashboard.groups import MAX_ROLLOUTS, group_view
from rollstream.dashboard.index import PAGE, Filter
from rollstream.dashboard.warnings import warnings_for
from rollstream.data.messages import as_line
from rollstream.images.markers import MARKER
from rollstream.log.topics import Topic
from rollstream.producers.gateway.keys import ADMIN
from rollstream.producers.gateway.ratings import RatingBody, rate
from rollstream.producers.gateway.turn_log import KafkaTurnLog, TurnLog
from rollstream.roles import ROLES
from rollstream.runs.attach import AttachedRun
from rollstream.runs.diagnosis import diagnose
from rollstream.runs.status import health_of, summary
from rollstream.schemas.errors import InputError
from rollstream.text.decoding import Decoder
from rollstream.text.model_files import fetch_model

_CONVERSATIONS, _LAST_MESSAGES, _MESSAGE_CHARS = 20, 6, 4000
_WINDOW_SECONDS = 60


class RunView:
    def __init__(self, run: AttachedRun, stack: AsyncExitStack) -> None:
        self.run = run
        self._stack = stack
        self._reading: tuple[LogFollower, asyncio.Task[Any]] | None = None
        self._turn_log: TurnLog | None = None
        self._decoder: Decoder | None = None
        self._opening = asyncio.Lock()

    @classmethod
    @asynccontextmanager
    async def open(cls, run: AttachedRun) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            view = cls(run, stack)
            try:
                yield view
            finally:
                if view._reading:
                    view._reading[1].cancel()
                    await asyncio.gather(view._reading[1], return_exceptions=True)
                    view._reading[0].index.close()

    def overview(self) -> dict[str, Any]:
        follower, recipe = self._follower(), self.run.recipe
        curves, index = follower.curves, follower.index
        return {
            "name": recipe.run.name,
            "model": recipe.model.path,
            "algorithm": recipe.algorithm,
            "online": recipe.online,
            "caught_up": follower.caught_up,
            "rollouts": index.rollouts,
            "outcomes": sorted(index.outcomes),
            "curves": curves.points(),
            "warnings": warnings_for(recipe, curves, index) if follower.caught_up else {},
        }

    def groups(self, wanted: Filter) -> dict[str, Any]:
        found = self._follower().index.find(wanted)
        return {"groups": found[:PAGE], "next": wanted.skip + PAGE if found[PAGE:] else None}

    def place(self, name: str) -> Any:
        """The group's row in the index, which tells the page cheaply whether it has changed."""
        index = self._follower().index
        return [index.group(name), index.rollouts_of(name)[:MAX_ROLLOUTS]]

    async def group(self, name: str) -> Any:
        if self._decoder is None:
            with suppress(InputError):  # the page then shows token ids
                path = self.run.recipe.model.path
                self._decoder = await asyncio.to_thread(
                    lambda: Decoder(fetch_model(path, weights=False))
                )
        return await group_view(self.run.log, self._follower().index, name, self._decoder)

    async def conversations(self) -> list[dict[str, Any]]:
        """The latest conversations whose last turn can still be rated."""
        latest = reversed((await self._open_turn_log()).store.by_activity)
        rateable = (each for each in latest if each.nodes and each.is_open(each.nodes[-1].turn.id))
        return [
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

    async def rate(self, body: RatingBody) -> dict[str, str]:
        return await rate(await self._open_turn_log(), ADMIN, body)

    def _follower(self) -> LogFollower:
        """Starts reading at the first call. After a failure it raises once, and starts anew."""
        if self._reading and (task := self._reading[1]).done():
            self._reading[0].index.close()
            self._reading = None
            task.result()
        if self._reading is None:
            follower = LogFollower(self.run.log)
            self._reading = follower, asyncio.create_task(follower.run())
        return self._reading[0]

    async def _open_turn_log(self) -> TurnLog:
        if not (self.run.recipe.online and (settings := self.run.recipe.gateway)):
            raise InputError("only an online run has conversations to rate")
        async with self._opening:
            if self._turn_log is None:
                opened = KafkaTurnLog.open(self.run.log, settings)
                self._turn_log = await self._stack.enter_async_context(opened)
        await self._turn_log.sync()
        return self._turn_log


async def flow_of(run: AttachedRun) -> dict[str, Any]:
    """Each stage's state, backlog and rate. A run that is over shows its last minute's rates."""
    health = await health_of(run)
    status, steps = summary(health, run.recipe), health.steps
    is_over = health.stop or not any(health.processes.values())
    until = steps[-1].time if is_over and steps else time.time()
    first = steps[0] if steps and steps[0].version == 1 else None
    age = until - first.time + first.metrics.get("seconds", 0) if first else _WINDOW_SECONDS
    window = min(max(age, 1), _WINDOW_SECONDS)
    for role, stage in status["roles"].items():
        stage["backlog_unit"] = ROLES[role].backlog
        if writes := ROLES[role].writes:
            topic, stage["rate_unit"] = Topic(writes[0]), writes[1]
            firsts = await run.log.offsets_at(topic, until - window)
            ends = await run.log.offsets_at(topic, until)
            stage["rate"] = sum(ends[p] - firsts[p] for p in ends) * 60 / window
        elif role == "trainer" and (seconds := sum(e.metrics.get("seconds", 0) for e in steps)):
            stage |= {"rate": 60 * len(steps) / seconds, "rate_unit": "steps"}
    return status | {"slowest": diagnose(health, run.recipe).role}
