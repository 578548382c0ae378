"""What a log has lost, as the records that are left show it. Any topic may be behind any other.

Each function reads the evidence before the topic that it is about, so a run that is going on
shows no loss.
"""

from collections.abc import Iterable

from rollstream.log.ledger import open_groups
from rollstream.log.positions import closed_by, committed_offsets, highest_ticket, stage_snapshots
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import FLOW, STAGE_SOURCES, Topic
from rollstream.schemas.base import GroupRecord, below_floor, ticket_number
from rollstream.schemas.conversations import Turn
from rollstream.schemas.records import (
    Evaluation,
    Loss,
    Metric,
    StoredVersion,
    VersionRange,
    Weights,
)
from rollstream.schemas.rollouts import Group, Sample, Trajectory

MAX_LOST_TICKETS = 10_000
_RECENT_METRICS = 1000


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
        reached(Topic.SAMPLES, enumerate(event.trainer.read_to or event.trainer.offsets))
        reached(Topic.CONTROL, [(0, event.recipe_offset + 1)])
    return ends


async def announced_version(log: RunLog) -> int:
    """The highest that a ticket, an order, an evaluation or a recent step's metrics name."""
    ticket = await highest_ticket(log)
    versions = [ticket.min_version if ticket else 0]
    async for entry in log.scan(Topic.CONTROL):
        if isinstance(entry.record, StoredVersion | Evaluation):
            versions.append(entry.record.version)
    start, end = (await log.starts(Topic.METRICS))[0], (await log.ends(Topic.METRICS))[0]
    async for entry in log.scan(Topic.METRICS, {0: max(start, end - _RECENT_METRICS)}):
        if isinstance(entry.record, Metric) and entry.record.name == "step":
            versions.append(int(entry.record.values.get("version", 0)))
    return max(versions)


async def sampling_version(log: RunLog) -> int:
    """The highest that has sampled a token. It reads whole topics."""
    highest = 0
    for topic in filter(log.partitions.get, (Topic.TURNS, *FLOW)):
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
    """Those after the newest committed one that a repair has found to be lost."""
    losses = only(Loss, [entry async for entry in log.scan(Topic.CONTROL)])
    last = max((each.versions.last for each in losses if each.versions), default=0)
    return VersionRange(first=newest + 1, last=last) if last > newest else None


async def stranded_groups(log: RunLog) -> list[str]:
    """The open groups that no role would ever end. It reads whole topics."""
    ticket, event = await highest_ticket(log), await log.newest(Topic.WEIGHTS, Weights)
    grouper, masker = [await stage_snapshots(log, stage) for stage in ("grouper", "masker")]
    grouped, masked = await closed_by(log, "grouper"), await closed_by(log, "masker")

    to_group = await _groups_from(log, Topic.TRAJECTORIES, [s.position for s in grouper.values()])
    to_mask = await _groups_from(log, Topic.GROUPS, [each.position for each in masker.values()])
    to_train = await _groups_from(log, Topic.SAMPLES, event.trainer.offsets if event else [])
    passed_on = (grouped - to_mask.keys() | masked) - to_train.keys()

    floors = [each.floor for each in (*grouper.values(), *masker.values())]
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


async def _groups_from(log: RunLog, topic: Topic, offsets: list[int]) -> dict[str, int]:
    """Each with its floor."""
    read_to = dict(enumerate(offsets))
    starts = {p: max(start, read_to.get(p, 0)) for p, start in (await log.starts(topic)).items()}
    return {
        entry.record.group: entry.record.floor
        async for entry in log.scan(topic, starts)
        if isinstance(entry.record, GroupRecord)
    }
