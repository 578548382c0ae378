"""Reads `metrics` from its start, and hands the points to every sink."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from rollstream.consumers.sinks.outlet import Outlet
from rollstream.consumers.sinks.points import Point, Points
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.errors import RollstreamError

WARNING_PREFIX = "warning: "
OPEN_PREFIX = "sending metrics to "
HANG_SECONDS = 120
"""Longer than W&B takes to give up on its server, which it explains better than we can."""
LEAVE_SECONDS = 10
"""From an interrupt to the end."""
_POLL_SECONDS = 0.2
_BROKER_SECONDS = 3


class Relay:
    def __init__(
        self, log: RunLog, points: Points, outlets: Sequence[Outlet], say: Callable[[str], None]
    ) -> None:
        self._log = log
        self._points = points
        self._outlets = outlets
        self._say = say
        self._said: set[str] = set()

    async def run(self, is_over: Callable[[], bool]) -> None:
        """Until the run is over or no sink is left. If it is cancelled, it first sends the rest."""
        starts, deadline = await self._log.starts(Topic.METRICS), math.inf
        async with self._log.reader(Topic.METRICS, starts, skip_deleted=True) as reader:
            try:
                await self._read_to(reader, await self._log.ends(Topic.METRICS))
                while self._look_after_outlets() and not is_over():
                    self._offer(map(self._points.add, await reader.poll(_POLL_SECONDS)))
                await self._read_the_rest(reader)
            except asyncio.CancelledError:
                deadline = time.monotonic() + LEAVE_SECONDS
                await self._read_the_rest(reader)
            finally:
                await self._close(deadline)

    async def _read_to(self, reader: Reader, ends: Mapping[int, int]) -> None:
        points = []
        try:
            async for entry in reader.until(ends):
                if point := self._points.add(entry):
                    points.append(point)
        finally:  # the reader has moved past them, even if this is cancelled
            self._offer(points)

    async def _read_the_rest(self, reader: Reader) -> None:
        try:
            ends = await asyncio.wait_for(self._log.ends(Topic.METRICS), _BROKER_SECONDS)
        except TimeoutError:  # an embedded broker goes with its `up`, some time after the last step
            return
        try:
            await asyncio.wait_for(self._read_to(reader, ends), _BROKER_SECONDS)
        except TimeoutError:
            raise RollstreamError("stopped before all of the run's metrics were read") from None

    async def _close(self, deadline: float) -> None:
        for outlet in self._outlets:
            outlet.close()
        while self._look_after_outlets():
            await asyncio.sleep(0.02)
            for outlet in self._outlets if time.monotonic() > deadline else ():
                outlet.give_up(f"it did not finish within {LEAVE_SECONDS} s")

    def _offer(self, found: Iterable[Point | None]) -> None:
        points = [point for point in found if point]
        for outlet in self._outlets:
            outlet.offer(points)

    def _look_after_outlets(self) -> bool:
        """Whether any still works."""
        working = any(outlet.is_working for outlet in self._outlets)
        for outlet in self._outlets:
            outlet.give_up_if_stuck(HANG_SECONDS)
            if outlet.where:
                self._say_once(f"{OPEN_PREFIX}{outlet.name} at {outlet.where}")
            if outlet.failure:
                self._say_once(f"{WARNING_PREFIX}the {outlet.name} sink is off: {outlet.failure}")
        return working

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._say(line)
