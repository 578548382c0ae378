"""Follows a run's `metrics`, `drops` and `control`, in the order that a reading needs."""

from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Self

from rollstream.log.parts import Entry
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.monitor.points import Point
from rollstream.monitor.reading import Reading
from rollstream.monitor.steps import StepReport
from rollstream.schemas.records import Drop

News = Entry | Point
"""A record, or the point that the record before it has made."""

_TOPICS = (Topic.CONTROL, Topic.DROPS, Topic.METRICS)
BATCH_LIMIT = 512


class Monitor:
    """Keeps a reading up to date. Any call may be cancelled, and the next one loses nothing."""

    def __init__(self, log: RunLog, readers: Mapping[Topic, Reader]) -> None:
        self.reading = Reading()
        self._log = log
        self._readers = readers
        self._unread: dict[Topic, deque[Entry]] = {topic: deque() for topic in _TOPICS}
        self._news: deque[News] = deque()
        self._drops_end: int | None = None
        """As it was after the latest metrics were fetched."""

    @classmethod
    @asynccontextmanager
    async def open(cls, log: RunLog, *, last: int | None = None) -> AsyncIterator[Self]:
        """Opens one at the log's start, or at the `last` so many records of metrics and drops."""
        async with AsyncExitStack() as stack:
            readers = {}
            for topic in _TOPICS:
                start = (await log.starts(topic))[0]
                if last is not None and topic != Topic.CONTROL:
                    start = max(start, (await log.ends(topic))[0] - last)
                opened = log.reader(topic, {0: start}, skip_deleted=True)
                readers[topic] = await stack.enter_async_context(opened)
                readers[topic].batch_limit = BATCH_LIMIT
            yield cls(log, readers)

    async def catch_up(self) -> AsyncIterator[News]:
        """All that the log holds now and has not been given yet."""
        ends = await self._log.ends_of_each(_TOPICS)
        for topic in (Topic.CONTROL, Topic.METRICS, Topic.DROPS):
            while True:
                await self._read(topic)
                while self._news:
                    yield self._news.popleft()
                if self._position(topic) >= ends[topic]:
                    break
                await self._fetch(topic, None)

    async def poll(self, timeout: float) -> list[News]:
        """Whatever has arrived, after up to `timeout` seconds. It is for after `catch_up`."""
        await self._fetch(Topic.METRICS, timeout)
        await self._fetch(Topic.CONTROL, 0)
        await self._read(Topic.CONTROL)
        await self._read(Topic.METRICS)
        await self._fetch(Topic.DROPS, 0)
        await self._read(Topic.DROPS)
        news, self._news = list(self._news), deque()
        return news

    def _position(self, topic: Topic) -> int:
        return self._readers[topic].positions[0]

    async def _fetch(self, topic: Topic, timeout: float | None) -> None:
        """Fetches more records. Without a timeout, it waits until the position has moved."""
        reader, unread = self._readers[topic], self._unread[topic]
        if topic == Topic.METRICS:
            self._drops_end = None
        if timeout is not None:
            unread.extend(await reader.poll(timeout))
        else:
            async for entry in reader.until({0: self._position(topic) + 1}):
                unread.append(entry)

    async def _read(self, topic: Topic) -> None:
        unread = self._unread[topic]
        while unread:
            if topic == Topic.METRICS and (step := StepReport.read(unread[0].record)):
                await self._read_drops_before(step)
            self._add(unread.popleft())

    async def _read_drops_before(self, step: StepReport) -> None:
        unread = self._unread[Topic.DROPS]
        while True:
            while unread:
                entry = unread[0]
                time = entry.record.time if isinstance(entry.record, Drop) else 0
                if not step.follows(entry.span.last, time):
                    return
                self._add(unread.popleft())
            if step.drops_end is not None and self._position(Topic.DROPS) >= step.drops_end:
                return
            if self._drops_end is None:
                self._drops_end = (await self._log.ends(Topic.DROPS))[0]
            if self._position(Topic.DROPS) >= self._drops_end:
                return
            await self._fetch(Topic.DROPS, None)

    def _add(self, entry: Entry) -> None:
        self._news.append(entry)
        if point := self.reading.add(entry):
            self._news.append(point)


async def read_metrics(log: RunLog) -> list[dict[str, float]]:
    """A row for each version: its step, that step's rollouts and drops, and its evaluation."""
    steps: dict[int, dict[str, float]] = {}
    async with Monitor.open(log) as monitor:
        async for news in monitor.catch_up():
            if isinstance(news, Point) and news.kind == "step":
                steps[news.version] = news.values
    evaluations = monitor.reading.evaluation_values()
    return [
        {"version": version} | steps.get(version, {}) | evaluations.get(version, {})
        for version in sorted(steps.keys() | evaluations.keys())
    ]
