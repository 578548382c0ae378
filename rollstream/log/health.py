"""A run's state at this moment: who is alive, and where work is waiting."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from rollstream.log.parts import Entry
from rollstream.log.positions import group_offsets, stage_snapshots
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import STAGE_SOURCES, Topic
from rollstream.schemas.base import below_floor
from rollstream.schemas.records import Crash, Drop, Metric, Start, Stop, Weights

HEARTBEAT_SECONDS = 3
SILENT_SECONDS = 15
SUPERVISOR = "up"
"""The role under which `up` writes. Its heartbeat has the values `stopping` and `down/ROLE`."""
STOPPING, DOWN_PREFIX = "stopping", "down/"
EXIT = "exit"
"""The metric by which `up` says that a process has ended."""
_RECENT_STEPS = 8
TIMED_STEPS = 21
"""As many as the estimate of the time left takes."""
_HEARTBEAT_WINDOW_SECONDS = 120


@dataclass(frozen=True)
class Process:
    name: str
    silent_seconds: float
    ready: bool
    exited: bool = False
    values: Mapping[str, float] = field(default_factory=dict)
    """Those of its last heartbeat."""

    @property
    def alive(self) -> bool:
        return self.silent_seconds < SILENT_SECONDS and not self.exited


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
    start: Start | None = None
    crashes: list[Crash] = field(default_factory=list)
    """Those since `start`, which a resume after a failure writes anew."""
    step_seconds: list[float] = field(default_factory=list)
    """How long each of the last steps took."""

    def supervisor_says(self, value: str) -> bool:
        ups = self.processes.get(SUPERVISOR, [])
        return any(each.values.get(value) for each in ups if each.alive)


async def read_health(log: RunLog) -> Health:
    def enough(entries: list[Entry]) -> bool:
        return len(only(Weights, entries)) >= TIMED_STEPS

    end = (await log.ends(Topic.WEIGHTS))[0]
    timed = only(Weights, await log.scan_back(Topic.WEIGHTS, 0, end, enough))[-TIMED_STEPS:]
    steps = timed[-_RECENT_STEPS:]
    seconds = [each.metrics["seconds"] for each in timed if "seconds" in each.metrics]
    since = steps[0].time - steps[0].metrics.get("seconds", 0) if steps else 0
    drops = await log.records(Topic.DROPS, Drop, await log.offsets_at(Topic.DROPS, since))
    dropped = {drop.group: drop.reason for drop in drops if drop.scope == "group"}
    lag = await _lag_of_groups(log) | {"trainer": await _waiting_samples(log, steps, dropped)}
    start, stop, crashes = await _since_last_start(log)
    latest = {drop.reason: drop for drop in drops if drop.scope == "group"}
    processes = await read_processes(log)
    supervised = any(each.alive for each in processes.get(SUPERVISOR, []))
    reasons = Counter(dropped.values())
    return Health(stop, processes, lag, steps, reasons, supervised, latest, start, crashes, seconds)


async def _since_last_start(log: RunLog) -> tuple[Start | None, Stop | None, list[Crash]]:
    end = (await log.ends(Topic.CONTROL))[0]
    entries = await log.scan_back(Topic.CONTROL, 0, end, lambda found: any(only(Start, found)))
    starts = [number for number, entry in enumerate(entries) if isinstance(entry.record, Start)]
    since = entries[max(starts, default=0) :]
    start, stop = next(iter(only(Start, since)), None), next(iter(only(Stop, since)), None)
    return start, stop, only(Crash, since)


async def read_processes(log: RunLog) -> dict[str, list[Process]]:
    recent = await log.offsets_at(Topic.METRICS, time.time() - _HEARTBEAT_WINDOW_SECONDS)
    last: dict[tuple[str, str], Metric] = {}
    exited: dict[tuple[str, str], bool] = {}
    async for entry in log.scan(Topic.METRICS, recent):  # a busy run's would fill the memory
        if isinstance(sign := entry.record, Metric) and sign.name in ("heartbeat", EXIT):
            exited[sign.role, sign.process] = sign.name == EXIT
            if sign.name == "heartbeat":
                last[sign.role, sign.process] = sign
    now = time.time()
    processes: dict[str, list[Process]] = {}
    for (role, name), beat in last.items():
        silence, is_ready = max(0, now - beat.time), bool(beat.values.get("ready"))
        process = Process(name, silence, is_ready, exited[role, name], beat.values)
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
