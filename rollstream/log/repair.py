"""Making a log consistent again after it has lost its tail.

A repair only appends, so it can be repeated, and can run beside roles that are up:

1. A short partition is filled up to where it once ended, so that no offset names two records.
2. A `loss` on `control` says what is gone. By it the trainer passes over lost version numbers.
3. Groups that no role would ever end are dropped as `lost`.

The dispatcher issues lost tickets again by itself.
"""

import asyncio
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from rollstream import __version__
from rollstream.log.commits import end_open_transaction
from rollstream.log.control import portable, read_control
from rollstream.log.history import RUN_ID, run_files
from rollstream.log.losses import (
    announced_version,
    known_ends,
    lost_versions,
    sampling_version,
    stranded_groups,
)
from rollstream.log.parts import FILLER
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import LOST, Drop, Erasure, Loss, Start, VersionRange, Weights

_FILLERS_AT_ONCE = 1000


async def repair_log(
    log: RunLog, recipe: Recipe, seen: Mapping[str, int], *, leads: bool
) -> list[str]:
    """Returns sentences on what was lost, or none for a log that is whole.

    `seen` holds ends that the partitions once had. Only who `leads` fences the trainer and looks at
    its files. `recipe` is logged if the log has lost all of its own.
    """
    before = await log.all_ends()
    start, stop, _ = await read_control(log)
    is_new = not (start or seen or before["weights/0"] or before["tasks/0"])
    if is_new or (start and start.origin):  # a fork never goes on
        return []
    if leads:
        await end_open_transaction(log)
    known = await known_ends(log)
    short = _shortfall(seen, before) | _shortfall(known, await log.all_ends())
    del short[Topic.METRICS]  # they are not flushed, and nothing depends on them
    targets = Counter(seen) | Counter(known)

    if start is None:
        if not short:  # records were written before any role began the run
            return []
        await _fill(log, Topic.CONTROL, targets)
        await log.write(Topic.CONTROL, await _first_start(log, recipe))
    damaged = bool(short) or await _was_interrupted(log)
    versions = await _unlogged_versions(log, recipe, damaged=damaged, with_files=leads)
    if not (damaged or versions):
        await _fill(log, Topic.METRICS, targets)
        return []

    said = [_in_words(log, short, versions)]
    await _fill(log, Topic.CONTROL, targets)
    await log.write(Topic.CONTROL, Loss(message=said[0], versions=versions))
    if start and stop and versions:  # the version that it ended with is gone
        await log.write(Topic.CONTROL, Start(recipe=start.recipe, rollstream=__version__))
    for topic in Topic:
        await _fill(log, topic, targets)
    if groups := await stranded_groups(log):
        detail = "the log lost its tail, and with it what had become of this group"
        for group in groups:
            await log.write(
                Topic.DROPS, Drop(group=group, stage="repair", reason=LOST, detail=detail)
            )
        said.append(f"groups that were lost with it, and are dropped: {len(groups):,}")
    # A reader that is back at an older position may need records that have been deleted since.
    starts = {topic.value: await log.starts(topic) for topic in Topic if log.partitions[topic]}
    below = {topic: [at for _, at in sorted(each.items())] for topic, each in starts.items()}
    await log.write(Topic.CONTROL, Erasure(below=below))
    return said


def _shortfall(once: Mapping[str, int], now: Mapping[str, int]) -> Counter[str]:
    """By topic."""
    missing: Counter[str] = Counter()
    for place, end in now.items():
        missing[place.partition("/")[0]] += max(0, once.get(place, 0) - end)
    return +missing


async def _fill(log: RunLog, topic: Topic, targets: Mapping[str, int]) -> None:
    for partition, end in (await log.ends(topic) if log.partitions[topic] else {}).items():
        target = targets.get(f"{topic}/{partition}", 0)
        for at in range(end, target, _FILLERS_AT_ONCE):
            fillers = [FILLER] * min(target - at, _FILLERS_AT_ONCE)
            await log.write_tombstones(topic, partition, fillers)


async def _was_interrupted(log: RunLog) -> bool:
    marks = [
        e.record async for e in log.scan(Topic.CONTROL) if isinstance(e.record, Loss | Erasure)
    ]
    return bool(marks) and isinstance(marks[-1], Loss)


async def _first_start(log: RunLog, recipe: Recipe) -> Start:
    """In a store, its time names the run's folder."""
    start = Start(recipe=portable(recipe), rollstream=__version__)
    if recipe.store.uri and (event := await log.newest(Topic.WEIGHTS, Weights)):
        began = datetime.strptime(Path(event.uri).parts[-3], RUN_ID).replace(tzinfo=UTC)
        return start.model_copy(update={"time": began.timestamp()})
    return start


async def _unlogged_versions(
    log: RunLog, recipe: Recipe, *, damaged: bool, with_files: bool
) -> VersionRange | None:
    """Those whose numbers have been used, though `weights` ends before them."""
    stored = 0
    if with_files:
        files = await run_files(log, recipe)
        for folders in (files.weights, files.checkpoints, files.promoted):
            stored = max([stored, *(await asyncio.to_thread(folders.versions)).values()])
    announced = await announced_version(log)
    # After an ordinary crash, the files of one version may lie there that was never committed.
    if not damaged and max(announced, stored - 1) <= await _newest_version(log):
        return None
    used = max(announced, stored, await sampling_version(log))
    newest = await _newest_version(log)
    if earlier := await lost_versions(log, newest):
        used = max(used, earlier.last)
    return VersionRange(first=newest + 1, last=used) if used > newest else None


async def _newest_version(log: RunLog) -> int:
    event = await log.newest(Topic.WEIGHTS, Weights)
    return event.version if event else 0


def _in_words(log: RunLog, short: Counter[str], versions: VersionRange | None) -> str:
    text = f"the log of {log.name!r} has lost its last records"
    if short:
        text += " (at least " + ", ".join(f"{n:,} of {name}" for name, n in short.items()) + ")"
    if versions:
        text += f", and with them {versions}. No number is used twice: the next version is "
        text += str(versions.last + 1)
    if short.keys() & {Topic.CONTROL, Topic.KEYS, Topic.TURNS}:
        text += ". Repeat any `key`, `promote`, `rollback` or `forget` from just before the loss"
    return text
