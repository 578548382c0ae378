"""Keeping a model on the newest committed version."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rollstream.log.health import HEARTBEAT_SECONDS, read_processes
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.schemas.errors import WeightsUnreadable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import StoredVersion, Weights
from rollstream.store.cache import VersionCache
from rollstream.store.client import StoreClient
from rollstream.store.folders import promoted_folders, weight_folders
from rollstream.store.run_files import cache_folder

UNREADABLE = "unreadable"
"""The metric by which a follower asks the trainer to store the newest version whole."""

_promoted_caches: dict[tuple[str, Path], VersionCache] = {}


async def fetch_promoted(recipe: Recipe, stored: StoredVersion) -> StoredVersion:
    """The version with a local folder for its `uri`, which lasts for two more fetches."""
    if recipe.store.uri is None:
        folder = Path(promoted_folders(recipe.run.folder).locate(stored.uri))
    else:
        if (place := (recipe.store.uri, recipe.run.folder)) not in _promoted_caches:
            _promoted_caches[place] = _cache(recipe)
        cache = _promoted_caches[place]
        before = cache.held
        if (folder := await asyncio.to_thread(cache.fetch, stored)) != before:
            await asyncio.to_thread(cache.keep_only, before, folder)
    return stored.model_copy(update={"uri": str(folder)})


def _cache(recipe: Recipe) -> VersionCache:
    return VersionCache(StoreClient(recipe.store), cache_folder(recipe))


@dataclass
class Follower:
    """Follows `weights`, for one task at a time. Version 0 is `model.path`, and has no event."""

    _log: RunLog
    _reader: Reader
    _recipe: Recipe
    _cache: VersionCache | None
    _newest: Weights | None
    _in_use: Path | None = None
    loaded: int = 0

    @classmethod
    @asynccontextmanager
    async def open(cls, log: RunLog, recipe: Recipe, *, files: bool = True) -> AsyncIterator[Self]:
        """Starts at the newest version. Without `files` it fetches none, as for SGLang."""
        cache = _cache(recipe) if files and recipe.store.uri else None
        ends = await log.ends(Topic.WEIGHTS)
        last = await log.last(Topic.WEIGHTS, Weights, ends)
        async with log.reader(Topic.WEIGHTS, ends, skip_deleted=True) as reader:
            try:
                yield cls(log, reader, recipe, cache, last[0] if last else None)
            finally:
                if cache:
                    cache.keep_only()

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

    async def load_newest(
        self,
        load: Callable[[Weights], Awaitable[None]],
        load_directly: Callable[[Weights], Awaitable[bool]] | None = None,
    ) -> None:
        """Loads the newest version, and skips any in between.

        `load` gets an event whose `uri` is a folder on this host with the whole version. The folder
        lasts until the next load has returned. No file is fetched if `load_directly` succeeds.
        """
        deadline = None
        while (event := self._newest) and event.version > self.loaded:
            try:
                if not (load_directly and await load_directly(event)):
                    await self._load(event, load)
                self.loaded, deadline = event.version, None
            except WeightsUnreadable as error:
                deadline = deadline or time.monotonic() + self._recipe.store.timeout
                await self.catch_up()
                if self.newest == event.version:
                    if self._cache:
                        await self._log.report("follower", UNREADABLE, str(error))
                    if not await self._will_be_repaired(deadline):
                        raise
                    await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _load(self, event: Weights, load: Callable[[Weights], Awaitable[None]]) -> None:
        if self._cache is None:
            folders = weight_folders(self._recipe.run.folder)
            in_store = self._recipe.store.uri is not None
            uri = event.uri if in_store else folders.locate(event.uri)
            await load(event.model_copy(update={"uri": uri}))
            return
        try:
            folder = await asyncio.to_thread(self._cache.fetch, event)
            await load(event.model_copy(update={"uri": str(folder)}))
            self._in_use = folder
        except Exception:
            self._cache.keep_only(self._in_use)
            self._cache.held = self._in_use
            raise
        await asyncio.to_thread(self._cache.keep_only, folder)

    async def _will_be_repaired(self, deadline: float) -> bool:
        """Whether a trainer will rewrite the version: as it recovers, or in a store when asked."""
        processes = await read_processes(self._log)
        ranks = [each for each in processes.get("trainer", []) if each.alive]
        asked = self._cache is not None and time.monotonic() < deadline
        return bool(ranks) and (asked or not any(each.ready for each in ranks))
