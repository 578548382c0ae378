"""How far a run's readers have got, as the log itself records it."""

from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog
from rollstream.log.topics import STAGE_SOURCES, Topic, changelog_name
from rollstream.schemas.conversations import ConversationRecord
from rollstream.schemas.errors import RunFailed
from rollstream.schemas.events import Snapshot, Ticket, Weights

Offsets = dict[int, int]


async def highest_ticket(log: RunLog) -> Ticket | None:
    """It holds the dispatcher's whole state."""
    newest = await log.last(Topic.TASKS, Ticket, await log.ends(Topic.TASKS))
    return max(newest, key=lambda ticket: ticket.number, default=None)


async def open_conversations_from(log: RunLog) -> int:
    """Where on `turns` a new gateway starts to read."""
    newest = await log.newest(Topic.TURNS, ConversationRecord)
    return max((await log.starts(Topic.TURNS))[0], newest.reread_from if newest else 0)


async def stage_snapshots(log: RunLog, stage: str) -> dict[int, Snapshot]:
    """By partition, the highest snapshot, which is where a new owner starts."""
    name = changelog_name(log.name, stage)
    starts = dict.fromkeys(range(log.partitions[STAGE_SOURCES[stage]]), 0)
    highest = dict.fromkeys(starts, Snapshot())
    ends = await log.ends_of(name, len(starts))
    async with log.cluster.consumer() as consumer:
        changelog = Reader(log.cluster, consumer, name, starts)
        while not changelog.reached(ends):
            for message in await changelog.advance():
                partition = message.partition
                if message.value and (message.key or b"").startswith(b'"%d/snapshot/' % partition):
                    snapshot = Snapshot.model_validate_json(message.value)
                    if snapshot.position > highest[partition].position:
                        highest[partition] = snapshot
    return highest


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


async def require_whole_log(log: RunLog) -> None:
    """A reader beyond its topic's end would pass over the next records as repeats."""
    read = {
        topic: {p: each.position for p, each in (await stage_snapshots(log, stage)).items()}
        for stage, topic in STAGE_SOURCES.items()
    }
    if event := await log.newest(Topic.WEIGHTS, Weights):
        read[Topic.SAMPLES] = dict(enumerate(event.trainer.read_to))
    for topic, positions in read.items():
        ends = await log.ends(topic)
        if lost := sum(max(0, position - ends[p]) for p, position in positions.items()):
            raise RunFailed(
                f"{log.full_name(topic)} has lost its last {lost:,} records, as after a power "
                "loss without kafka.fsync: export the run and start a new one from that model"
            )
