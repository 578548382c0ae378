"""Reading one topic of a run, in the order of time."""

import asyncio
import heapq
import json
from collections.abc import AsyncIterator
from typing import Any

from rollstream.log.control import ControlState
from rollstream.log.held_out import read_places, read_scores
from rollstream.log.parts import Entry
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.runs.attach import AttachedRun
from rollstream.schemas import wire
from rollstream.schemas.conversations import ConversationRecord
from rollstream.schemas.errors import BadRecord, InputError
from rollstream.schemas.held_out import HeldOutRow
from rollstream.schemas.records import Evaluation, Weights

LAST_RECORDS = 10


async def read_topic(
    run: AttachedRun, topic: Topic, group: str | None, *, from_start: bool, follow: bool = False
) -> AsyncIterator[Entry]:
    """The last few records, or all, or all of one group. Then new ones, until the run is over."""
    if topic == Topic.HELD_OUT:
        async for entry in _held_out_rows(run, group, from_start=from_start, follow=follow):
            yield entry
        return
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
    """The record in its JSON form, without the key to the trainer's weights."""
    if isinstance(entry.record, BadRecord):
        fault = {"reason": entry.record.reason, "detail": str(entry.record)}
        return {"type": "unreadable", "time": entry.time, "key": entry.key} | fault
    fields = dict(json.loads(wire.to_json(entry.record)))
    if isinstance(entry.record, Weights) and entry.record.offer:
        del fields["offer"]["key"]
    return fields


def _concerns(entry: Entry, group: str | None) -> bool:
    if group is None:
        return True
    if isinstance(entry.record, Weights):
        return group in entry.record.groups
    if isinstance(entry.record, ConversationRecord):
        return group in (entry.record.conversation, entry.record.name)
    return bool(getattr(entry.record, "group", entry.key) == group)


async def _held_out_rows(
    run: AttachedRun, row: str | None, *, from_start: bool, follow: bool
) -> AsyncIterator[Entry]:
    """The rows of whole evaluations only. `row` is one's number or source."""
    async with ControlState.open(run.log) as control:
        if not (control.evaluations or run.recipe.data.has_eval):
            raise InputError("the run has no held-out rows: it needs data.eval or data.holdout")
        waiting, seen = control.measured.standing, len(control.evaluations)
        if waiting and not any(each.logged for each in waiting):
            run.notify("the run has evaluations, but did not log their rows")
        last = None if from_start or row is not None else LAST_RECORDS
        waiting = waiting[-1:] if last else waiting
        while True:
            for evaluation in waiting:
                async for entry in _rows_of(run.log, evaluation, last):
                    own = entry.record
                    if isinstance(own, HeldOutRow) and row in (None, str(own.row), own.task.source):
                        yield entry
            if not follow or run.is_over():
                return
            await control.poll(0.5)
            waiting, seen, last = control.evaluations[seen:], len(control.evaluations), None


async def _rows_of(log: RunLog, evaluation: Evaluation, last: int | None) -> AsyncIterator[Entry]:
    if scores := await read_scores(log, evaluation):
        numbers = range(len(scores.scores))[-(last or 0) :]
        async for entry in read_places(log, map(scores.span, numbers), {scores.evaluation}):
            yield entry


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
