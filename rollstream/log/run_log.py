"""One run's topics, as its roles read and write them."""

import asyncio
import os
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any, Self, TypeVar

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.errors import KafkaTimeoutError

from rollstream.log.cluster import Cluster
from rollstream.log.health_file import show_health
from rollstream.log.parts import TOMBSTONE, Entry, Headers, split
from rollstream.log.reader import Reader
from rollstream.log.topics import (
    OPTIONAL,
    STAGE_SOURCES,
    WITH_CONVERSATIONS,
    Topic,
    changelog_name,
    partition_of,
)
from rollstream.retry import retry
from rollstream.schemas.base import Record
from rollstream.schemas.conversations import ConversationRecord
from rollstream.schemas.errors import InputError, RecordsGone
from rollstream.schemas.records import Erasure, Metric, Span, Start, Weights

R = TypeVar("R", bound=Record)

# Thousands of sends waiting on one producer make it crawl after an outage.
_SENDS_IN_FLIGHT = 64
LAUNCH_VARIABLE = "ROLLSTREAM_LAUNCH"
"""By this `up` knows the heartbeats of what it has started on another host."""


@dataclass(eq=False)
class RunLog:
    name: str
    cluster: Cluster
    _producer: AIOKafkaProducer
    _offsets: AIOKafkaConsumer
    partitions: Mapping[Topic, int]
    _sends: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_SENDS_IN_FLIGHT))
    _ready: bool = False
    _places: dict[tuple[Topic, int], asyncio.Semaphore] = field(default_factory=dict)

    @classmethod
    @asynccontextmanager
    async def open(cls, name: str, cluster: Cluster) -> AsyncIterator[Self]:
        partitions = await _partition_counts(name, cluster)
        if not all(count or topic in OPTIONAL for topic, count in partitions.items()):
            rights = f", or no right to see the topics {name}.*" * cluster.security.is_configured
            raise InputError(f"there is no run named {name!r} on {cluster.bootstrap}{rights}")
        # Uncommitted, so that a topic's end lies beyond a transaction that is still settling.
        offsets = cluster.consumer(isolation_level="read_uncommitted")
        async with cluster.producer() as producer, offsets as consumer:
            yield cls(name, cluster.patient(), producer, consumer, partitions)

    async def find_again(self, topic: Topic) -> bool:
        """Whether a topic exists by now that the run lacked when its log was opened."""
        count = (await _partition_counts(self.name, self.cluster))[topic]
        self.partitions = {**self.partitions, topic: count}
        return bool(count)

    def full_name(self, topic: Topic) -> str:
        return f"{self.name}.{topic}"

    def partition_of(self, topic: Topic, key: str) -> int:
        return partition_of(key, self.partitions[topic])

    def limit_batches(self, topic: Topic, records: int) -> None:
        """Puts at most so many records in one Kafka batch, which a reader can only fetch whole."""
        for partition in range(self.partitions[topic]):
            self._places[topic, partition] = asyncio.Semaphore(records)

    async def write(self, topic: Topic, record: Record, partition: int | None = None) -> Span:
        """Appends a record, and returns its place once the broker has all of it."""
        if partition is None:
            partition = self.partition_of(topic, record.key())
        place = self._places.get((topic, partition), nullcontext())
        async with place, self._sends, self.cluster.bounded(f"write to {self.full_name(topic)}"):
            return await send(self._producer, self.full_name(topic), partition, record)

    async def write_tombstones(self, topic: Topic, partition: int, keys: Sequence[bytes]) -> int:
        """Appends an empty message for each key, and returns the offset of the last."""
        messages = [(key, None) for key in keys]
        return await self.write_messages(self.full_name(topic), partition, messages, [TOMBSTONE])

    async def write_messages(
        self,
        name: str,
        partition: int,
        messages: Sequence[tuple[bytes, bytes | None]],
        headers: Headers = (),
    ) -> int:
        """Appends these keys and values in order, and returns the offset of the last."""
        async with self.cluster.bounded(f"write to {name}"):
            sent = [
                await self._producer.send(name, value, key, partition, headers=list(headers))
                for key, value in messages
            ]
            return int((await asyncio.gather(*sent))[-1].offset)

    async def report(self, role: str, name: str, message: str = "") -> None:
        """Writes a metric about this process. A heartbeat says if it has reported `ready`."""
        self._ready |= name == "ready"
        values = {"ready": float(self._ready)} if name == "heartbeat" else {}
        launch = os.environ.get(LAUNCH_VARIABLE)
        process = process_name(os.getpid()) + (f"@{launch}" if launch else "")
        metric = Metric(role=role, name=name, values=values, message=message, process=process)
        await self.write(Topic.METRICS, metric)
        if self._ready:
            show_health()

    async def starts(self, topic: Topic) -> dict[int, int]:
        doing, places = f"find the start of {self.full_name(topic)}", self._all_partitions(topic)
        offsets = await self._ask(doing, self._offsets.beginning_offsets, places)
        return {each.partition: offset for each, offset in offsets.items()}

    async def ends(self, topic: Topic) -> dict[int, int]:
        return await self.ends_of(self.full_name(topic), self.partitions[topic])

    async def ends_of(self, name: str, partitions: int) -> dict[int, int]:
        places = [TopicPartition(name, partition) for partition in range(partitions)]
        offsets = await self._ask(f"find the end of {name}", self._offsets.end_offsets, places)
        return {each.partition: offset for each, offset in offsets.items()}

    async def ends_of_each(self, topics: Sequence[Topic]) -> dict[Topic, int]:
        """The ends of topics with one partition, in one request."""
        ends = await self.ends_at([(topic, 0) for topic in topics])
        return {topic: end for (topic, _), end in ends.items()}

    async def ends_at(self, wanted: Sequence[tuple[Topic, int]]) -> dict[tuple[Topic, int], int]:
        """The ends of these partitions, in one request."""
        places = {TopicPartition(self.full_name(topic), p): (topic, p) for topic, p in wanted}
        doing = f"find the end of {self.full_name(wanted[0][0])}"
        offsets = await self._ask(doing, self._offsets.end_offsets, list(places))
        return {places[each]: offset for each, offset in offsets.items()}

    async def all_ends(self) -> dict[str, int]:
        """The end of every `TOPIC/PARTITION`, the stages' state included, in one request."""
        counts = {self.full_name(topic): count for topic, count in self.partitions.items()}
        for stage, source in STAGE_SOURCES.items():
            counts[changelog_name(self.name, stage)] = self.partitions[source]
        places = [TopicPartition(name, p) for name, count in counts.items() for p in range(count)]
        doing, prefix = "find the ends of the run's topics", f"{self.name}."
        offsets = await self._ask(doing, self._offsets.end_offsets, places)
        return {f"{at.topic.removeprefix(prefix)}/{at.partition}": n for at, n in offsets.items()}

    async def offsets_at(self, topic: Topic, time: float) -> dict[int, int]:
        """Where the records begin that were written at this time or later."""
        ends = await self.ends(topic)
        times = dict.fromkeys(self._all_partitions(topic), int(time * 1000))
        doing = f"search {self.full_name(topic)}"
        found = await self._ask(doing, self._offsets.offsets_for_times, times)
        return ends | {each.partition: hit.offset for each, hit in found.items() if hit}

    @asynccontextmanager
    async def reader(
        self, topic: Topic, starts: Mapping[int, int], *, skip_deleted: bool = False, **options: Any
    ) -> AsyncIterator[Reader]:
        """Opens a reader. `skip_deleted` is only for one that wants nothing but the news.

        `options` are those of aiokafka's consumer.
        """
        reset = "earliest" if skip_deleted else "none"
        erased = partial(self._erased_below, topic)
        async with self.cluster.consumer(auto_offset_reset=reset, **options) as consumer:
            yield Reader(self.cluster, consumer, self.full_name(topic), starts, erased)

    async def _erased_below(self, topic: Topic) -> dict[int, int]:
        """Where a partition now starts because of an erasure or `gateway.max_age`."""
        if topic == Topic.CONTROL:
            return {}
        starts, control = await self.starts(topic), [e async for e in self.scan(Topic.CONTROL)]
        ages = ((each.recipe.get("gateway") or {}).get("max_age") for each in only(Start, control))
        if topic in WITH_CONVERSATIONS and any(ages):
            return starts
        cuts = [each.below[topic] for each in only(Erasure, control) if topic in each.below]
        return {p: at for cut in cuts for p, below in enumerate(cut) if (at := starts[p]) <= below}

    async def scan(
        self,
        topic: Topic,
        starts: Mapping[int, int] | None = None,
        ends: Mapping[int, int] | None = None,
        key: str | None = None,
    ) -> AsyncIterator[Entry]:
        """The entries between two sets of offsets; by default, all that the topic holds now."""
        starts = await self.starts(topic) if starts is None else starts
        ends = await self.ends(topic) if ends is None else ends
        ends = {partition: ends[partition] for partition in starts}
        if all(starts[partition] >= end for partition, end in ends.items()):
            return
        async with self.reader(topic, starts) as reader:
            async for entry in reader.select(ends, key):
                yield entry

    async def records(
        self, topic: Topic, kind: type[R], starts: Mapping[int, int] | None = None
    ) -> list[R]:
        """The records of one kind that `scan` finds."""
        return [e.record async for e in self.scan(topic, starts) if isinstance(e.record, kind)]

    async def fetch(self, topic: Topic, kind: type[R], spans: Sequence[Span]) -> list[R]:
        """The records that lie in these places."""
        starts: dict[int, int] = {}
        ends: dict[int, int] = {}
        for span in spans:
            starts[span.partition] = min(span.first, starts.get(span.partition, span.first))
            ends[span.partition] = max(span.last + 1, ends.get(span.partition, 0))
        wanted = set(spans)
        found = {
            entry.span: entry.record
            async for entry in self.scan(topic, starts, ends)
            if entry.span in wanted and isinstance(entry.record, kind)
        }
        if missing := wanted - found.keys():
            raise RecordsGone(f"a record is missing from {topic} at {missing.pop()}")
        return [found[span] for span in spans]

    async def scan_back(
        self, topic: Topic, partition: int, end: int, enough: Callable[[list[Entry]], bool]
    ) -> list[Entry]:
        """The entries before `end`, in order, from as far back as it takes to have enough."""
        first = (await self.starts(topic))[partition]
        reach = 16
        while True:
            start = max(first, end - reach)
            entries = [e async for e in self.scan(topic, {partition: start}, {partition: end})]
            if start == first or enough(entries):
                return entries
            reach *= 4

    async def last(self, topic: Topic, kind: type[R], ends: Mapping[int, int]) -> list[R]:
        """The last record of a kind before each of these ends, where there is one."""
        scans = [
            self.scan_back(topic, partition, end, lambda entries: any(only(kind, entries)))
            for partition, end in ends.items()
        ]
        found = [only(kind, entries) for entries in await asyncio.gather(*scans)]
        return [records[-1] for records in found if records]

    async def newest(self, topic: Topic, kind: type[R]) -> R | None:
        """The last record of a kind on a topic with one partition."""
        return next(iter(await self.last(topic, kind, await self.ends(topic))), None)

    async def newest_version(self) -> int:
        """The last version that is committed, or 0."""
        event = await self.newest(Topic.WEIGHTS, Weights)
        return event.version if event else 0

    def _all_partitions(self, topic: Topic) -> list[TopicPartition]:
        return [TopicPartition(self.full_name(topic), p) for p in range(self.partitions[topic])]

    async def _ask(self, doing: str, request: Callable[..., Awaitable[Any]], places: object) -> Any:
        # aiokafka gives up on offsets after 40 s, long before an outage is over.
        async with self.cluster.bounded(doing):
            return await retry(partial(request, places), KafkaTimeoutError, pauses=repeat(0))


async def _partition_counts(run: str, cluster: Cluster) -> dict[Topic, int]:
    async with cluster.admin() as admin, cluster.bounded("list the run's topics"):
        described = await admin.describe_topics()
    found = {topic["topic"]: len(topic["partitions"]) for topic in described}
    return {topic: found.get(f"{run}.{topic}", 0) for topic in Topic}


def only(kind: type[R], entries: list[Entry]) -> list[R]:
    return [entry.record for entry in entries if isinstance(entry.record, kind)]


async def send(producer: AIOKafkaProducer, topic: str, partition: int, record: Record) -> Span:
    offsets = []
    for value, headers in split(record):
        key = record.key()
        if isinstance(record, ConversationRecord):  # compaction keeps one message for each key
            key += f"/{secrets.token_hex(8)}"
        sent = producer.send_and_wait(topic, value, key.encode(), partition, headers=list(headers))
        offsets.append((await sent).offset)
    # A broker that acknowledges a repeated send may give -1 for its offset.
    return Span(partition=partition, first=max(offsets[0], 0), last=max(offsets[-1], 0))


def process_name(pid: int) -> str:
    return f"{socket.gethostname()}:{pid}"
