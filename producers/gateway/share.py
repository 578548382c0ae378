"""The partitions of `turns` that this gateway reads: its own, and those that a request needs.

Nothing here decides what is correct. Any number of gateways may read and write a partition at
once, so they need not agree on who is alive: a difference only costs a second reading.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from typing import NoReturn, Self

from aiohttp import web

from rollstream.concurrency import background_tasks
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.errors import LogDown
from rollstream.producers.gateway.peers import PeerGateway, PeerGateways
from rollstream.producers.gateway.placement import divide
from rollstream.producers.gateway.turn_log import KafkaTurnLog
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.records import Start

_TICK_SECONDS = 0.1
# A request's last records are written after it has ended.
_LINGER_SECONDS = 15
_UNCLAIMED_SECONDS = 5
_RETRY_SECONDS = 1


class Share:
    def __init__(
        self, gateway: GatewayContext, turn_log: KafkaTurnLog, peers: PeerGateways
    ) -> None:
        self.turn_log, self.peers = turn_log, peers
        self.assigned: list[int] = []
        """Its part, if the partitions are divided among those that serve."""
        self._settings = gateway.settings
        self._all = range(turn_log.partitions)
        self._members: dict[str, PeerGateway] | None = None
        self._division: list[PeerGateway | None] = []
        self._unclaimed_since: dict[int, float] = {}
        self._users: Counter[int] = Counter()
        self._needed_until = dict.fromkeys(self._all, 0.0)
        self._loading: dict[int, asyncio.Event] = {}
        self._readers: dict[asyncio.Task[None], set[int]] = {}

    @classmethod
    @asynccontextmanager
    async def open(
        cls, gateway: GatewayContext, turn_log: KafkaTurnLog, log: RunLog
    ) -> AsyncIterator[Self]:
        """Yields once it has read its own partitions."""
        await _require_first_count(log)
        share = cls(gateway, turn_log, PeerGateways(gateway, log.cluster.bootstrap))
        try:
            await share.peers.discover()
            share.redivide()
            await share._load(share.own)
            if not all(map(turn_log.holds, share.own)):
                raise RollstreamError(f"the gateway cannot read {log.full_name(Topic.TURNS)}")
            async with background_tasks(share._keep_up):
                yield share
        finally:
            readers = list(share._readers)
            for task in readers:
                task.cancel()
            await asyncio.gather(share.peers.close(), *readers, return_exceptions=True)

    @property
    def own(self) -> list[int]:
        return [partition for partition in self._all if self.peer_for(partition) is None]

    def peer_for(self, partition: int) -> PeerGateway | None:
        """The gateway that serves the partition, or None for this one."""
        peer, since = self._division[partition], self._unclaimed_since.get(partition)
        # Gateways that reach different others could each leave a partition to the next.
        unclaimed = since is not None and time.monotonic() - since > _UNCLAIMED_SECONDS
        return peer if peer and peer.reachable and not unclaimed else None

    def redivide(self) -> None:
        if (members := self.peers.serving) != self._members:
            owners = divide(len(self._all), [self.turn_log.writer, *members])
            self._members, self._division = members, list(map(members.get, owners))
            self.assigned = [p for p, peer in enumerate(self._division) if peer is None]
            self._unclaimed_since.clear()
        for partition, peer in enumerate(self._division):
            if peer and partition not in peer.share:
                self._unclaimed_since.setdefault(partition, time.monotonic())
            else:
                self._unclaimed_since.pop(partition, None)

    async def acquire(self, partitions: Collection[int]) -> None:
        """Has them in the store until `release`, which must follow even if this raises LogDown."""
        self._users.update(partitions)
        if all(map(self.turn_log.holds, partitions)):
            return
        if not self.turn_log.down:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._load(partitions), self._settings.log_timeout)
        if not all(map(self.turn_log.holds, partitions)):
            raise LogDown

    def release(self, partitions: Collection[int]) -> None:
        self._users.subtract(partitions)
        self._needed_until |= dict.fromkeys(partitions, time.monotonic() + _LINGER_SECONDS)

    async def _keep_up(self) -> NoReturn:
        while True:
            await self.peers.discover()
            self.redivide()
            self._begin_loading(own := self.own)
            for partition in self.turn_log.positions.keys() - own:
                if not self._users[partition] and time.monotonic() > self._needed_until[partition]:
                    self._let_go(partition)
            await asyncio.sleep(_TICK_SECONDS)

    async def _load(self, partitions: Collection[int]) -> None:
        """Returns once each is read, or has failed."""
        self._begin_loading(partitions)
        for ended in [self._loading[each] for each in partitions if each in self._loading]:
            await ended.wait()

    def _begin_loading(self, partitions: Collection[int]) -> None:
        if new := {p for p in partitions if not (self.turn_log.holds(p) or p in self._loading)}:
            self._loading |= dict.fromkeys(new, ended := asyncio.Event())
            # In the caller's context, it would keep that request in memory.
            task = asyncio.create_task(self._read(new, ended), context=Context())
            self._readers[task] = new
            task.add_done_callback(self._readers.pop)

    async def _read(self, partitions: set[int], loaded: asyncio.Event) -> None:
        """Follows them with one consumer, until the last is let go."""

        def end_loading() -> None:
            self._loading = {p: each for p, each in self._loading.items() if each is not loaded}
            loaded.set()

        try:
            async with self.turn_log.taking_up(partitions):
                end_loading()
                await asyncio.Event().wait()
        except RollstreamError as error:
            logging.getLogger("gateway").warning("%s", error)
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            end_loading()

    def _let_go(self, partition: int) -> None:
        self.turn_log.let_go(partition)
        for task, partitions in self._readers.items():
            if partition in partitions:
                partitions.remove(partition)
                if not partitions:
                    task.cancel()


SHARE = web.AppKey("share", Share)


async def _require_first_count(log: RunLog) -> None:
    """Refuses partitions that were added later: open conversations would be sought in them."""
    count, starts = log.partitions[Topic.TURNS], await log.records(Topic.CONTROL, Start)
    first = (starts[0].recipe.get("gateway") or {}).get("partitions", 1) if starts else count
    if first != count and any((await log.ends(Topic.TURNS)).values()):
        raise InputError(
            f"{log.full_name(Topic.TURNS)} has {count} partitions, and the run began with {first}. "
            "gateway.partitions cannot change during a run: start a new one"
        )
