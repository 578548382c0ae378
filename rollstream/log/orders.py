"""What people and other roles have decided on `control`, such as promotions and rollbacks."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from rollstream.log.parts import Entry
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.records import (
    Ending,
    Erasure,
    Evaluation,
    Extent,
    Inputs,
    Promotion,
    Rollback,
    Start,
    Stop,
    StoredVersion,
)
from rollstream.store.promoted import KEPT_PROMOTIONS, delete_superseded
from rollstream.store.run_files import RunFiles

_PLACE = {"version", "uri", "checksum"}


class Orders:
    def __init__(self, log: RunLog, reader: Reader) -> None:
        self._log = log
        self._reader = reader
        self.promoted: list[Promotion | Rollback] = []
        """The version that is served comes last. A rollback removes those that it undoes."""
        self.rollbacks: list[Rollback] = []
        self.erased: set[str] = set()
        self.last_erasure = 0.0
        self.start: Start | None = None
        self.extent: Extent | None = None
        """Unset from a change of the recipe or the data until the dispatcher has answered it."""
        self.evaluations: list[Evaluation] = []
        self.ending: Stop | None = None

    @classmethod
    @asynccontextmanager
    async def open(cls, log: RunLog) -> AsyncIterator[Self]:
        async with log.reader(Topic.CONTROL, {0: 0}) as reader:
            orders = cls(log, reader)
            await orders.catch_up()
            yield orders

    @property
    def served(self) -> Promotion | Rollback | None:
        """None stands for version 0."""
        return self.promoted[-1] if self.promoted else None

    @property
    def served_version(self) -> int:
        return self.served.version if self.served else 0

    @property
    def best(self) -> Evaluation | None:
        return next((each for each in reversed(self.evaluations) if each.uri), None)

    @property
    def bests(self) -> list[StoredVersion]:
        """Where each version that has been the best was kept, oldest first."""
        kept = [each for each in self.evaluations if each.uri]
        return [StoredVersion(type="best", **each.model_dump(include=_PLACE)) for each in kept]

    @property
    def needed(self) -> list[StoredVersion]:
        """The trainer may not have carried out the last rollback yet."""
        return [*self.promoted[-KEPT_PROMOTIONS:], *self.rollbacks[-1:], *self.bests[-1:]]

    async def give(self, order: Promotion | Rollback, files: RunFiles) -> None:
        """Then deletes the files of versions that can no longer be served or rolled back to."""
        await self.catch_up()
        before = list(self.promoted)
        await self._log.write(Topic.CONTROL, order)
        await self.catch_up()
        await asyncio.to_thread(delete_superseded, files, before, self.needed)

    async def catch_up(self) -> None:
        async for entry in self._reader.until(await self._log.ends(Topic.CONTROL)):
            self._note(entry)

    async def poll(self, timeout: float) -> None:
        for entry in await self._reader.poll(timeout):
            self._note(entry)

    def _note(self, entry: Entry) -> None:
        match order := entry.record:
            case Promotion():
                others = [each for each in self.promoted if each.version != order.version]
                self.promoted = [*others, order]
            case Rollback():
                earlier = [each for each in self.promoted if each.version < order.version]
                self.promoted = [*earlier, order]
                self.rollbacks.append(order)
            case Erasure():
                self.erased.update(order.groups)
                self.last_erasure = order.time
            case Extent():
                self.extent = order
            case Evaluation():
                self.evaluations.append(order)
            case Ending():
                self.ending = self.ending or order.stop
            case Start():
                self.start = order
                self.ending = self.extent = None
            case Inputs():
                self.extent = None
