"""Closing a partition's active segment, from which Kafka removes nothing."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from rollstream.log.parts import FILLER
from rollstream.log.run_log import RunLog
from rollstream.log.topic_settings import ROLL_MILLISECONDS, age_settings, read_settings
from rollstream.log.topics import Topic, configure_topic

_SMALL_SEGMENT = str(2**20)
_MAX_PADDING_BYTES = 2**27
_PADDING_KEY_BYTES = 2**17
_LAG = "max.compaction.lag.ms"


@dataclass
class Segments:
    _log: RunLog
    _topic: Topic
    _padding_bytes: int
    _padded: set[int] = field(default_factory=set)

    async def begin(self, partition: int) -> int:
        """Returns an offset in a segment that holds nothing from before the first call."""
        await asyncio.sleep(5 * ROLL_MILLISECONDS / 1000)
        padding = []
        if self._padding_bytes and partition not in self._padded:
            # One key, so that compaction keeps one copy.
            key = FILLER.ljust(_PADDING_KEY_BYTES)
            padding = [key] * (self._padding_bytes // len(key) + 2)
            self._padded.add(partition)
        return await self._log.write_tombstones(self._topic, partition, [*padding, FILLER])


@asynccontextmanager
async def short_segments(
    log: RunLog, topic: Topic, max_age: float | None, further: Mapping[str, str]
) -> AsyncIterator[Segments]:
    """A run's own broker closes segments by time.

    Another may refuse a short `segment.ms`, or raise it without a word as Redpanda does, so there
    the segments are also made small, and filled.
    """
    name, cluster = log.full_name(topic), log.cluster
    short = {"segment.ms": str(ROLL_MILLISECONDS), **further}
    usual = dict.fromkeys(further) | age_settings(max_age)
    size = 0
    if not cluster.security.is_generated:
        async with cluster.admin() as admin, cluster.bounded(f"read the settings of {name}"):
            found = await read_settings(admin, [name, other := log.full_name(Topic.WEIGHTS)])
        size = int(found[name].values.get("segment.bytes", 0))
        was_cut_short = found[name].own.get("segment.bytes") == _SMALL_SEGMENT
        usual["segment.bytes"] = found[other if was_cut_short else name].own.get("segment.bytes")
        short = {"segment.bytes": _SMALL_SEGMENT} | short
    taken = await configure_topic(cluster, name, short)
    size = size and int(taken.get("segment.bytes", size))
    if taken.get(_LAG) != further.get(_LAG):
        usual.pop(_LAG, None)  # the cluster's own minimum, which bounds when it compacts at last
    try:
        yield Segments(log, topic, size if size <= _MAX_PADDING_BYTES else 0)
    finally:
        await configure_topic(cluster, name, usual)
