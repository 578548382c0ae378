"""Keeping a run's topics below `kafka.keep_gb`.

At half the limit a bookmark names the newest checkpoint. At the limit, what lies before the
bookmark is deleted, and that checkpoint is kept, so the rest can still be replayed. No record is
deleted that recovery or a reader still needs, whatever the size.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete
from aiokafka.protocol.types import Array, Boolean, Int16, Int32, Int64, Schema, String

from rollstream.log.cluster import request_type
from rollstream.log.ledger import outcomes_below
from rollstream.log.positions import (
    Offsets,
    group_offsets,
    highest_ticket,
    history_tickets,
    open_conversations_from,
    stage_snapshots,
)
from rollstream.log.run_log import RunLog
from rollstream.log.topics import HELD_OUT_KEPT, HELD_OUT_TRIMMED, STAGE_SOURCES, Topic
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.records import (
    Bookmark,
    Checkpoint,
    Deleted,
    Evaluation,
    RetentionState,
    Ticket,
    Weights,
)

_CHECK_SECONDS = 5
_CHECKPOINT_WAIT_SECONDS = 600
# Their commits say nothing of what they need: tickets and snapshots do.
_OWN_GROUPS = {"rollout", *STAGE_SOURCES}
_TEXT = String("utf-8")
_REPLICAS = Array(("partition", Int32), ("size", Int64), ("lag", Int64), ("future", Boolean))
_TOPICS = Array(("name", _TEXT), ("replicas", _REPLICAS))
_FOLDERS = Array(("error_code", Int16), ("path", _TEXT), ("topics", _TOPICS))
_DescribeLogDirs = request_type(
    key=35,
    version=1,
    fields=Schema(("topics", Array(("name", _TEXT), ("partitions", Array(Int32))))),
    answer=Schema(("throttle_time_ms", Int32), ("folders", _FOLDERS)),
)


class Retention:
    """Deletes old records. The trainer calls it between commits, so no checkpoint vanishes."""

    def __init__(self, log: RunLog, limit_bytes: float, state: RetentionState) -> None:
        self._log = log
        self._limit = limit_bytes
        self._state = state
        self._due = time.monotonic() + _CHECK_SECONDS
        self._last_notice = ""
        self._failed_before = False

    @classmethod
    async def open(cls, log: RunLog, keep_gb: float) -> Self:
        state = await log.newest(Topic.CONTROL, RetentionState) or RetentionState()
        return cls(log, keep_gb * 1e9, state)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that replay needs."""
        bookmark = self._state.bookmark
        return [c for c in (self._state.replay_from, bookmark and bookmark.checkpoint) if c]

    async def replay_from(self, checkpoint: Checkpoint | None) -> None:
        """Records where replay starts, for a run that does not begin at version 0."""
        await self._record(checkpoint, None, self._state.deleted)

    async def trim_if_due(self, version: int, checkpoint: Checkpoint | None) -> None:
        if time.monotonic() < self._due:
            return
        try:
            await self.trim(version, checkpoint)
            self._failed_before = False
        except RollstreamError as error:
            if self._failed_before:  # once is a broker's restart
                await self._notice(f"old records were not deleted: {error}")
            self._failed_before = True
        self._due = time.monotonic() + _CHECK_SECONDS

    async def trim(self, version: int, checkpoint: Checkpoint | None) -> None:
        size, bookmark = await log_bytes(self._log), self._state.bookmark
        if size < (self._limit if bookmark else self._limit / 2):
            return
        if bookmark and bookmark.checkpoint == checkpoint and _is_recent(bookmark):
            return  # a new checkpoint frees far more
        if await self._log.newest_version() > version:
            return  # another trainer has taken over
        here = Bookmark(time=time.time(), checkpoint=checkpoint)
        if bookmark is None:
            await self._record(self._state.replay_from, here, self._state.deleted)
            return
        cut = await plan_cut(self._log, bookmark)
        deleted = await outcomes_below(self._log, self._state.deleted, cut.offsets, cut.floor)
        await self._record(bookmark.checkpoint or self._state.replay_from, here, deleted)
        await delete_below(self._log, cut.offsets)
        if cut.held_by and size > 1.5 * self._limit:
            await self._notice(f"the log is over kafka.keep_gb, and waits for {cut.held_by}")

    async def _record(
        self, base: Checkpoint | None, bookmark: Bookmark | None, deleted: Deleted
    ) -> None:
        state = RetentionState(replay_from=base, bookmark=bookmark, deleted=deleted)
        await self._log.write(Topic.CONTROL, state)
        self._state = state

    async def _notice(self, message: str) -> None:
        if message != self._last_notice:
            self._last_notice = message
            await self._log.report("trainer", "notice", message)


@dataclass
class Cut:
    offsets: dict[Topic, Offsets]
    """Everything below these can go."""
    floor: int
    held_by: str = ""

    def keep(self, topic: Topic, needed: Mapping[int, int], reader: str = "") -> None:
        for partition, offset in needed.items():
            if offset < self.offsets[topic][partition]:
                self.offsets[topic][partition] = offset
                self.held_by = reader or self.held_by


async def log_bytes(log: RunLog) -> int:
    """The size on disk of one replica of each of the run's partitions."""
    topics = [(log.full_name(topic), [*range(count)]) for topic, count in log.partitions.items()]
    sizes: dict[tuple[str, int], int] = {}
    async with log.cluster.admin() as admin, log.cluster.bounded("measure the run's topics"):
        for broker in (await admin.describe_cluster())["brokers"]:
            answer = await admin._send_request(_DescribeLogDirs(topics), broker["node_id"])
            if not answer.folders:  # how this version of the request is denied
                raise RollstreamError(
                    "measuring the topics needs the right Describe on the cluster"
                )
            for name, replicas in (topic for *_, found in answer.folders for topic in found):
                for partition, size, *_ in replicas:
                    sizes[name, partition] = max(size, sizes.get((name, partition), 0))
    return sum(sizes.values())


async def plan_cut(log: RunLog, bookmark: Bookmark) -> Cut:
    anchor_offset, anchor = await _event_of(log, bookmark.checkpoint)
    floor = anchor.trainer.floor if anchor else 0
    tickets, first_issued = await _tickets_from(log, floor)
    # Every group that was trained after the checkpoint keeps its whole life.
    horizon = min(bookmark.time, first_issued)
    spared = (Topic.CONTROL, Topic.KEYS, Topic.SYNTH)
    trimmed = [topic for topic in Topic if log.partitions[topic] and topic not in spared]
    cut = Cut({topic: await log.offsets_at(topic, horizon) for topic in trimmed}, floor)
    if bookmark.time - first_issued > _CHECKPOINT_WAIT_SECONDS:
        cut.held_by = f"ticket {floor}, which is still open"
    cut.keep(Topic.TASKS, tickets)
    if Topic.HELD_OUT in trimmed:
        cut.keep(Topic.HELD_OUT, await _held_out_from(log, cut.offsets[Topic.HELD_OUT]))

    samples = dict(enumerate(anchor.trainer.offsets)) if anchor else await log.starts(Topic.SAMPLES)
    cut.keep(Topic.SAMPLES, samples, "the trainer's next checkpoint")
    cut.keep(Topic.WEIGHTS, {0: anchor_offset})
    if ticket := await highest_ticket(log):
        cut.keep(Topic.WEIGHTS, {0: ticket.dispatcher.weights_offset}, "the dispatcher")
        cut.keep(Topic.DROPS, dict(enumerate(ticket.dispatcher.drops_offsets)), "the dispatcher")
        for _, span in await history_tickets(log, ticket):
            cut.keep(Topic.TASKS, {span.partition: span.first})
    cut.keep(Topic.TURNS, await open_conversations_from(log), "open conversations")
    for stage, source in STAGE_SOURCES.items():
        snapshots = await stage_snapshots(log, stage)
        cut.keep(source, {p: each.reread_from for p, each in snapshots.items()}, f"the {stage}")
    for group, committed in (await group_offsets(log)).items():
        for topic in committed.keys() & trimmed if group not in _OWN_GROUPS else ():
            cut.keep(topic, committed[topic], f"the consumer group {log.name}.{group}")

    # The ledger would take a group for open if its end were deleted before its rollouts.
    oldest = await _time_of_first(log, Topic.TRAJECTORIES, cut.offsets[Topic.TRAJECTORIES])
    for topic in (Topic.WEIGHTS, Topic.DROPS):
        cut.keep(topic, await log.offsets_at(topic, min(horizon, oldest)))
    return cut


def _is_recent(bookmark: Bookmark) -> bool:
    return time.time() - bookmark.time < _CHECKPOINT_WAIT_SECONDS


async def _event_of(log: RunLog, checkpoint: Checkpoint | None) -> tuple[int, Weights | None]:
    if checkpoint is not None:
        async for entry in log.scan(Topic.WEIGHTS):
            if isinstance(entry.record, Weights) and entry.record.version == checkpoint.version:
                return entry.span.first, entry.record
    return 0, None


async def _tickets_from(log: RunLog, floor: int) -> tuple[Offsets, float]:
    """Where the tickets from this number on begin, and when the first of them was issued."""
    offsets: Offsets = {}
    issued = time.time()
    async for entry in log.scan(Topic.TASKS):
        if isinstance(entry.record, Ticket) and entry.record.number >= floor:
            offsets.setdefault(entry.span.partition, entry.span.first)
            issued = min(issued, entry.time)
    return offsets, issued


async def _held_out_from(log: RunLog, offsets: Offsets) -> Offsets:
    """Where to cut `held_out`: between evaluations, and before the newest."""
    logged = [each.logged for each in await log.records(Topic.CONTROL, Evaluation)]
    spans = [each.rows for each in logged if each and each.rows.partition == HELD_OUT_TRIMMED]
    starts = [each.first for each in spans if each.first <= offsets[HELD_OUT_TRIMMED]]
    return {HELD_OUT_KEPT: 0, HELD_OUT_TRIMMED: max(starts, default=0)}


async def _time_of_first(log: RunLog, topic: Topic, offsets: Offsets) -> float:
    starts, ends = await log.starts(topic), await log.ends(topic)
    firsts = {partition: max(offset, starts[partition]) for partition, offset in offsets.items()}
    times = [time.time()]
    for partition, first in firsts.items():
        if first < ends[partition]:
            async with log.reader(topic, {partition: first}) as reader:
                times += [message.time for message in (await reader.advance())[:1]]
    return min(times)


async def delete_below(log: RunLog, offsets: dict[Topic, Offsets]) -> None:
    wanted = {
        TopicPartition(log.full_name(topic), partition): RecordsToDelete(offset)
        for topic, below in offsets.items()
        for partition, offset in below.items()
    }
    async with log.cluster.admin() as admin, log.cluster.bounded("delete old records"):
        await admin.delete_records(wanted)
