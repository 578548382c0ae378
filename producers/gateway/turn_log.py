"""The gateway's side of the log: it keeps a store level with `turns` and `keys`, and writes."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import NoReturn, Self

from rollstream.concurrency import background_tasks
from rollstream.log.positions import open_conversations_from
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.gateway.conversation_store import ConversationStore
from rollstream.producers.gateway.errors import LogDown
from rollstream.retry import retry
from rollstream.schemas.base import Record
from rollstream.schemas.conversations import ConversationRecord
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.recipe.agents import GatewaySettings

_FOLLOWED = (Topic.TURNS, Topic.KEYS)
_RETRY_SECONDS = 1
_BETWEEN_PAUSES = 32


class TurnLog:
    """A log in memory, for `rollstream try` and for evaluation."""

    def __init__(self) -> None:
        self.store = ConversationStore()
        self.writer = secrets.token_hex(4)
        self.down = False
        """Whether the log was out of reach at the last try."""
        self.written: list[tuple[Topic, Record]] = []

    async def sync(self) -> None:
        """Returns once the store has all that was on the log at this call, or raises LogDown."""

    async def write(self, topic: Topic, record: Record) -> None:
        """Returns once the broker has the record, or raises LogDown."""
        self.store.apply(record, len(self.written))
        self.written.append((topic, record))

    async def append(self, record: ConversationRecord) -> None:
        stamp = {"writer": self.writer, "reread_from": self.store.reread_from}
        await self.write(Topic.TURNS, record.model_copy(update=stamp))


class KafkaTurnLog(TurnLog):
    """The run's log. Each read and write has `gateway.log_timeout` to end."""

    def __init__(self, log: RunLog, settings: GatewaySettings) -> None:
        super().__init__()
        self._log, self._settings = log, settings
        self._applied: dict[Topic, int] = {}
        self._moved = asyncio.Event()
        self._wanted = asyncio.Event()
        self._next_sync = asyncio.Event()

    @classmethod
    @asynccontextmanager
    async def open(
        cls, log: RunLog, settings: GatewaySettings, archive: ConversationStore | None = None
    ) -> AsyncIterator[Self]:
        """`archive` takes the store's place, and gets the released conversations' records too."""
        start = (
            (await log.starts(Topic.TURNS))[0] if archive else await open_conversations_from(log)
        )
        async with (
            log.reader(Topic.TURNS, {0: start}) as turns,
            log.reader(Topic.KEYS, {0: 0}) as keys,
        ):
            turn_log, readers = cls(log, settings), {Topic.TURNS: turns, Topic.KEYS: keys}
            turn_log.store = archive or turn_log.store
            for topic, reader in readers.items():
                async for entry in reader.until(await log.ends(topic)):
                    turn_log.store.apply(entry.record, entry.span.first)
                    if entry.span.first % _BETWEEN_PAUSES == 0:
                        await asyncio.sleep(0)
                turn_log._applied[topic] = reader.positions[0]
            following = (partial(turn_log._follow, topic, readers[topic]) for topic in _FOLLOWED)
            async with background_tasks(*following, turn_log._serve_syncs):
                yield turn_log

    @property
    def position(self) -> int:
        """The next offset of `turns` that the store will get."""
        return self._applied[Topic.TURNS]

    async def sync(self) -> None:
        self._wanted.set()
        async with self._in_time():
            await self._next_sync.wait()

    async def write(self, topic: Topic, record: Record) -> None:
        async with self._in_time():
            await self._log.write(topic, record)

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
            look = partial(self._log.ends_of_each, _FOLLOWED)
            ends = await retry(look, RollstreamError, pauses=itertools.repeat(_RETRY_SECONDS))
            while any(self._applied[topic] < end for topic, end in ends.items()):
                self._moved.clear()
                await self._moved.wait()
            self.down = False
            served.set()

    async def _follow(self, topic: Topic, reader: Reader) -> NoReturn:
        while True:
            for entry in await reader.poll(1.0):
                self.store.apply(entry.record, entry.span.first)
            self._applied[topic] = reader.positions[0]
            self._moved.set()
