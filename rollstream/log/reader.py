"""Reading a topic from known offsets, outside any consumer group."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from rollstream.log.cluster import Cluster
from rollstream.log.parts import Assembler, Entry, Message
from rollstream.schemas.errors import RecordsGone
from rollstream.schemas.records import Span


def as_message(raw: ConsumerRecord) -> Message:
    time = (raw.timestamp or 0) / 1000
    return Message(raw.partition, raw.offset, time, raw.key, raw.value, raw.headers or ())


class Reader:
    def __init__(
        self,
        cluster: Cluster,
        consumer: AIOKafkaConsumer,
        topic: str,
        starts: Mapping[int, int],
        erased_below: Callable[[], Awaitable[dict[int, int]]] | None = None,
    ) -> None:
        self._erased_below = erased_below
        self._cluster = cluster
        self._consumer = consumer
        self._topic = topic
        self._assemblers = {partition: Assembler() for partition in starts}
        self.positions = dict(starts)
        """The next offset to be read in each partition."""
        self.batch_limit: int | None = None
        """The most messages that one poll gives. One fetch of small ones unpacks to far more."""
        self.bytes_read = 0
        self.passes_over_erased = True
        """Otherwise it raises RecordsGone there too."""
        # Once a partition's records have lain unread this long, aiokafka fetches the others alone.
        # If those are empty, that fetch waits out its time and holds up the busy one's next.
        consumer._fetcher._prefetch_backoff = 3600
        consumer.assign([TopicPartition(topic, partition) for partition in starts])
        for partition, offset in starts.items():
            consumer.seek(TopicPartition(topic, partition), offset)

    def restart_offsets(self) -> list[int]:
        """By partition, where another reader must start to see all that this one has not."""
        return [
            position if (first := self._assemblers[partition].first_unfinished) is None else first
            for partition, position in sorted(self.positions.items())
        ]

    def pause(self, partition: int) -> None:
        """Fetches no more of this partition."""
        self._consumer.pause(TopicPartition(self._topic, partition))

    def go_on_from(self, other: "Reader") -> None:
        """Takes over another reader's places, and the records that it has in part."""
        self._assemblers |= other._assemblers
        for partition, offset in other.positions.items():
            self._seek(partition, offset)

    async def fetch_at(self, partition: int, offset: int) -> list[Message]:
        """What one fetch from there gives, for a reader whose partitions are all paused."""
        self._seek(partition, offset)
        self._consumer.resume(TopicPartition(self._topic, partition))
        try:
            return await self.advance()
        finally:
            self.pause(partition)  # before the consumer can fetch ahead

    async def poll(self, timeout: float) -> list[Entry]:
        """Whatever has arrived, after waiting up to `timeout` seconds for something."""
        return self._assemble(await self.poll_messages(timeout))

    async def until(self, ends: Mapping[int, int]) -> AsyncIterator[Entry]:
        """Every entry up to these offsets, and perhaps a few beyond them."""
        while not self.reached(ends):
            for entry in self._assemble(await self.advance()):
                yield entry

    async def select(self, ends: Mapping[int, int], key: str | None) -> AsyncIterator[Entry]:
        """The entries that end below these offsets and have this key. No other is decoded."""
        async for message in self.messages_until(ends):
            has_key = key is None or message.key == key.encode()
            if has_key and message.offset < ends[message.partition]:
                for entry in self._assemblers[message.partition].add(message):
                    yield entry

    async def at(self, partition: int, spans: Sequence[Span]) -> AsyncIterator[Entry]:
        """The entries in these places, sorted by their first offset. It seeks over the gaps."""
        wanted, firsts = set(spans), {span.first for span in spans}
        assembler = self._assemblers[partition]
        for span in spans:
            if span.first > self.positions[partition]:
                self._seek(partition, span.first)
            async for message in self.messages_until({partition: span.last + 1}):
                is_part = any(name == "part" for name, _ in message.headers)
                for entry in assembler.add(message) if is_part or message.offset in firsts else ():
                    if entry.span in wanted:
                        yield entry

    async def messages_until(self, ends: Mapping[int, int]) -> AsyncIterator[Message]:
        while not self.reached(ends):
            for message in await self.advance():
                yield message

    def reached(self, ends: Mapping[int, int]) -> bool:
        return all(self.positions[partition] >= end for partition, end in ends.items())

    async def advance(self) -> list[Message]:
        """Waits until a position moves, which it also does over a transaction's marker."""
        before = dict(self.positions)
        async with self._cluster.bounded(f"read {self._topic}"):
            while True:
                messages = await self.poll_messages(0.02)
                if self.positions != before:
                    return messages

    async def poll_messages(self, timeout: float) -> list[Message]:
        try:
            batches = await self._consumer.getmany(
                timeout_ms=int(timeout * 1000), max_records=self.batch_limit
            )
        except OffsetOutOfRangeError as error:
            if self.passes_over_erased and await self._pass_over_erased():
                return []
            places = ", ".join(
                f"{at} in partition {p.partition}" for p, at in error.args[0].items()
            )
            raise RecordsGone(
                f"records of {self._topic} that the run still needs are gone: it has no offset "
                f"{places}. They were deleted, or the broker has lost its last writes"
            ) from error
        for assigned in self._consumer.assignment():
            self.positions[assigned.partition] = await self._consumer.position(assigned)
        messages = [as_message(raw) for batch in batches.values() for raw in batch]
        self.bytes_read += sum(len(message.value or b"") for message in messages)
        return messages

    async def _pass_over_erased(self) -> bool:
        erased = await self._erased_below() if self._erased_below else {}
        ahead = {p: erased[p] for p, at in self.positions.items() if erased.get(p, 0) > at}
        for partition, offset in ahead.items():
            self._seek(partition, offset)
        return bool(ahead)

    def _seek(self, partition: int, offset: int) -> None:
        self._consumer.seek(TopicPartition(self._topic, partition), offset)
        self.positions[partition] = offset

    def _assemble(self, messages: list[Message]) -> list[Entry]:
        return [e for m in messages for e in self._assemblers[m.partition].add(m)]
