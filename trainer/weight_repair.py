"""Storing the newest version whole again, when a follower reports that it cannot read it.

Waiting for the next snapshot would not do: the next batch may need that very version.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from rollstream.engines.follower import UNREADABLE
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.schemas.records import Metric, Weights
from rollstream.store.run_files import RunFiles

# Every follower reports a fault, and does so again until it sees the repair.
_QUIET_SECONDS = 30


class WeightRepair:
    def __init__(self, log: RunLog, files: RunFiles, newest: Weights | None) -> None:
        self._log = log
        self._files = files
        self._turn = asyncio.Lock()
        self._quiet_until = 0.0
        self._mended = ""
        self.newest = newest

    def paused(self) -> asyncio.Lock:
        """For whatever else changes this host's copies."""
        return self._turn

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(self._listen())] if self._files.in_store else []
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
                await asyncio.wait([task])

    async def _listen(self) -> NoReturn:
        while True:
            try:
                ends = await self._log.ends(Topic.METRICS)
                async with self._log.reader(Topic.METRICS, ends, skip_deleted=True) as reader:
                    while True:
                        for metric in only(Metric, await reader.poll(1.0)):
                            if metric.name == UNREADABLE:
                                await self._mend(metric.message)
            except Exception as error:  # if the broker or the store stays away, a delivery says so
                logging.getLogger("trainer").warning("%s", error)
                await asyncio.sleep(1)

    async def _mend(self, fault: str) -> None:
        async with self._turn:
            event = self.newest
            if not event or (event.uri == self._mended and time.monotonic() < self._quiet_until):
                return
            if await asyncio.to_thread(self._files.mend, event):
                self._mended, self._quiet_until = event.uri, time.monotonic() + _QUIET_SECONDS
                message = f"{fault}: stored version {event.version} whole again"
                await self._log.report("trainer", "notice", message)
