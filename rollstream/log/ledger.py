"""What became of every group, worked out from the log alone."""

from collections import Counter
from dataclasses import dataclass, field

from rollstream.log.positions import Offsets
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.base import below_floor, ticket_group
from rollstream.schemas.records import (
    Deleted,
    Drop,
    Outcomes,
    RetentionState,
    Span,
    Ticket,
    Weights,
)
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


@dataclass
class _Endings:
    """How groups ended, keyed by what each ending names, since delivery is at least once."""

    version: int = 0
    trained: Counter[str] = field(default_factory=Counter)
    dropped: dict[str, str] = field(default_factory=dict)
    lesser: dict[tuple[str, str, str, Span | None], str] = field(default_factory=dict)

    def outcomes(self) -> Outcomes:
        return Outcomes(
            trained=len(self.trained),
            trained_twice=sum(times > 1 for times in self.trained.values()),
            dropped=Counter(self.dropped.values()),
            failed_rollouts=Counter(r for key, r in self.lesser.items() if key[0] == "rollout"),
            rejected_records=Counter(r for key, r in self.lesser.items() if key[0] == "record"),
        )


async def read_ledger(log: RunLog) -> Ledger:
    deleted, ended, unended = await _account(log, 0)
    outcomes = _add(deleted.outcomes, ended.outcomes())
    return Ledger(version=ended.version, open=len(unended), **outcomes.model_dump())


async def open_groups(log: RunLog, tickets: int) -> set[str]:
    """The groups that have not ended. The first `tickets` count as issued, even if lost."""
    return (await _account(log, tickets))[2]


async def _account(log: RunLog, tickets: int) -> tuple[Deleted, _Endings, set[str]]:
    deleted = (await log.newest(Topic.CONTROL, RetentionState) or RetentionState()).deleted
    ended = await _read_endings(log, deleted, await _ends(log))
    rejected = {key[3] for key in ended.lesser if key[:2] == ("record", "grouper")}
    begun = await _begun(log, rejected) | set(map(ticket_group, range(deleted.floor, tickets)))
    unended = begun - ended.trained.keys() - ended.dropped.keys()
    return deleted, ended, {group for group in unended if not below_floor(group, deleted.floor)}


async def outcomes_below(
    log: RunLog, before: Deleted, cut: dict[Topic, Offsets], floor: int
) -> Deleted:
    """The totals that keep the ledger as it is, once the records below `cut` are gone."""
    after = Deleted(
        weights_below=max(before.weights_below, cut[Topic.WEIGHTS][0]),
        drops_below=max(before.drops_below, cut[Topic.DROPS][0]),
        floor=max(before.floor, floor),
    )
    ends = await _ends(log)
    total = _add(before.outcomes, (await _read_endings(log, before, ends)).outcomes())
    remaining = (await _read_endings(log, after, ends)).outcomes()
    return after.model_copy(update={"outcomes": _add(total, remaining, sign=-1)})


async def _ends(log: RunLog) -> dict[Topic, Offsets]:
    return {topic: await log.ends(topic) for topic in (Topic.WEIGHTS, Topic.DROPS)}


async def _read_endings(log: RunLog, deleted: Deleted, ends: dict[Topic, Offsets]) -> _Endings:
    ended = _Endings()
    async for entry in log.scan(Topic.WEIGHTS, {0: deleted.weights_below}, ends[Topic.WEIGHTS]):
        if isinstance(entry.record, Weights):
            ended.version = entry.record.version
            ended.trained.update(entry.record.groups)
    async for entry in log.scan(Topic.DROPS, {0: deleted.drops_below}, ends[Topic.DROPS]):
        if not isinstance(drop := entry.record, Drop):
            continue
        if drop.scope != "group":
            ended.lesser[drop.scope, drop.stage, drop.group, drop.span] = drop.reason
        elif drop.group not in ended.trained:
            ended.dropped.setdefault(drop.group, drop.reason)
    return ended


def _add(first: Outcomes, second: Outcomes, sign: int = 1) -> Outcomes:
    total = first.model_dump()
    for name, count in second:
        if isinstance(count, int):
            total[name] += sign * count
        else:
            sums = total[name] | {r: total[name].get(r, 0) + sign * n for r, n in count.items()}
            total[name] = {reason: each for reason, each in sums.items() if each}
    return Outcomes(**total)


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
