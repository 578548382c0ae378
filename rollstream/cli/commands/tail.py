"""`rollstream tail`: a topic's records, as text or as JSON."""

import asyncio
import heapq
import logging
from collections.abc import AsyncIterator, Callable

from rollstream.log.parts import Entry
from rollstream.log.run_log import RunLog
from rollstream.log.topics import FLOW, Topic
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.runs.attach import AttachedRun, attach
from rollstream.runs.render import as_json_line, text_renderer
from rollstream.schemas.conversations import ConversationRecord
from rollstream.schemas.records import Weights

LAST_RECORDS = 10


def command(
    run: str,
    bootstrap: str | None,
    topic: str,
    as_json: bool,
    from_start: bool,
    follow: bool,
    group: str | None,
) -> None:
    async def tail() -> None:
        async with attach(run, bootstrap) as attached:
            source = Topic(topic)
            model = attached.recipe.model.path if source in FLOW else None
            render = as_json_line if as_json else text_renderer(model)

            def show(entry: Entry) -> None:
                if group is None or _concerns(entry, group):
                    print(render(entry), flush=True)

            ends = await attached.log.ends(source)
            history = _everything if from_start or group is not None else _last_few
            async for entry in history(attached.log, source, ends):
                show(entry)
            if follow:
                await _follow(attached, source, ends, show)

    logging.disable()
    run_until_interrupted(tail())


def _concerns(entry: Entry, group: str) -> bool:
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


async def _follow(
    run: AttachedRun, topic: Topic, starts: dict[int, int], show: Callable[[Entry], None]
) -> None:
    if run.is_over():
        return
    async with run.log.reader(topic, starts, skip_deleted=True) as reader:
        while not run.is_over():
            for entry in await reader.poll(0.5):
                show(entry)
