"""Making a log consistent again after it has lost its tail.

A repair only appends, so it can be repeated, and can run beside roles that are up:

1. A short partition is filled up to where it once ended, so that no offset names two records.
2. A `loss` on `control` says what is gone. By it the trainer passes over lost version numbers.
3. Groups that no role would ever end are dropped as `lost`.

The dispatcher issues lost tickets again by itself.

Any topic may be behind any other. Each check reads its evidence before the topic that it is about,
so a run that is going on shows no loss.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path

from rollstream import __version__
from rollstream.log.commits import end_open_transaction
from rollstream.log.control import portable, read_control
from rollstream.log.history import RUN_ID, run_files
from rollstream.log.ledger import open_groups
from rollstream.log.parts import FILLER
from rollstream.log.positions import closed_by, committed_offsets, highest_ticket, stage_snapshots
from rollstream.log.run_log import RunLog
from rollstream.log.topics import STAGE_SOURCES, WITH_CONVERSATIONS, Topic
from rollstream.schemas.base import GroupRecord, Record, below_floor, ticket_number
from rollstream.schemas.conversations import Turn
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import (
    LOST,
    Drop,
    Erasure,
    Evaluation,
    LogLoss,
    Metric,
    Start,
    StoredVersion,
    VersionRange,
    Weights,
)
from rollstream.schemas.rollouts import Group, Sample, Trajectory

_FILLERS_AT_ONCE = 1000
MAX_LOST_TICKETS = 10_000
_RECENT_METRICS = 1000


async def repair_log(
    log: RunLog, recipe: Recipe, seen: Mapping[str, int], *, leads: bool
) -> list[str]:
    """Repairs the log, and returns sentences on what was lost.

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
    await log.write(Topic.CONTROL, LogLoss(message=said[0], versions=versions))
    if start and stop and versions:  # the version that it ended with is gone
        await log.write(Topic.CONTROL, Start(recipe=start.recipe, rollstream=__version__))
    for topic in Topic:
        await _fill(log, topic, targets)
    if groups := await stranded_groups(log):
        detail = "the log lost its tail, and with it what had become of this group"
        for group in groups:
            drop = Drop(group=group, stage="repair", reason=LOST, detail=detail)
            await log.write(Topic.DROPS, drop)
        said.append(f"groups that were lost with it, and are dropped: {len(groups):,}")
    # A reader that is back at an older position may need records that have been deleted since.
    starts = {topic.value: await log.starts(topic) for topic in Topic if log.partitions[topic]}
    below = {topic: [at for _, at in sorted(each.items())] for topic, each in starts.items()}
    await log.write(Topic.CONTROL, Erasure(below=below))
    return said


def _shortfall(once: Mapping[str, int], now: Mapping[str, int]) -> Counter[str]:
    """By topic, how many of the offsets that it once had are missing."""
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
    records = await log.records(Topic.CONTROL, Record)
    marks = [each for each in records if isinstance(each, LogLoss | Erasure)]
    return bool(marks) and isinstance(marks[-1], LogLoss)


async def _first_start(log: RunLog, recipe: Recipe) -> Start:
    """A start in the place of the lost first one, whose time names the run's folder in a store."""
    start = Start(recipe=portable(recipe), rollstream=__version__)
    if recipe.store.uri and (event := await log.newest(Topic.WEIGHTS, Weights)):
        began = datetime.strptime(Path(event.uri).parts[-3], RUN_ID).replace(tzinfo=UTC)
        return start.model_copy(update={"time": began.timestamp()})
    return start


async def _unlogged_versions(
    log: RunLog, recipe: Recipe, *, damaged: bool, with_files: bool
) -> VersionRange | None:
    """The versions whose numbers have been used, though `weights` ends before them."""
    stored = 0
    if with_files:
        files = await run_files(log, recipe)
        for folders in (files.weights, files.checkpoints, files.promoted):
            stored = max([stored, *(await asyncio.to_thread(folders.versions)).values()])
    announced = await announced_version(log)
    # After an ordinary crash, the files of one version may lie there that was never committed.
    if not damaged and max(announced, stored - 1) <= await log.newest_version():
        return None
    used = max(announced, stored, await sampling_version(log))
    newest = await log.newest_version()
    if earlier := await lost_versions(log, newest):
        used = max(used, earlier.last)
    return VersionRange(first=newest + 1, last=used) if used > newest else None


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


async def known_ends(log: RunLog) -> dict[str, int]:
    """By `TOPIC/PARTITION`, the offset that some reader or writer is known to have reached."""
    ends: dict[str, int] = {}

    def reached(topic: str, offsets: Iterable[tuple[int | str, int]]) -> None:
        for partition, offset in offsets:
            ends[f"{topic}/{partition}"] = max(offset, ends.get(f"{topic}/{partition}", 0))

    for role, source in {"rollout": Topic.TASKS, **STAGE_SOURCES}.items():
        reached(source, (await committed_offsets(log, role, source)).items())
    for stage, source in STAGE_SOURCES.items():
        for partition, snapshot in (await stage_snapshots(log, stage)).items():
            reached(source, [(partition, snapshot.position)])
            for place, end in snapshot.written.items():
                topic, _, written_to = place.partition("/")
                reached(topic, [(written_to, end)])
    if ticket := await highest_ticket(log):
        home = log.partition_of(Topic.TRAJECTORIES, ticket.group)
        reached(Topic.TRAJECTORIES, [(home, ticket.trajectories_offset)])
        reached(Topic.WEIGHTS, [(0, ticket.dispatcher.weights_offset)])
        reached(Topic.DROPS, enumerate(ticket.dispatcher.drops_offsets))
    if event := await log.newest(Topic.WEIGHTS, Weights):
        reached(Topic.SAMPLES, enumerate(event.trainer.read_to))
        reached(Topic.CONTROL, [(0, event.recipe_offset + 1)])
    for logged in (each.logged for each in await log.records(Topic.CONTROL, Evaluation)):
        for span in (logged.rows, logged.scores) if logged else ():
            reached(Topic.HELD_OUT, [(span.partition, span.last + 1)])
    return ends


async def announced_version(log: RunLog) -> int:
    """The highest version that a ticket, `control` or a recent step's metrics name."""
    ticket = await highest_ticket(log)
    versions = [ticket.min_version if ticket else 0]
    async for entry in log.scan(Topic.CONTROL):
        if isinstance(entry.record, StoredVersion | Evaluation):
            versions.append(entry.record.version)
    start, end = (await log.starts(Topic.METRICS))[0], (await log.ends(Topic.METRICS))[0]
    recent = await log.records(Topic.METRICS, Metric, {0: max(start, end - _RECENT_METRICS)})
    versions += [int(each.values.get("version", 0)) for each in recent if each.name == "step"]
    return max(versions)


async def sampling_version(log: RunLog) -> int:
    """The highest version that has sampled a token. It reads whole topics."""
    highest = 0
    for topic in WITH_CONVERSATIONS:
        async for entry in log.scan(topic):
            match record := entry.record:
                case Turn():
                    highest = max([highest, *(each.version or 0 for each in record.segments)])
                # An outside producer may claim any version, until the masker has checked it.
                case Trajectory() | Group() if ticket_number(record.group) is None:
                    pass
                case Trajectory() | Group() | Sample():
                    highest = max([highest, *record.versions])
    return highest


async def lost_versions(log: RunLog, newest: int) -> VersionRange | None:
    """The versions after the newest committed one that a repair has found to be lost."""
    losses = await log.records(Topic.CONTROL, LogLoss)
    last = max((each.versions.last for each in losses if each.versions), default=0)
    return VersionRange(first=newest + 1, last=last) if last > newest else None


async def stranded_groups(log: RunLog) -> list[str]:
    """The open groups that no role would ever end. It reads whole topics."""
    ticket, event = await highest_ticket(log), await log.newest(Topic.WEIGHTS, Weights)
    grouper = (await stage_snapshots(log, "grouper")).values()
    masker = (await stage_snapshots(log, "masker")).values()
    grouped, masked = await closed_by(log, "grouper"), await closed_by(log, "masker")

    to_group = await _floors_from(log, Topic.TRAJECTORIES, [each.position for each in grouper])
    to_mask = await _floors_from(log, Topic.GROUPS, [each.position for each in masker])
    to_train = await _floors_from(log, Topic.SAMPLES, event.trainer.offsets if event else [])
    passed_on = (grouped - to_mask.keys() | masked) - to_train.keys()

    floors = [each.floor for each in (*grouper, *masker)]
    floors += [*to_group.values(), *to_mask.values(), *to_train.values()]
    floor = max(*floors, event.trainer.floor if event else 0)

    issued = ticket.next_number if ticket else 0
    awaited = {each.number for each in ticket.dispatcher.open} if ticket else set()

    def is_stranded(group: str) -> bool:
        number = ticket_number(group)
        given_up = number is not None and number < issued and number not in awaited
        return given_up or below_floor(group, floor) or group in passed_on

    # A stage may be all that knows of a ticket, and would pass over it if it were issued again.
    marked = (number + 1 for number in map(ticket_number, passed_on) if number is not None)
    most = max(issued, event.trainer.floor if event else 0) + MAX_LOST_TICKETS
    tickets = min(max(issued, floor, *marked), most)
    return sorted(filter(is_stranded, await open_groups(log, tickets)))


async def _floors_from(log: RunLog, topic: Topic, offsets: list[int]) -> dict[str, int]:
    """The floor of each group on the topic from these offsets on."""
    read_to = dict(enumerate(offsets))
    starts = {p: max(start, read_to.get(p, 0)) for p, start in (await log.starts(topic)).items()}
    return {
        entry.record.group: entry.record.floor
        async for entry in log.scan(topic, starts)
        if isinstance(entry.record, GroupRecord)
    }
