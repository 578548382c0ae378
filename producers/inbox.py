"""A worker's share of `tasks`. A ticket stays unread, for its next owner, until it is done."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Self

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import KafkaError

from rollstream.log.cluster import SESSION_SECONDS
from rollstream.log.parts import Assembler
from rollstream.log.reader import as_message
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.events import Span, Ticket
from rollstream.schemas.rollouts import Expiry, Failure, Trajectory


@dataclass(frozen=True)
class Claim:
    ticket: Ticket
    span: Span
    inherited: bool
    """It was on the log before this worker got the partition, so another may have begun it."""


class Inbox(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, log: RunLog, consumer: AIOKafkaConsumer) -> None:
        self._log = log
        self._consumer = consumer
        self._assemblers: dict[int, Assembler] = defaultdict(Assembler)
        self._ends_when_assigned: dict[int, int] = {}
        self._unfinished: set[Span] = set()
        self._read_to: dict[int, int] = {}
        self._committed: dict[TopicPartition, int] = {}

    @classmethod
    @asynccontextmanager
    async def open(cls, log: RunLog) -> AsyncIterator[Self]:
        async with log.cluster.consumer(
            group_id=f"{log.name}.rollout",
            auto_offset_reset="earliest",
            session_timeout_ms=SESSION_SECONDS * 1000,
            heartbeat_interval_ms=1000,
        ) as consumer:
            inbox = cls(log, consumer)
            consumer.subscribe([log.full_name(Topic.TASKS)], listener=inbox)
            yield inbox

    async def on_partitions_revoked(self, revoked: list[TopicPartition]) -> None:
        """Running rollouts go on: the grouper takes the first attempt that fills a slot."""

    async def on_partitions_assigned(self, assigned: list[TopicPartition]) -> None:
        self._ends_when_assigned = await self._log.ends(Topic.TASKS)
        self._assemblers.clear()
        self._read_to.clear()

    async def poll(self) -> list[Claim]:
        await self._commit()
        batches = await self._consumer.getmany(timeout_ms=500)
        claims, rejections = [], []
        for message in (as_message(raw) for batch in batches.values() for raw in batch):
            self._read_to[message.partition] = message.offset + 1
            inherited_below = self._ends_when_assigned.get(message.partition, message.offset + 1)
            for entry in self._assemblers[message.partition].add(message):
                if not isinstance(entry.record, Ticket):
                    rejections.append(entry.rejection("rollout", entry.fault()))
                elif entry.span not in self._unfinished:
                    self._unfinished.add(entry.span)
                    claims.append(Claim(entry.record, entry.span, message.offset < inherited_below))
        for rejection in rejections:
            await self._log.write(Topic.DROPS, rejection)
        return claims

    async def missing_slots(self, claim: Claim) -> list[int]:
        """Leaves out the rollouts that are on the log already, so none is made twice."""
        ticket = claim.ticket
        missing = set(range(ticket.group_size))
        if claim.inherited:
            home = self._log.partition_of(Topic.TRAJECTORIES, ticket.group)
            async for entry in self._log.scan(
                Topic.TRAJECTORIES, {home: ticket.trajectories_offset}
            ):
                record = entry.record
                if isinstance(record, Expiry) and record.group == ticket.group:
                    missing.clear()
                elif isinstance(record, Trajectory | Failure) and record.group == ticket.group:
                    missing -= {record.slot}
        return sorted(missing)

    def finish(self, claim: Claim) -> None:
        self._unfinished.discard(claim.span)

    async def _commit(self) -> None:
        offsets = {}
        for assigned in self._consumer.assignment():
            partition = assigned.partition
            if partition in self._read_to:
                needed = [self._read_to[partition], self._assemblers[partition].first_unfinished]
                needed += [span.first for span in self._unfinished if span.partition == partition]
                offsets[assigned] = min(offset for offset in needed if offset is not None)
        if offsets and offsets != self._committed:
            # A commit that a rebalance refuses costs the next owner a look at the log, no more.
            with suppress(KafkaError):
                await self._consumer.commit(offsets)
                self._committed = offsets
