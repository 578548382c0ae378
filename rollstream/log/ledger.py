"""What became of every group, worked out from the log alone."""

from collections import Counter
from dataclasses import dataclass

from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.events import Drop, Span, Ticket, Weights
from rollstream.schemas.rollouts import Failure, Reward, Trajectory


@dataclass(frozen=True)
class Ledger:
    version: int
    trained: int
    open: int
    dropped: dict[str, int]
    trained_twice: int
    failed_rollouts: dict[str, int]
    rejected_records: dict[str, int]


async def read_ledger(log: RunLog) -> Ledger:
    version = 0
    trained: Counter[str] = Counter()
    async for entry in log.scan(Topic.WEIGHTS):
        if isinstance(entry.record, Weights):
            version = entry.record.version
            trained.update(entry.record.groups)

    # Delivery is at least once, so each drop is counted by what it names.
    dropped: dict[str, str] = {}
    lesser: dict[tuple[str, str, str, Span | None], str] = {}
    async for entry in log.scan(Topic.DROPS):
        if not isinstance(drop := entry.record, Drop):
            continue
        if drop.scope != "group":
            lesser[drop.scope, drop.stage, drop.group, drop.span] = drop.reason
        elif drop.group not in trained:
            dropped.setdefault(drop.group, drop.reason)

    rejected = {span for scope, stage, _, span in lesser if (scope, stage) == ("record", "grouper")}
    return Ledger(
        version=version,
        trained=len(trained),
        open=len(await _begun(log, rejected) - trained.keys() - dropped.keys()),
        dropped=dict(Counter(dropped.values())),
        trained_twice=sum(times > 1 for times in trained.values()),
        failed_rollouts=dict(Counter(r for key, r in lesser.items() if key[0] == "rollout")),
        rejected_records=dict(Counter(r for key, r in lesser.items() if key[0] == "record")),
    )


async def _begun(log: RunLog, rejected: set[Span | None]) -> set[str]:
    """The groups that have a ticket, or an accepted record from an outside producer."""
    groups = {e.record.group async for e in log.scan(Topic.TASKS) if isinstance(e.record, Ticket)}
    async for entry in log.scan(Topic.TRAJECTORIES):
        record = entry.record
        if isinstance(record, Trajectory | Reward | Failure) and entry.span not in rejected:
            # One on another partition counts once the grouper has forwarded it.
            home = log.partition_of(Topic.TRAJECTORIES, record.group)
            if entry.span.partition == home:
                groups.add(record.group)
    return groups
