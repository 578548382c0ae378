"""A stage's own position in one partition. This, and not Faust, keeps records from being lost.

Faust skips records around a rebalance and commits past them. So a record below the position is
a repeat, and before a record above it the hole is read from Kafka and handled first. The commit
order is: the outputs, then the closed marks, then the snapshot.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol

from rollstream.consumers.closed import ClosedGroups, Mark
from rollstream.log.parts import Assembler, Entry, Message
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.base import Record
from rollstream.schemas.records import Snapshot

Output = tuple[Topic, Record]


class Logic(Protocol):
    """A stage's decisions for one partition."""

    async def handle(self, entry: Entry) -> list[Output]: ...

    def first_open_offset(self) -> int | None:
        """Where the oldest group begins that is held in memory only."""

    def due(self, now: float) -> list[Output]:
        """Events to put on the log because time has passed."""


MakeLogic = Callable[[ClosedGroups], Logic]


class SavedState(Protocol):
    """Where a partition's snapshots and closed marks are kept."""

    partition: int

    def load(self) -> tuple[Snapshot, dict[str, Mark]]: ...

    async def save(
        self, marks: dict[str, Mark], snapshot: Snapshot, forgotten: list[str]
    ) -> None: ...


class Cursor:
    def __init__(self, log: RunLog, source: Topic, state: SavedState, make: MakeLogic) -> None:
        snapshot, marks = state.load()
        self._log = log
        self._source = source
        self._state = state
        self._closed = ClosedGroups(snapshot.floor, marks)
        self._logic = make(self._closed)
        self._assembler = Assembler()
        # Records below the snapshot's position only rebuild the open groups.
        self._already_output = snapshot.position
        self._held: list[Output] = []
        self._written = dict(snapshot.written)
        self.position = snapshot.reread_from

    async def deliver(self, message: Message, *, hold: bool = False) -> None:
        """Handles a message. With `hold`, its outputs and the snapshot wait for `flush`."""
        await self.catch_up(message.offset)
        await self._handle(message)
        if not hold:
            await self.flush()

    async def flush(self) -> None:
        if self._held:
            await self._write(self._held)
            self._held = []
            await self._save()

    async def catch_up(self, end: int) -> None:
        if self.position >= end:
            return
        partition = self._state.partition
        async with self._log.reader(self._source, {partition: self.position}) as reader:
            while not reader.reached({partition: end}):
                for message in await reader.advance():
                    if message.offset < end:
                        await self._handle(message)
                        await self.flush()
        self.position = end

    async def catch_up_and_save(self, end: int) -> None:
        """Reads to the end and saves, since a transaction's marker there would show as lag."""
        await self.flush()
        await self.catch_up(end)
        if self.position > self._already_output:
            await self._save()

    async def write_due(self, now: float) -> None:
        await self._write(self._logic.due(now))

    async def _handle(self, message: Message) -> None:
        if message.offset < self.position:
            return
        outputs: list[Output] = []
        for entry in self._assembler.add(message):
            outputs += await self._logic.handle(entry)
        self.position = message.offset + 1
        if message.offset >= self._already_output:
            self._held += outputs

    async def _write(self, outputs: list[Output]) -> None:
        spans = await asyncio.gather(*(self._log.write(topic, record) for topic, record in outputs))
        for (topic, _), span in zip(outputs, spans, strict=True):
            place = f"{topic}/{span.partition}"
            self._written[place] = max(self._written.get(place, 0), span.last + 1)

    async def _save(self) -> None:
        needed = [self.position, self._logic.first_open_offset(), self._assembler.first_unfinished]
        reread_from = min(offset for offset in needed if offset is not None)
        await self._state.save(
            marks=self._closed.take_unsaved(),
            snapshot=Snapshot(
                position=self.position,
                reread_from=reread_from,
                floor=self._closed.floor,
                written=dict(self._written),
            ),
            forgotten=self._closed.forget(reread_from),
        )
