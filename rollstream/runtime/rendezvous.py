"""Trainer ranks on several hosts find each other on `metrics`, so no launcher needs an address.

Each calls until rank 0 has heard all and names a place. A later call means that a rank has
started again, which no socket may ever show, so the ranks that had met give up.
"""

import asyncio
import os
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

from rollstream.concurrency import first_to_end
from rollstream.log.addresses import interface_of, own_address
from rollstream.log.ports import free_ports
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.records import Metric

T = TypeVar("T")

CALL_SECONDS = 1.0
_NOTICE_SECONDS = 60


class Rendezvous:
    def __init__(self, log: RunLog, reader: Reader, rank: int, size: int) -> None:
        self._log, self._reader, self._rank, self._size = log, reader, rank, size
        # Not the process id, which a restarted container has again.
        self._callers = {rank: secrets.token_hex(8)}
        self._unread: list[Metric] = []

    async def find_place(self, host: str) -> str:
        """Waits for all ranks, and returns `HOST:PORT` of rank 0."""
        called = noticed = time.monotonic()
        await self._write("call", self._callers[self._rank])
        while self._rank or len(self._callers) < self._size:
            heard = await self._hear()
            while heard:
                record = heard.pop(0)
                if record.name == "call" and self._rank_of(record) != self._rank:
                    self._callers[self._rank_of(record)] = record.message
                elif record.name == "meeting" and self._rank:
                    self._callers[0], _, place = record.message.partition(" ")
                    self._unread = heard
                    return place
            if time.monotonic() - called > CALL_SECONDS:
                called = time.monotonic()
                await self._write("call", self._callers[self._rank])
            if called - noticed > _NOTICE_SECONDS:
                noticed = float("inf")
                absent = sorted(set(range(self._size)) - self._callers.keys())
                await self._log.report("trainer", "notice", f"waiting for the ranks {absent}")
        place = f"{host}:{free_ports(1, host)[0]}"
        await self._write("meeting", f"{self._callers[0]} {place}")
        return place

    async def fail_on_newcomer(self) -> NoReturn:
        while True:
            for record in await self._hear():
                rank = self._rank_of(record)
                # Only rank 0 has heard everybody, and its end is the end of all.
                watched = record.name == "call" and 0 in (rank, self._rank)
                if watched and record.message != self._callers.get(rank):
                    raise RollstreamError(f"rank {rank} has started again, so all ranks must")

    async def _hear(self) -> list[Metric]:
        records = self._unread or only(Metric, await self._reader.poll(CALL_SECONDS))
        self._unread = []
        ours = (r for r in records if r.role == "trainer" and r.name in ("call", "meeting"))
        return [record for record in ours if 0 <= self._rank_of(record) < self._size]

    async def _write(self, name: str, message: str) -> None:
        values = {"rank": float(self._rank)}
        metric = Metric(role="trainer", name=name, values=values, message=message)
        await self._log.write(Topic.METRICS, metric)

    @staticmethod
    def _rank_of(record: Metric) -> int:
        return int(record.values.get("rank", -1))


def needs_rendezvous() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "MASTER_ADDR" not in os.environ


async def after_rendezvous(log: RunLog, train: Callable[[], Coroutine[Any, Any, T]]) -> T:
    host = await asyncio.to_thread(own_address, log.cluster.bootstrap)
    ends = await log.ends(Topic.METRICS)
    async with log.reader(Topic.METRICS, ends, skip_deleted=True) as reader:
        rendezvous = Rendezvous(log, reader, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        place = await rendezvous.find_place(host)
        os.environ["MASTER_ADDR"], _, os.environ["MASTER_PORT"] = place.rpartition(":")
        # Gloo would take the address of the host's name, which is often loopback.
        if interface := interface_of(host):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        return await first_to_end(train(), rendezvous.fail_on_newcomer())
