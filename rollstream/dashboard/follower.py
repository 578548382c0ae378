"""Keeps one run's curves and index up to date with its topics."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack, suppress

from rollstream.dashboard.curves import Curves
from rollstream.dashboard.index import Index
from rollstream.log.parts import Assembler, Entry
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.schemas.records import Drop, Erasure, Metric
from rollstream.schemas.rollouts import Trajectory

# A drop is placed among the steps, so those come first. What takes longest comes last.
TOPICS = (Topic.METRICS, Topic.WEIGHTS, Topic.DROPS, Topic.TASKS, Topic.TRAJECTORIES, Topic.SAMPLES)
_BETWEEN_PAUSES = 32
_IDLE_SECONDS = 1


class LogFollower:
    def __init__(self, log: RunLog) -> None:
        self._log = log
        self.curves, self.index = Curves(), Index()
        self.caught_up = False
        self._assemblers: dict[tuple[Topic, int], Assembler] = defaultdict(Assembler)

    async def run(self) -> None:
        """Follows the log. It ends once `forget` has cut it, as the index then holds too much."""
        control = await self._log.ends(Topic.CONTROL)
        async with AsyncExitStack() as stack:
            readers: dict[Topic, Reader] = {}
            while True:
                for topic in TOPICS:
                    if topic not in readers:
                        starts = await self._log.starts(topic)
                        opened = self._log.reader(topic, starts, skip_deleted=True)
                        readers[topic] = await stack.enter_async_context(opened)
                    await self._catch_up(topic, readers[topic])
                self.caught_up = True
                await asyncio.sleep(_IDLE_SECONDS)
                before, control = control, await self._log.ends(Topic.CONTROL)
                news = [each async for each in self._log.scan(Topic.CONTROL, before, control)]
                if any(each.below for each in only(Erasure, news)):
                    await asyncio.sleep(_IDLE_SECONDS)  # it is written before the deletion
                    return

    async def _catch_up(self, topic: Topic, reader: Reader) -> None:
        ends = await self._log.ends(topic)
        while not reader.reached(ends):
            before = dict(reader.positions)
            for number, message in enumerate(await reader.poll_messages(1)):
                for entry in self._assemblers[topic, message.partition].add(message):
                    with suppress(UnicodeError, OverflowError):  # more than SQLite can hold
                        self.add(topic, entry)
                if number % _BETWEEN_PAUSES == 0:
                    await asyncio.sleep(0)  # the page is served meanwhile
            if reader.positions == before:  # an open transaction may hold its end back
                return

    def add(self, topic: Topic, entry: Entry) -> None:
        record = entry.record
        if topic == Topic.SAMPLES:
            self.index.add_sample(entry.key, entry.span)
        elif isinstance(record, Metric):
            self.curves.add_metric(record)
        else:
            if isinstance(record, Drop) and self.index.is_ended_by(record):
                self.curves.add_drop(record)
            elif isinstance(record, Trajectory):
                self.curves.add_trajectory(record)
            self.index.add(record, entry.span)
