"""Reads the log from its start, and forwards the points to each sink on its own thread."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue

from rollstream.consumers.sinks.sink import Sink
from rollstream.events import Notify
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.monitor.feed import Monitor, News
from rollstream.monitor.points import Point
from rollstream.schemas.errors import RollstreamError, one_line

_BATCH = 500  # points to a call, so that a long backlog is not taken for a hang
WARNING_PREFIX = "warning: "
OPEN_PREFIX = "sending metrics to "
HANG_SECONDS = 120
"""Longer than W&B takes to give up on its server, which it explains better than we can."""
LEAVE_SECONDS = 10
"""From an interrupt to the end."""
_POLL_SECONDS = 0.2
_BROKER_SECONDS = 3


class SinkThread:
    """Runs one sink on a thread of its own, which keeps its failure or hang from the others."""

    def __init__(self, name: str, open_sink: Callable[[], Sink]) -> None:
        self.name = name
        self.where: str | None = None
        """Set once the sink is open."""
        self.failure: str | None = None
        self.sent = 0
        self._closed = False
        self._busy_since: float | None = None
        self._batches: SimpleQueue[Sequence[Point] | None] = SimpleQueue()
        # A daemon, since nothing can end a thread that hangs.
        threading.Thread(target=self._work, args=[open_sink], daemon=True).start()

    @property
    def is_working(self) -> bool:
        return not (self._closed or self.failure)

    def offer(self, points: Sequence[Point]) -> None:
        if self.is_working:
            for first in range(0, len(points), _BATCH):
                self._batches.put(points[first : first + _BATCH])

    def close(self) -> None:
        """Has the sink close once it has had all that was offered, and returns at once."""
        self._batches.put(None)

    def give_up_if_stuck(self, seconds: float) -> None:
        since = self._busy_since
        if since is not None and time.monotonic() - since > seconds:
            self.give_up(f"it has not answered for {seconds:.0f} s")

    def give_up(self, why: str) -> None:
        if self.is_working:
            self.failure = why

    def _work(self, open_sink: Callable[[], Sink]) -> None:
        try:
            with self._busy():
                sink = open_sink()
            self.where = sink.where
            while (batch := self._batches.get()) is not None:
                if new := [point for point in batch if point.offset >= sink.resume_at]:
                    with self._busy():
                        sink.send(new)
                    self.sent += len(new)
            with self._busy():
                sink.close()
            self._closed = True
        except (Exception, SystemExit) as error:  # whatever a library raises
            kind = "" if isinstance(error, RollstreamError) else f"{type(error).__name__}: "
            self.give_up(one_line(f"{kind}{error}", 500))

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._busy_since = time.monotonic()
        yield
        self._busy_since = None


@dataclass
class MetricsForwarder:
    log: RunLog
    sinks: Sequence[SinkThread]
    notify: Notify

    def __post_init__(self) -> None:
        self._reported: set[str] = set()

    async def run(self, is_over: Callable[[], bool]) -> None:
        """Forwards until the run is over or no sink is left. A cancel first sends the rest."""
        deadline = math.inf
        async with Monitor.open(self.log) as monitor:
            try:
                await self._catch_up(monitor)
                while self._check_sinks() and not is_over():
                    self._offer(await monitor.poll(_POLL_SECONDS))
                await self._read_the_rest(monitor)
            except asyncio.CancelledError:
                deadline = time.monotonic() + LEAVE_SECONDS
                await self._read_the_rest(monitor)
            finally:
                await self._close(deadline)

    async def _catch_up(self, monitor: Monitor) -> None:
        points = []
        try:
            async for news in monitor.catch_up():
                if isinstance(news, Point):
                    points.append(news)
        finally:  # the monitor has moved past them, even if this is cancelled
            self._offer(points)

    async def _read_the_rest(self, monitor: Monitor) -> None:
        try:
            await asyncio.wait_for(self.log.ends(Topic.METRICS), _BROKER_SECONDS)
        except TimeoutError:  # an embedded broker goes with its `up`, some time after the last step
            return
        try:
            await asyncio.wait_for(self._catch_up(monitor), _BROKER_SECONDS)
        except TimeoutError:
            raise RollstreamError("stopped before all of the run's metrics were read") from None

    async def _close(self, deadline: float) -> None:
        for sink in self.sinks:
            sink.close()
        while self._check_sinks():
            await asyncio.sleep(0.02)
            for sink in self.sinks if time.monotonic() > deadline else ():
                sink.give_up(f"it did not finish within {LEAVE_SECONDS} s")

    def _offer(self, found: Iterable[News]) -> None:
        points = [each for each in found if isinstance(each, Point)]
        for sink in self.sinks:
            sink.offer(points)

    def _check_sinks(self) -> bool:
        """Gives up on stuck sinks, reports what is new, and says whether any still works."""
        working = any(sink.is_working for sink in self.sinks)
        for sink in self.sinks:
            sink.give_up_if_stuck(HANG_SECONDS)
            if sink.where:
                self._notify_once(f"{OPEN_PREFIX}{sink.name} at {sink.where}")
            if sink.failure:
                self._notify_once(f"{WARNING_PREFIX}the {sink.name} sink is off: {sink.failure}")
        return working

    def _notify_once(self, line: str) -> None:
        if line not in self._reported:
            self._reported.add(line)
            self.notify(line)
