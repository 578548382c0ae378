"""Keeping a model on the newest committed version."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Self

from rollstream.log.health import HEARTBEAT_SECONDS, read_processes
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.schemas.errors import WeightsUnreadable
from rollstream.schemas.events import Weights
from rollstream.schemas.recipe import Recipe
from rollstream.store.folders import VersionFolders, weight_folders


class Follower:
    """Version 0 is the recipe's own model, and has no event. One task uses a follower at a time."""

    def __init__(
        self, log: RunLog, reader: Reader, folders: VersionFolders, newest: Weights | None
    ) -> None:
        self._log = log
        self._reader = reader
        self._folders = folders
        self._newest = newest
        self.loaded = 0

    @classmethod
    @asynccontextmanager
    async def open(cls, log: RunLog, recipe: Recipe, *, files: bool = True) -> AsyncIterator[Self]:
        """Without `files` nothing is fetched, for an engine whose servers get them elsewhere."""
        folders = weight_folders(recipe.run.folder)
        ends = await log.ends(Topic.WEIGHTS)
        last = await log.last(Topic.WEIGHTS, Weights, ends)
        async with log.reader(Topic.WEIGHTS, ends, skip_deleted=True) as reader:
            yield cls(log, reader, folders, last[0] if last else None)

    @property
    def newest(self) -> int:
        return self._newest.version if self._newest else 0

    async def catch_up(self) -> None:
        async for entry in self._reader.until(await self._log.ends(Topic.WEIGHTS)):
            if isinstance(entry.record, Weights):
                self._newest = entry.record

    async def wait_for_newer(self) -> None:
        while self.newest <= self.loaded:
            for event in only(Weights, await self._reader.poll(1.0)):
                self._newest = event

    async def load_newest(self, load: Callable[[Weights], Awaitable[None]]) -> None:
        """Skips any versions in between."""
        while (event := self._newest) and event.version > self.loaded:
            try:
                await load(event.model_copy(update={"uri": self._folders.locate(event.uri)}))
                self.loaded = event.version
            except WeightsUnreadable:
                await self.catch_up()
                if self.newest == event.version:
                    if not await self._trainer_is_recovering():
                        raise
                    await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _trainer_is_recovering(self) -> bool:
        """It writes the newest version again if that is lost, once it has trained up to it."""
        ranks = [
            each for each in (await read_processes(self._log)).get("trainer", []) if each.alive
        ]
        return bool(ranks) and not any(each.ready for each in ranks)
