"""Writing to `weights`, which only the newest trainer may do."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.errors import InvalidProducerEpoch, ProducerFenced

from rollstream.concurrency import background_tasks
from rollstream.log.parts import FILLER, TOMBSTONE
from rollstream.log.rights import transactional_id
from rollstream.log.run_log import RunLog, send
from rollstream.log.topics import Topic
from rollstream.schemas.errors import RollstreamError, RunFailed
from rollstream.schemas.records import Weights

Commit = Callable[[Weights], Awaitable[None]]

# Readers wait behind a dead trainer's open transaction until it times out.
_OPEN_SECONDS = 30
_FENCES = 50
MARKER_SECONDS = 3.0


@asynccontextmanager
async def fence(log: RunLog) -> AsyncIterator[Commit]:
    """Fences every earlier trainer, so the end of `weights` is final, and yields `commit`."""
    await end_open_transaction(log)
    async with _fencing_producer(log) as producer:
        committer = _Committer(log, producer)
        async with background_tasks(committer.replace_lost_marker):
            yield committer.commit


class _Committer:
    def __init__(self, log: RunLog, producer: AIOKafkaProducer) -> None:
        self._log, self._producer, self._topic = log, producer, log.full_name(Topic.WEIGHTS)
        self._lock = asyncio.Lock()
        self._unseen: int | None = None
        """The last commit's offset, until readers are known to get past it."""
        self._is_fenced = False

    async def commit(self, event: Weights) -> None:
        async with self._transaction(f"version {event.version}"):
            span = await send(self._producer, self._topic, 0, event)
        self._unseen = span.last

    async def replace_lost_marker(self) -> None:
        """A broker that is killed just after a commit may never write its marker.

        Readers then wait behind it, the masker too, so no next version would come to end it.
        """
        offset = self._unseen
        await asyncio.sleep(MARKER_SECONDS)
        if offset is None or offset != self._unseen:
            return
        if await _stable_end(self._log) <= offset:
            async with self._transaction("marker"):
                await self._producer.send_and_wait(
                    self._topic, None, FILLER, 0, headers=[TOMBSTONE]
                )
        elif offset == self._unseen:
            self._unseen = None

    @asynccontextmanager
    async def _transaction(self, what: str) -> AsyncIterator[None]:
        async with self._lock, self._log.cluster.bounded(f"commit {what}"):
            try:
                if self._is_fenced:  # the producer would fail an assertion
                    raise ProducerFenced
                async with self._producer.transaction():
                    yield
            except (ProducerFenced, InvalidProducerEpoch) as error:
                self._is_fenced = True
                raise RollstreamError(
                    f"another trainer has taken over, or this one stalled for {_OPEN_SECONDS} "
                    f"s, so its {what} was not committed"
                ) from error


async def end_open_transaction(log: RunLog) -> None:
    """Ends a transaction on `weights` whose marker was lost, which readers would wait behind.

    Kafka takes such a transaction for ended, so only the marker of a later one ends it.
    """
    name = log.full_name(Topic.WEIGHTS)
    for attempt in range(_FENCES):
        if await _is_settled(log):
            return
        # Each try raises the epoch, which is too low if Kafka's own state has lost its tail.
        async with _fencing_producer(log) as producer, log.cluster.bounded(f"write to {name}"):
            if attempt:
                with suppress(InvalidProducerEpoch, ProducerFenced):
                    await producer.begin_transaction()
                    await producer.send_and_wait(name, None, FILLER, 0, headers=[TOMBSTONE])
                    await producer.abort_transaction()
        await asyncio.sleep(0.1)  # for the marker
    raise RunFailed(
        f"{name} ends in a transaction that Kafka has forgotten: end it with "
        "`kafka-transactions.sh abort`, and the same command goes on from here"
    )


async def _is_settled(log: RunLog) -> bool:
    end = (await log.ends(Topic.WEIGHTS))[0]
    return end == 0 or await _stable_end(log) >= end


async def _stable_end(log: RunLog) -> int:
    """How far readers of `weights` get."""
    place = TopicPartition(log.full_name(Topic.WEIGHTS), 0)
    async with log.cluster.consumer() as committed, log.cluster.bounded(f"read {place.topic}"):
        return int((await committed.end_offsets([place]))[place])


def _fencing_producer(log: RunLog) -> AbstractAsyncContextManager[AIOKafkaProducer]:
    return log.cluster.producer(
        transactional_id=transactional_id(log.name), transaction_timeout_ms=_OPEN_SECONDS * 1000
    )


async def require_not_replaced(log: RunLog, own_version: int) -> None:
    """Raises if another trainer has committed. For drops and stops, which no fence guards."""
    if (newest := await log.newest_version()) > own_version:
        raise RollstreamError(f"another trainer has taken over, and is at version {newest}")
