"""A run's state at this moment: who is alive, and where work is waiting."""

import time
from collections import Counter
from dataclasses import dataclass, field

from rollstream.log.control import read_control
from rollstream.log.parts import Entry
from rollstream.log.positions import group_offsets, stage_snapshots
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import STAGE_SOURCES, Topic
from rollstream.schemas.base import below_floor
from rollstream.schemas.records import Drop, Metric, Stop, Weights

HEARTBEAT_SECONDS = 3
SILENT_SECONDS = 15
_RECENT_STEPS = 8
_HEARTBEAT_WINDOW_SECONDS = 120


@dataclass(frozen=True)
class Process:
    name: str
    silent_seconds: float
    ready: bool

    @property
    def alive(self) -> bool:
        return self.silent_seconds < SILENT_SECONDS


@dataclass(frozen=True)
class Health:
    stop: Stop | None
    processes: dict[str, list[Process]]
    """By role, those heard from in the last minutes."""
    lag: dict[str, int]
    """By role, the records on its input that it has not finished with."""
    steps: list[Weights]
    """The last few."""
    drops: Counter[str]
    """Groups dropped during those steps and since, by reason."""
    supervised: bool = False
    """Whether an `up` is known to be starting whatever is down."""
    latest_drops: dict[str, Drop] = field(default_factory=dict)
    """The last of `drops` for each reason."""


async def read_health(log: RunLog) -> Health:
    def enough(entries: list[Entry]) -> bool:
        return len(only(Weights, entries)) >= _RECENT_STEPS

    end = (await log.ends(Topic.WEIGHTS))[0]
    steps = only(Weights, await log.scan_back(Topic.WEIGHTS, 0, end, enough))[-_RECENT_STEPS:]
    since = steps[0].time - steps[0].metrics.get("seconds", 0) if steps else 0
    drops = await log.records(Topic.DROPS, Drop, await log.offsets_at(Topic.DROPS, since))
    dropped = {drop.group: drop.reason for drop in drops if drop.scope == "group"}
    lag = await _lag_of_groups(log) | {"trainer": await _waiting_samples(log, steps, dropped)}
    stop = (await read_control(log))[1]
    latest = {drop.reason: drop for drop in drops if drop.scope == "group"}
    processes = await read_processes(log)
    return Health(stop, processes, lag, steps, Counter(dropped.values()), latest_drops=latest)


async def read_processes(log: RunLog) -> dict[str, list[Process]]:
    recent = await log.offsets_at(Topic.METRICS, time.time() - _HEARTBEAT_WINDOW_SECONDS)
    metrics = await log.records(Topic.METRICS, Metric, recent)
    last = {(each.role, each.process): each for each in metrics if each.name == "heartbeat"}
    now = time.time()
    processes: dict[str, list[Process]] = {}
    for (role, name), beat in last.items():
        process = Process(name, max(0, now - beat.time), bool(beat.values.get("ready")))
        processes.setdefault(role, []).append(process)
    return processes


async def _lag_of_groups(log: RunLog) -> dict[str, int]:
    committed = await group_offsets(log)
    lag = {}
    for role, topic in ({"rollout": Topic.TASKS} | STAGE_SOURCES).items():
        # A snapshot moves only with an output, and Faust commits only every few seconds.
        places = [await log.starts(topic), committed.get(role, {}).get(topic, {})]
        if role in STAGE_SOURCES:
            places += [{p: s.position for p, s in (await stage_snapshots(log, role)).items()}]
        ends = await log.ends(topic)
        lag[role] = sum(max(0, end - max(at.get(p, 0) for at in places)) for p, end in ends.items())
    return lag


async def _waiting_samples(log: RunLog, steps: list[Weights], dropped: dict[str, str]) -> int:
    if not steps:
        groups = {entry.key async for entry in log.scan(Topic.SAMPLES)}
        return len(groups - dropped.keys())
    state = steps[-1].trainer
    groups = {entry.key async for entry in log.scan(Topic.SAMPLES, dict(enumerate(state.offsets)))}
    unended = groups - {*state.trained, *dropped}
    return sum(not below_floor(group, state.floor) for group in unended)
