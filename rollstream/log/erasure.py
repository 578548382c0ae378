"""Removing conversations from the topics, and from the broker's disk.

`turns` is compacted, so tombstones remove single messages there. The topics of the flow are not,
and lose a whole partition's history: what a stage still needs of it is written again first.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from rollstream.concurrency import gather_or_cancel
from rollstream.log.parts import FILLER
from rollstream.log.positions import Offsets, stage_snapshots
from rollstream.log.retention import delete_below
from rollstream.log.run_log import RunLog
from rollstream.log.topic_settings import ROLL_MILLISECONDS, age_settings, read_settings
from rollstream.log.topics import FLOW, STAGE_SOURCES, WITH_CONVERSATIONS, Topic, configure_topic
from rollstream.schemas.base import GroupRecord
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.records import Erasure, Weights
from rollstream.schemas.rollouts import Failure, Group, Sample, Trajectory

_SMALL_SEGMENT = str(2**20)
_MAX_PADDING_BYTES = 2**27
_PADDING_KEY_BYTES = 2**17
_LAG = "max.compaction.lag.ms"
_COMPACTION_SECONDS = 900  # beyond the 10 minutes for which Redpanda may keep a segment open


@dataclass
class Segments:
    """Closes a partition's active segment, from which Kafka removes nothing."""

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
    """Makes a topic's segments close quickly while the block lasts.

    A run's own broker closes them by time. Another may refuse a short `segment.ms`, or raise it
    without a word as Redpanda does, so there the segments are also made small, and filled.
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


async def limit_age(log: RunLog, max_age: float | None) -> None:
    """Sets the conversations' retention, with short segments: Kafka deletes only whole ones."""
    names = [log.full_name(topic) for topic in WITH_CONVERSATIONS]
    if max_age is None:
        # A run without an age needs no right to alter topics, and leaves others' settings alone.
        async with log.cluster.admin() as admin, log.cluster.bounded("read the topics' settings"):
            found = await read_settings(admin, names)
        names = [name for name in names if found[name].values["retention.ms"] != "-1"]
    for name in names:
        await configure_topic(log.cluster, name, age_settings(max_age))


async def delete_expired(log: RunLog, max_age: float) -> None:
    """Deletes old records once, for a cluster whose segments stay open past `limit_age`."""
    oldest = time.time() - 0.9 * max_age
    await delete_below(log, {t: await log.offsets_at(t, oldest) for t in WITH_CONVERSATIONS})
    await asyncio.sleep(0.1 * max_age)


async def erase_turns(log: RunLog, conversations: Collection[str], max_age: float | None) -> int:
    """Erases the conversations' messages, and returns their number once none can be read."""
    keys = await _message_keys(log, conversations)
    count = sum(map(len, keys.values()))
    eager = {"min.cleanable.dirty.ratio": "0", _LAG: str(ROLL_MILLISECONDS)}
    try:
        async with (
            short_segments(log, Topic.TURNS, max_age, eager) as segments,
            asyncio.timeout(_COMPACTION_SECONDS),
        ):
            while keys:
                for partition, own in keys.items():
                    await log.write_tombstones(Topic.TURNS, partition, own)
                await gather_or_cancel(map(segments.begin, keys))
                await asyncio.sleep(1)
                keys = await _message_keys(log, conversations)
    except TimeoutError:
        raise RollstreamError(
            f"the broker has not compacted {log.full_name(Topic.TURNS)} in {_COMPACTION_SECONDS} "
            "s, so these conversations can still be read there. It removes them at its next "
            "compaction, for which a managed cluster may take hours, and log.cleaner.enable must "
            "be on. Run this command again later: it ends once they are gone"
        ) from None
    return count


async def erase_groups(log: RunLog, groups: Collection[str], max_age: float | None) -> bool:
    """Erases the groups from the topics of the flow, and says whether those held any."""
    found = False
    for topic in FLOW:
        partitions = {
            entry.span.partition
            async for entry in log.scan(topic)
            if isinstance(entry.record, Trajectory | Failure | Group | Sample)
            and entry.record.group in groups
        }
        if partitions:
            async with short_segments(log, topic, max_age, {}) as segments:
                cut = {each: await segments.begin(each) for each in partitions}
            await _write_needed_again(log, topic, cut, groups)
            below = [cut.get(partition, 0) for partition in range(log.partitions[topic])]
            await log.write(Topic.CONTROL, Erasure(below={topic.value: below}))
            await delete_below(log, {topic: cut})
            found = True
    return found


async def _message_keys(log: RunLog, conversations: Collection[str]) -> dict[int, list[bytes]]:
    """By partition, the keys of the conversations' messages, with an unfinished record's parts."""
    ends = await log.ends(Topic.TURNS)
    keys: dict[int, list[bytes]] = {}
    async with log.reader(Topic.TURNS, await log.starts(Topic.TURNS)) as reader:
        async for message in reader.messages_until(ends):
            if (
                message.key
                and message.value
                and message.key.rpartition(b"/")[0].decode(errors="replace") in conversations
                # It names nothing but the id, and tells a gateway that is behind to let go.
                and ("stage", b"released") not in message.headers
            ):
                keys.setdefault(message.partition, []).append(message.key)
    return keys


async def _write_needed_again(
    log: RunLog, topic: Topic, cut: Offsets, erased: Collection[str]
) -> None:
    """Repeats the records below the cut that a reader still needs. Repeats are harmless."""
    starts, done = await log.starts(topic), set(erased)
    needed: Offsets = {}
    if stage := next((name for name, source in STAGE_SOURCES.items() if source == topic), None):
        needed = {p: each.reread_from for p, each in (await stage_snapshots(log, stage)).items()}
    elif event := await log.newest(Topic.WEIGHTS, Weights):
        needed = dict(enumerate(event.trainer.offsets))
        done.update(event.trainer.trained)
    firsts = {partition: max(starts[partition], needed.get(partition, 0)) for partition in cut}
    # Beyond the cut, for a record whose parts lie on both sides of it.
    async for entry in log.scan(topic, firsts):
        record, doomed = entry.record, entry.span.first < cut[entry.span.partition]
        if doomed and isinstance(record, GroupRecord) and record.group not in done:
            await log.write(topic, record, entry.span.partition)
