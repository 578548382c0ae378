"""Reading `samples` in stripes, so that several processes each fetch and decode only a part.

A stripe is a range of offsets in one partition. A record belongs to the stripe in which it begins.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Self

from aiokafka import AIOKafkaConsumer

from rollstream.log.parts import Assembler, Entry, Message
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic


@dataclass
class StripePosition:
    """A process's place in one partition."""

    assembler: Assembler = field(default_factory=Assembler)
    offset: int = 0


class Stripes:
    def __init__(self, reader: Reader, consumer: AIOKafkaConsumer) -> None:
        self._reader, self._consumer = reader, consumer
        self._partitions = {each.partition: each for each in consumer.assignment()}
        consumer.pause(*self._partitions.values())
        self.fetches = self.messages = 0

    @classmethod
    @asynccontextmanager
    async def open(cls, log: RunLog, needed: bool = True) -> AsyncIterator[Self | None]:
        if not needed:
            yield None
            return
        starts = dict.fromkeys(range(log.partitions[Topic.SAMPLES]), 0)
        async with log.reader(Topic.SAMPLES, starts) as reader:
            # A broker then answers with the one batch of messages that holds the offset.
            reader._consumer._fetcher._max_partition_fetch_bytes = 1
            yield cls(reader, reader._consumer)

    async def read(
        self,
        stripes: Mapping[int, Sequence[range]],
        ends: Mapping[int, int],
        positions: dict[int, StripePosition],
    ) -> list[Entry]:
        """The records that begin in these stripes, which are in order in each partition.

        It follows a record beyond its stripe, up to `ends`. One that is still unfinished there
        stays in `positions`, and the next call goes on with it.
        """
        entries: list[Entry] = []
        for partition, end in ends.items():
            at, own = positions.setdefault(partition, StripePosition()), stripes.get(partition, ())
            for stripe in (*own, range(end, end)):
                while True:
                    if at.assembler.first_unfinished is None:
                        at.offset = max(at.offset, stripe.start)
                    if at.offset >= stripe.stop:
                        break
                    for message in await self._fetch(partition, at.offset):
                        if message.offset < end:
                            is_own = any(message.offset in each for each in own)
                            entries += at.assembler.add(message, may_begin=is_own)
                    at.offset = min(self._reader.positions[partition], end)
        return entries

    async def _fetch(self, partition: int, offset: int) -> list[Message]:
        place, reader = self._partitions[partition], self._reader
        self._consumer.seek(place, offset)
        reader.positions[partition] = offset
        self._consumer.resume(place)
        try:
            messages = await reader.advance()
        finally:
            self._consumer.pause(place)  # before the consumer can fetch ahead
        self.fetches, self.messages = self.fetches + 1, self.messages + len(messages)
        return messages
