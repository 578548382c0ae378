"""Reading one topic of a run, in the order of time."""

import asyncio
import heapq
import json
from collections.abc import AsyncIterator
from typing import Any

from rollstream.log.parts import Entry
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.runs.attach import AttachedRun
from rollstream.schemas import wire
from rollstream.schemas.conversations import ConversationRecord
from rollstream.schemas.errors import BadRecord
from rollstream.schemas.records import Weights

LAST_RECORDS = 10


async def read_topic(
    run: AttachedRun, topic: Topic, group: str | None, *, from_start: bool, follow: bool = False
) -> AsyncIterator[Entry]:
    """The last few records, or all, or all of one group. Then new ones, until the run is over."""
    ends = await run.log.ends(topic)
    history = _everything if from_start or group is not None else _last_few
    async for entry in history(run.log, topic, ends):
        if _concerns(entry, group):
            yield entry
    if follow and not run.is_over():
        async with run.log.reader(topic, ends, skip_deleted=True) as reader:
            while not run.is_over():
                for entry in await reader.poll(0.5):
                    if _concerns(entry, group):
                        yield entry


def as_dict(entry: Entry) -> dict[str, Any]:
    """The record in its JSON form."""
    if isinstance(entry.record, BadRecord):
        fault = {"reason": entry.record.reason, "detail": str(entry.record)}
        return {"type": "unreadable", "time": entry.time, "key": entry.key} | fault
    return dict(json.loads(wire.to_json(entry.record)))


def _concerns(entry: Entry, group: str | None) -> bool:
    if group is None:
        return True
    if isinstance(entry.record, Weights):
        return group in entry.record.groups
    if isinstance(entry.record, ConversationRecord):
        return group in (entry.record.conversation, entry.record.name)
    return bool(getattr(entry.record, "group", entry.key) == group)


async def _everything(log: RunLog, topic: Topic, ends: dict[int, int]) -> AsyncIterator[Entry]:
    """Merges the partitions by time."""
    scans = {p: log.scan(topic, {p: start}, ends) for p, start in (await log.starts(topic)).items()}
    heads: list[tuple[float, int, Entry]] = []

    async def advance(partition: int) -> None:
        if entry := await anext(scans[partition], None):
            heapq.heappush(heads, (entry.time, partition, entry))

    await asyncio.gather(*map(advance, scans))
    while heads:
        _, partition, entry = heapq.heappop(heads)
        yield entry
        await advance(partition)


async def _last_few(log: RunLog, topic: Topic, ends: dict[int, int]) -> AsyncIterator[Entry]:
    entries = []
    for partition, end in ends.items():
        entries += await log.scan_back(topic, partition, end, lambda e: len(e) >= LAST_RECORDS)
    for entry in sorted(entries, key=lambda entry: entry.time)[-LAST_RECORDS:]:
        yield entry
