"""Following some topics of a run in the background, from when the page first asks."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Generic, TypeVar

from rollstream.log.parts import Assembler, Entry
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.monitor.feed import BATCH_LIMIT
from rollstream.schemas.records import Erasure

_BETWEEN_PAUSES = 32
_IDLE_SECONDS = 1


class TopicFollower:
    """Gives each entry of `topics` to `add`, one topic after the other."""

    topics: tuple[Topic, ...]

    def __init__(self, log: RunLog) -> None:
        self._log = log
        self.caught_up = False
        self._readers: dict[Topic, Reader] = {}
        self._asked = asyncio.Event()
        self._next_pass = asyncio.Event()
        self._assemblers: dict[tuple[Topic, int], Assembler] = defaultdict(Assembler)

    def add(self, topic: Topic, entry: Entry) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Frees what `add` has filled."""

    async def pause(self) -> None:
        """Comes after every few entries, so that the page is served meanwhile."""
        await asyncio.sleep(0)

    async def run(self) -> None:
        """Follows the log. It ends once `forget` has cut it, as it then holds too much."""
        control = await self._log.ends(Topic.CONTROL)
        async with AsyncExitStack() as stack:
            while True:
                this_pass, self._next_pass = self._next_pass, asyncio.Event()
                self._asked.clear()
                await self.read(stack)
                self.caught_up = True
                this_pass.set()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._asked.wait(), _IDLE_SECONDS)
                before, control = control, await self._log.ends(Topic.CONTROL)
                news = [each async for each in self._log.scan(Topic.CONTROL, before, control)]
                if any(each.below for each in only(Erasure, news)):
                    await asyncio.sleep(_IDLE_SECONDS)  # it is written before the deletion
                    return

    def ask_for_pass(self) -> asyncio.Event:
        """An event that is set once `run` has read all that the log holds now."""
        self._asked.set()
        return self._next_pass

    async def read(self, stack: AsyncExitStack) -> None:
        """Reads what is new. What it opens goes on `stack`."""
        for topic in self.topics:
            if topic not in self._readers:
                opened = self._log.reader(topic, await self._log.starts(topic), skip_deleted=True)
                self._readers[topic] = await stack.enter_async_context(opened)
                self._readers[topic].batch_limit = BATCH_LIMIT
            await self._catch_up(topic, self._readers[topic])

    async def _catch_up(self, topic: Topic, reader: Reader) -> None:
        ends = await self._log.ends(topic)
        while not reader.reached(ends):
            before = dict(reader.positions)
            for number, message in enumerate(await reader.poll_messages(1)):
                for entry in self._assemblers[topic, message.partition].add(message):
                    with suppress(UnicodeError, OverflowError):  # more than SQLite can hold
                        self.add(topic, entry)
                if number % _BETWEEN_PAUSES == 0:
                    await self.pause()
            if reader.positions == before:  # an open transaction may hold its end back
                return


F = TypeVar("F", bound=TopicFollower)


class Following(Generic[F]):
    """Runs a follower until `stack` closes."""

    def __init__(self, make: Callable[[], F], stack: AsyncExitStack) -> None:
        self._make = make
        self._reading: tuple[F, asyncio.Task[None]] | None = None
        self._is_frozen = False
        stack.push_async_callback(self._close)

    def current(self) -> F:
        """Starts reading at the first call. After a failure it raises once, and starts anew."""
        if self._reading and not self._is_frozen and (task := self._reading[1]).done():
            self._reading[0].close()
            self._reading = None
            task.result()
        if self._reading is None:
            follower = self._make()
            work = asyncio.sleep(0) if self._is_frozen else follower.run()
            self._reading = follower, asyncio.create_task(work)
        return self._reading[0]

    @property
    def has_begun(self) -> bool:
        return self._reading is not None

    async def catch_up(self) -> None:
        """Returns once the follower has all that the log holds now."""
        while not self._is_frozen:
            done = self.current().ask_for_pass()
            assert self._reading is not None
            waiting = asyncio.create_task(done.wait())
            try:
                await asyncio.wait([waiting, self._reading[1]], return_when=asyncio.FIRST_COMPLETED)
            finally:
                waiting.cancel()
            if done.is_set():
                return

    async def freeze(self) -> None:
        """Stops reading, so that the log may be closed. `current` keeps what was read."""
        self._is_frozen = True
        if self._reading:
            self._reading[1].cancel()
            await asyncio.gather(self._reading[1], return_exceptions=True)

    async def _close(self) -> None:
        await self.freeze()
        if self._reading:
            self._reading[0].close()
