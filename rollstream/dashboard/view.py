"""All that the page can ask about one run. Nothing is read until it first does."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import islice
from typing import Any, Self

from rollstream.dashboard.following import Following
from rollstream.dashboard.groups import MAX_ROLLOUTS, group_view
from rollstream.dashboard.index import PAGE, Filter
from rollstream.dashboard.warnings import warnings_for
from rollstream.data.messages import as_line
from rollstream.images.markers import MARKER
from rollstream.producers.gateway.keys import ADMIN
from rollstream.producers.gateway.ratings import RatingBody, rate
from rollstream.producers.gateway.turn_log import KafkaTurnLog, TurnLog
from rollstream.runs.attach import AttachedRun
from rollstream.schemas.errors import InputError
from rollstream.text.decoding import Decoder
from rollstream.text.model_files import fetch_model

_CONVERSATIONS, _LAST_MESSAGES, _MESSAGE_CHARS = 20, 6, 4000


class RunView:
    def __init__(self, run: AttachedRun, stack: AsyncExitStack) -> None:
        self.run = run
        self._stack = stack
        self._reading: tuple[Following, asyncio.Task[Any]] | None = None
        self._journal: TurnLog | None = None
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
        following, recipe = self._following(), self.run.recipe
        curves, index = following.curves, following.index
        return {
            "name": recipe.run.name,
            "model": recipe.model.path,
            "algorithm": recipe.algorithm,
            "online": recipe.online,
            "caught_up": following.caught_up,
            "rollouts": index.rollouts,
            "outcomes": sorted(index.outcomes),
            "curves": curves.points(),
            "warnings": warnings_for(recipe, curves, index) if following.caught_up else {},
        }

    def groups(self, wanted: Filter) -> dict[str, Any]:
        found = self._following().index.find(wanted)
        return {"groups": found[:PAGE], "next": wanted.skip + PAGE if found[PAGE:] else None}

    def place(self, name: str) -> Any:
        """Changes whenever the group does, and costs no reading of the log."""
        index = self._following().index
        return [index.group(name), index.rollouts_of(name)[:MAX_ROLLOUTS]]

    async def group(self, name: str) -> Any:
        if self._decoder is None:
            with suppress(InputError):  # the page then shows token ids
                path = self.run.recipe.model.path
                self._decoder = await asyncio.to_thread(
                    lambda: Decoder(fetch_model(path, weights=False))
                )
        return await group_view(self.run.log, self._following().index, name, self._decoder)

    async def conversations(self) -> list[dict[str, Any]]:
        """The latest whose last turn can still be rated."""
        latest = reversed((await self._open_journal()).store.by_activity)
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
        return await rate(await self._open_journal(), ADMIN, body)

    def _following(self) -> Following:
        """If reading has failed, the caller is told why, and the next one starts it anew."""
        if self._reading and (task := self._reading[1]).done():
            self._reading[0].index.close()
            self._reading = None
            task.result()
        if self._reading is None:
            following = Following(self.run.log)
            self._reading = following, asyncio.create_task(following.run())
        return self._reading[0]

    async def _open_journal(self) -> TurnLog:
        if not (self.run.recipe.online and (settings := self.run.recipe.gateway)):
            raise InputError("only an online run has conversations to rate")
        async with self._opening:
            if self._journal is None:
                opened = KafkaTurnLog.open(self.run.log, settings)
                self._journal = await self._stack.enter_async_context(opened)
        await self._journal.sync()
        return self._journal
