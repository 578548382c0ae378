"""How far a run's readers have got, as the log itself records it."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable

from aiokafka import TopicPartition

from rollstream.log.parts import Entry
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import STAGE_SOURCES, Topic, changelog_name
from rollstream.schemas.conversations import ConversationRecord
from rollstream.schemas.records import Snapshot, Span, Ticket

Offsets = dict[int, int]


async def highest_ticket(log: RunLog) -> Ticket | None:
    """The dispatcher's latest ticket, which holds its state."""
    newest = await log.last(Topic.TASKS, Ticket, await log.ends(Topic.TASKS))
    return max(newest, key=_order, default=None)


async def tickets_since(log: RunLog, issued: int) -> list[tuple[Ticket, Span]]:
    """The tickets whose `next_number` is at least this, in the order of their writing."""

    def enough(entries: list[Entry]) -> bool:
        return any(ticket.next_number < issued for ticket in only(Ticket, entries))

    ends = await log.ends(Topic.TASKS)
    scans = [log.scan_back(Topic.TASKS, partition, end, enough) for partition, end in ends.items()]
    found = [
        (entry.record, entry.span)
        for entries in await asyncio.gather(*scans)
        for entry in entries
        if isinstance(entry.record, Ticket) and entry.record.next_number >= issued
    ]
    return sorted(found, key=lambda each: _order(each[0]))


async def history_tickets(log: RunLog, last: Ticket | None) -> list[tuple[Ticket, Span]]:
    """The tickets that hold what task selection remembered when it issued the `last`."""
    state = last.dispatcher.selection if last else None
    return await tickets_since(log, state.history.since) if state else []


def _order(ticket: Ticket) -> tuple[int, float]:
    return ticket.next_number, ticket.dispatcher.clock


async def open_conversations_from(log: RunLog, partitions: Iterable[int] | None = None) -> Offsets:
    """Where a new gateway starts to read these partitions of `turns`, by default all."""
    starts, ends = await log.starts(Topic.TURNS), await log.ends(Topic.TURNS)

    async def start_of(partition: int) -> tuple[int, int]:
        newest = await log.last(Topic.TURNS, ConversationRecord, {partition: ends[partition]})
        return partition, max([starts[partition], *(each.reread_from for each in newest)])

    return dict(await asyncio.gather(*map(start_of, starts if partitions is None else partitions)))


async def stage_snapshots(log: RunLog, stage: str) -> dict[int, Snapshot]:
    """By partition, the highest snapshot, which is where a new owner starts."""
    highest = dict.fromkeys(range(log.partitions[STAGE_SOURCES[stage]]), Snapshot())
    async for partition, _, value in _stage_entries(log, stage, "snapshot"):
        snapshot = Snapshot.model_validate_json(value)
        if snapshot.position > highest[partition].position:
            highest[partition] = snapshot
    return highest


async def closed_by(log: RunLog, stage: str) -> set[str]:
    """The groups that the stage has lately marked as closed."""
    return {group async for _, group, _ in _stage_entries(log, stage, "closed")}


async def _stage_entries(
    log: RunLog, stage: str, kind: str
) -> AsyncIterator[tuple[int, str, bytes]]:
    """The partition, name and value of each that its changelog holds."""
    name = changelog_name(log.name, stage)
    starts = dict.fromkeys(range(log.partitions[STAGE_SOURCES[stage]]), 0)
    ends = await log.ends_of(name, len(starts))
    async with log.cluster.consumer() as consumer:
        async for message in Reader(log.cluster, consumer, name, starts).messages_until(ends):
            prefix, key = f"{message.partition}/{kind}/", message.key or b""
            if message.value and key.startswith(f'"{prefix}'.encode()):
                yield message.partition, json.loads(key).removeprefix(prefix), message.value


async def group_offsets(log: RunLog) -> dict[str, dict[Topic, Offsets]]:
    """What each consumer group named `<run>.NAME` has committed, by NAME."""
    prefix = f"{log.name}."
    topics = {log.full_name(topic): topic for topic in Topic}
    committed: dict[str, dict[Topic, Offsets]] = {}
    async with log.cluster.admin() as admin, log.cluster.bounded("list the run's readers"):
        for group, *_ in await admin.list_consumer_groups():
            if group.startswith(prefix):
                own = committed[group.removeprefix(prefix)] = {}
                for place, commit in (await admin.list_consumer_group_offsets(group)).items():
                    if place.topic in topics and commit.offset >= 0:
                        own.setdefault(topics[place.topic], {})[place.partition] = commit.offset
    return committed


async def committed_offsets(log: RunLog, role: str, topic: Topic) -> Offsets:
    """What a role's consumer group has committed. It waits for a starting coordinator."""
    places = [TopicPartition(log.full_name(topic), p) for p in range(log.partitions[topic])]
    async with (
        log.cluster.consumer(group_id=f"{log.name}.{role}") as consumer,
        log.cluster.bounded(f"find how far the {role} has read"),
    ):
        offsets = [await consumer.committed(place) for place in places]
    return {partition: offset or 0 for partition, offset in enumerate(offsets)}
