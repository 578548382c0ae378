"""Keeping processes alive: restarts with back-off, and giving up on a crash loop."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from rollstream.events import Notify
from rollstream.log.attempts import CULPRIT_METRIC
from rollstream.log.health import SILENT_SECONDS
from rollstream.log.run_log import process_name
from rollstream.processes.children import Child, Children
from rollstream.roles import ROLES
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe.run import RunSettings
from rollstream.schemas.records import Metric

_MAX_BACK_OFF_SECONDS = 30
_STEADY_SECONDS = 600


def crashes_in_a_row(before: int, *, progressed: bool, uptime: float, may_idle: bool) -> int:
    """Counts one more crash. Progress ends a row: a step, or finding the item that caused it.

    So does a steady time in a role that `may_idle`, since an online run may take no step for days.
    """
    return 1 if progressed or (may_idle and uptime > _STEADY_SECONDS) else before + 1


def giving_up(role: str, crashes: int, cause: object) -> str:
    return f"gave up after the {role} failed {crashes} times in a row: {cause}"


@dataclass(eq=False)
class Unit:
    """Processes that start and end together: one of a role, or all of the trainer's ranks."""

    role: str
    owner: Children
    launch: Callable[[], list[Child]]
    members: list[Child] = field(default_factory=list)
    reports: bool = True
    """Whether it writes heartbeats and `ready`, which the broker does not."""
    ready: bool = False
    may_idle: bool = False
    crashes: int = 0
    progressed: bool = False
    """Since its last crash."""
    uptime: float = 0.0
    """From its start to its last heartbeat."""
    silence: dict[str, float] = field(default_factory=dict)
    """Seconds since each member's last heartbeat."""
    hung: bool = False
    started: float = 0.0
    trace: str = ""
    """The traceback with which it last ended."""

    def start(self) -> None:
        self.members = self.launch()
        self.ready = self.hung = False
        self.started, self.uptime = time.monotonic(), 0.0
        names = [process_name(member.process.pid) for member in self.members if not member.launch]
        self.silence = dict.fromkeys(names if self.reports else [], 0.0)

    def owns(self, process: str) -> bool:
        """Whether a process is a member, or the remote one that a member stands in for.

        A remote process is known from its first heartbeat on: until then it may be queued.
        """
        launch = process.partition("@")[2]
        return process in self.silence or any(each.launch == launch for each in self.members)

    @property
    def serves(self) -> bool:
        return self.role in ROLES and ROLES[self.role].serves

    @property
    def is_down(self) -> bool:
        """Whether it waits for its restart, or has been ready and fallen silent."""
        is_silent = self.ready and max(self.silence.values(), default=0) >= SILENT_SECONDS
        return is_silent or (self.started > 0 and not self.members)

    @property
    def queued_seconds(self) -> float:
        queued = self.reports and self.members and not self.silence
        return time.monotonic() - self.started if queued else 0


@dataclass(frozen=True)
class Supervisor:
    """Decides which unit has hung, and whether one that has ended starts again."""

    units: list[Unit]
    settings: RunSettings
    notify: Notify
    on_change: Callable[[], None]
    on_exit: Callable[[str, list[str]], None] = lambda role, processes: None

    def pids(self) -> dict[str, list[int]]:
        pids: dict[str, list[int]] = {unit.role: [] for unit in self.units}
        for unit in self.units:
            pids[unit.role] += [member.process.pid for member in unit.members]
        return pids

    def down_roles(self) -> set[str]:
        at_work = {unit.role for unit in self.units if not unit.is_down}
        return {unit.role for unit in self.units} - at_work

    def hear(self, metric: Metric) -> None:
        for unit in self.units:
            if unit.owns(metric.process):
                unit.silence[metric.process] = 0.0
                unit.ready |= metric.name == "ready"
                unit.progressed |= metric.name == CULPRIT_METRIC
                unit.uptime = time.monotonic() - unit.started
            if metric.name == "step" and unit.members and (unit.ready or not unit.reports):
                unit.progressed = True

    def pass_time(self, seconds: float) -> None:
        """Kills what has hung. Count only time in which a heartbeat would have been heard."""
        for unit in self.units:
            unit.silence = {name: silent + seconds for name, silent in unit.silence.items()}
            if max(unit.silence.values(), default=0) > self.settings.hang_timeout:
                unit.hung = True
                for member in unit.members:
                    member.end()

    async def wait_for_exit(self, unit: Unit) -> RollstreamError:
        """Ends the rest of the unit, and returns the cause."""
        ended = await unit.owner.first_exit(unit.members)
        unit.owner.kill(unit.members)
        self.on_exit(unit.role, list(unit.silence))
        unit.members, unit.silence, unit.trace = [], {}, "" if unit.hung else ended.trace()
        self.on_change()
        if unit.hung:
            timeout = self.settings.hang_timeout
            return RollstreamError(f"the {unit.role} process gave no heartbeat for {timeout:g} s")
        return ended.failure()

    async def restart(self, unit: Unit, cause: RollstreamError) -> None:
        """Starts the unit again after a pause, or raises the cause if that is pointless."""
        if isinstance(cause, InputError) or not self.settings.restarts:
            raise cause
        unit.crashes = crashes_in_a_row(
            unit.crashes, progressed=unit.progressed, uptime=unit.uptime, may_idle=unit.may_idle
        )
        unit.progressed = False
        if unit.crashes > self.settings.restarts:
            raise RollstreamError(giving_up(unit.role, unit.crashes, cause))
        pause = min(2 ** (unit.crashes - 1) - 1, _MAX_BACK_OFF_SECONDS)
        self.notify(f"{cause}; restarting it" + (f" in {pause} s" if pause else ""))
        await asyncio.sleep(pause)
        unit.start()
        self.on_change()
