"""The gateway's side of the log: it keeps a store level with `turns` and `keys`, and writes."""

import asyncio
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import partial
from typing import NoReturn, Self

from rollstream.concurrency import background_tasks
from rollstream.log.positions import Offsets, open_conversations_from
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.gateway.conversation_store import ConversationStore
from rollstream.producers.gateway.errors import LogDown
from rollstream.retry import retry
from rollstream.schemas.base import Record
from rollstream.schemas.conversations import ConversationRecord
from rollstream.schemas.errors import RecordsGone, RollstreamError
from rollstream.schemas.recipe.agents import GatewaySettings

_RETRY_SECONDS = 1
_BETWEEN_PAUSES = 32
_NEW_SECONDS = 600  # in which the other gateways should be up again


class TurnLog:
    """A log in memory, for `rollstream try` and for evaluation."""

    def __init__(self) -> None:
        self.store = ConversationStore()
        self.writer = secrets.token_hex(4)
        self.partitions = 1
        """How many `turns` has."""
        self.down = False
        """Whether the log was out of reach at the last try."""
        self.written: list[tuple[Topic, Record]] = []

    @property
    def newly_held(self) -> int:
        """The size of the conversations that came with partitions which it may soon let go of."""
        return 0

    async def sync(self) -> None:
        """Returns once the store has all that was on the log at this call, or raises LogDown."""

    async def write(self, topic: Topic, record: Record) -> None:
        """Returns once the broker has the record, or raises LogDown."""
        self.store.apply(record, len(self.written))
        self.written.append((topic, record))

    async def append(self, record: ConversationRecord, partition: int = 0) -> None:
        await self.write(Topic.TURNS, self._stamped(record, partition))

    def _stamped(self, record: ConversationRecord, partition: int) -> ConversationRecord:
        stamp = {"writer": self.writer, "reread_from": self.store.reread_from(partition)}
        return record.model_copy(update=stamp)


class KafkaTurnLog(TurnLog):
    """The run's log, or some partitions of it. A read or a write has `gateway.log_timeout`."""

    def __init__(self, log: RunLog, settings: GatewaySettings) -> None:
        super().__init__()
        self.partitions = log.partitions[Topic.TURNS]
        self.take_ups = 0
        """How often the store has got further partitions."""
        self.bytes_read = 0
        """Of `turns`."""
        self._log, self._settings = log, settings
        self._readers: dict[tuple[Topic, int], Reader] = {}
        self._applied: dict[tuple[Topic, int], int] = {}
        self._taken_up: dict[int, tuple[float, int]] = {}
        """By partition, when it was, and the size of its conversations then."""
        self._is_archive = False
        self._moved = asyncio.Event()
        self._wanted = asyncio.Event()
        self._next_sync = asyncio.Event()

    @classmethod
    @asynccontextmanager
    async def open(
        cls, log: RunLog, settings: GatewaySettings, archive: ConversationStore | None = None
    ) -> AsyncIterator[Self]:
        """Follows all partitions. `archive` is the store, and gets released conversations too."""
        starts = await log.starts(Topic.TURNS) if archive else await open_conversations_from(log)
        async with (
            cls.open_keys(log, settings, archive) as turn_log,
            turn_log._following(Topic.TURNS, starts),
        ):
            if len(starts) > 1:
                turn_log.store.sort_by_activity()
            yield turn_log

    @classmethod
    @asynccontextmanager
    async def open_keys(
        cls, log: RunLog, settings: GatewaySettings, store: ConversationStore | None = None
    ) -> AsyncIterator[Self]:
        """Follows `keys`, and as yet no partition of `turns`."""
        turn_log = cls(log, settings)
        turn_log.store, turn_log._is_archive = store or turn_log.store, store is not None
        async with (
            turn_log._following(Topic.KEYS, {0: 0}),
            background_tasks(turn_log._serve_syncs),
        ):
            yield turn_log

    @asynccontextmanager
    async def taking_up(self, partitions: Collection[int]) -> AsyncIterator[None]:
        """Follows these partitions too. The store gets them only once they are read to the end."""
        starts = await open_conversations_from(self._log, partitions)
        async with self._following(Topic.TURNS, starts, apart=True):
            for partition in starts:
                size = sum(each.size for each in self.store.by_partition[partition].values())
                self._taken_up[partition] = time.monotonic(), size
            yield

    def let_go(self, partition: int) -> None:
        place = Topic.TURNS, partition
        self._readers.pop(place).pause(partition)
        del self._applied[place], self._taken_up[partition]
        self.store.drop(partition)
        self._moved.set()

    def holds(self, partition: int) -> bool:
        return (Topic.TURNS, partition) in self._applied

    @property
    def positions(self) -> Offsets:
        """For each partition of `turns` that it holds, the next offset that the store will get."""
        return {p: at for (topic, p), at in self._applied.items() if topic == Topic.TURNS}

    @property
    def newly_held(self) -> int:
        since = time.monotonic() - _NEW_SECONDS
        return sum(size for at, size in self._taken_up.values() if at > since)

    async def sync(self) -> None:
        self._wanted.set()
        async with self._in_time():
            await self._next_sync.wait()

    async def write(self, topic: Topic, record: Record) -> None:
        async with self._in_time():
            await self._log.write(topic, record)

    async def append(self, record: ConversationRecord, partition: int = 0) -> None:
        if not self.holds(partition):  # its stamp would hide that partition's open conversations
            raise LogDown
        async with self._in_time():
            await self._log.write(Topic.TURNS, self._stamped(record, partition), partition)

    @asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        # A gateway that serves without its log must not make every request wait for it.
        if self.down and self._settings.when_broker_down == "serve":
            raise LogDown
        try:
            async with asyncio.timeout(self._settings.log_timeout):
                yield
        except (TimeoutError, RollstreamError) as error:
            self.down = True
            self._wanted.set()
            raise LogDown from error

    async def _serve_syncs(self) -> NoReturn:
        """Answers `sync`. One look at the topics' ends serves all who asked before it."""
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            served, self._next_sync = self._next_sync, asyncio.Event()
            # Those who wait have their own time limit.
            look = partial(self._log.ends_at, list(self._applied))
            ends = await retry(look, RollstreamError, pauses=itertools.repeat(_RETRY_SECONDS))
            while any(self._applied.get(place, end) < end for place, end in ends.items()):
                self._moved.clear()
                await self._moved.wait()
            self.down = False
            served.set()

    @asynccontextmanager
    async def _following(
        self, topic: Topic, starts: Offsets, *, apart: bool = False
    ) -> AsyncIterator[None]:
        """Reads to the end, perhaps `apart` from the store, and then keeps the store level."""
        store = ConversationStore() if apart else self.store
        async with self._log.reader(topic, starts) as reader:
            await self._read_to_end(topic, reader, store)
            reader.passes_over_erased = self._is_archive
            if apart:
                self.store.absorb(store)
                self.take_ups += 1
            del store  # or its conversations would stay in memory after their release
            self._readers |= {(topic, partition): reader for partition in starts}
            self._note_progress(topic, reader)
            async with background_tasks(partial(self._follow, topic, reader)):
                yield

    async def _read_to_end(self, topic: Topic, reader: Reader, store: ConversationStore) -> None:
        ends = await self._log.ends(topic)
        async for entry in reader.until({each: ends[each] for each in reader.positions}):
            store.apply(entry.record, entry.span.first, entry.span.partition)
            if entry.span.first % _BETWEEN_PAUSES == 0:
                await asyncio.sleep(0)

    async def _follow(self, topic: Topic, reader: Reader) -> NoReturn:
        while True:
            try:
                for entry in await reader.poll(1.0):
                    if self._readers.get((topic, entry.span.partition)) is reader:
                        self.store.apply(entry.record, entry.span.first, entry.span.partition)
            except RecordsGone:
                if topic != Topic.TURNS or self._is_archive:
                    raise
                await self._read_again(reader)
            self._note_progress(topic, reader)

    async def _read_again(self, reader: Reader) -> None:
        """Replaces the conversations of a reader whose place is no longer on the log.

        It slept while records were deleted, or the broker lost its tail. Either way the store
        differs from the other gateways', and would send again what they have sent.
        """

        def own() -> list[int]:
            return [partition for (_, partition), each in self._readers.items() if each is reader]

        store, starts = ConversationStore(), await open_conversations_from(self._log, own())
        async with self._log.reader(Topic.TURNS, starts) as fresh:
            await self._read_to_end(Topic.TURNS, fresh, store)
            still = own()
            for partition in starts:
                (self.store if partition in still else store).drop(partition)
            self.store.absorb(store)
            reader.go_on_from(fresh)

    def _note_progress(self, topic: Topic, reader: Reader) -> None:
        for partition, position in reader.positions.items():
            if self._readers.get((topic, partition)) is reader:
                self._applied[topic, partition] = position
        if topic == Topic.TURNS:
            self.bytes_read, reader.bytes_read = self.bytes_read + reader.bytes_read, 0
        self._moved.set()
