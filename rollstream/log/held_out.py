"""Writing and reading the topic `held_out`.

An evaluation is written in this order: its rows, its scores, and its record on `control`, which
says where the scores lie, as they do of the rows. Readers come only by that way, so they never see
what a crash has left half done.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence

from rollstream.log.parts import Entry
from rollstream.log.run_log import RunLog
from rollstream.log.topics import HELD_OUT_KEPT, HELD_OUT_TRIMMED, Topic
from rollstream.schemas.held_out import HeldOutRow, HeldOutScores
from rollstream.schemas.records import Evaluation, LoggedRows, Span

_WRITES_AT_ONCE = 256


async def write_rows(log: RunLog, rows: Sequence[HeldOutRow], scores: HeldOutScores) -> LoggedRows:
    """Writes an evaluation's rows and then their scores, and returns where they lie."""
    partition = HELD_OUT_TRIMMED if scores.version else HELD_OUT_KEPT
    stamp = {"evaluation": scores.evaluation, "version": scores.version}
    spans: list[Span] = []
    for start in range(0, len(rows), _WRITES_AT_ONCE):
        stamped = (each.model_copy(update=stamp) for each in rows[start : start + _WRITES_AT_ONCE])
        spans += await asyncio.gather(*(log.write(Topic.HELD_OUT, r, partition) for r in stamped))
    firsts, lasts = [each.first for each in spans], [each.last for each in spans]
    placed = scores.model_copy(update={"partition": partition, "firsts": firsts, "lasts": lasts})
    return LoggedRows(
        id=scores.evaluation,
        rows=Span(partition=partition, first=min(firsts), last=max(lasts)),
        scores=await log.write(Topic.HELD_OUT, placed, HELD_OUT_KEPT),
    )


async def read_scores(log: RunLog, evaluation: Evaluation) -> HeldOutScores | None:
    """None if they were never logged, or the log has lost them."""
    if (logged := evaluation.logged) is None:
        return None
    found = [entry.record async for entry in read_places(log, [logged.scores], {logged.id})]
    return next((each for each in found if isinstance(each, HeldOutScores)), None)


async def read_places(log: RunLog, spans: Iterable[Span], ids: set[str]) -> AsyncIterator[Entry]:
    """The records of these evaluations that still lie in these places, in the log's order."""
    held = await held_offsets(log)
    wanted = sorted(spans, key=lambda span: (span.partition, span.first))
    for partition, offsets in held.items():
        own = [s for s in wanted if s.partition == partition and is_held(s, offsets)]
        if not own:
            continue
        start = {partition: own[0].first}
        async with log.reader(Topic.HELD_OUT, start, skip_deleted=True) as reader:
            async for entry in reader.at(partition, own):
                if entry.key in ids:  # after a lost tail, another record may have that offset
                    yield entry


async def held_offsets(log: RunLog) -> dict[int, range]:
    """The offsets that each partition has now."""
    if not (log.partitions[Topic.HELD_OUT] or await log.find_again(Topic.HELD_OUT)):
        return {}
    starts, ends = await log.starts(Topic.HELD_OUT), await log.ends(Topic.HELD_OUT)
    return {partition: range(start, ends[partition]) for partition, start in starts.items()}


def is_held(span: Span, offsets: range) -> bool:
    return span.first in offsets and span.last in offsets
