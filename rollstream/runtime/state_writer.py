"""What only a supervisor knows, written to the log for `status` and the dashboard."""

import os
from collections import deque
from collections.abc import Iterable

from rollstream.log.control import read_control
from rollstream.log.health import DOWN_PREFIX, EXIT, STOPPING, SUPERVISOR
from rollstream.log.run_log import RunLog, process_name
from rollstream.log.topics import Topic
from rollstream.runtime.redaction import storable, storable_trace
from rollstream.schemas.base import MAX_DETAIL_CHARS
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Crash, Metric, Stop

_MAX_WAITING = 1000
_TRACE_LINES = 13


def crash_record(recipe: Recipe, role: str, cause: str, trace: str) -> Crash:
    """Keeps the end of the trace. Secrets go first, so that no cut leaves a part of one."""
    cause, trace = storable(cause, recipe), storable_trace(trace, recipe)
    lines = [line for line in trace.splitlines() if line.strip(" |^~")]  # without the carets
    end = "\n".join(lines[-_TRACE_LINES:])[2 - MAX_DETAIL_CHARS :]
    return Crash(role=role, cause=cause, trace=end if end == "\n".join(lines) else f"…\n{end}")


class StateWriter:
    """Holds each crash and exit until `flush`, since the broker may be what has crashed."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._name = process_name(os.getpid())
        self._waiting: deque[tuple[Topic, Crash | Metric]] = deque(maxlen=_MAX_WAITING)

    def crashed(self, role: str, cause: str, trace: str) -> None:
        self._waiting.append((Topic.CONTROL, crash_record(self._recipe, role, cause, trace)))

    def exited(self, role: str, processes: Iterable[str]) -> None:
        self._waiting += [
            (Topic.METRICS, Metric(role=role, name=EXIT, process=p)) for p in processes
        ]

    def leave(self) -> None:
        self.exited(SUPERVISOR, [self._name])

    async def flush(self, log: RunLog) -> None:
        while self._waiting:
            # Taken off first: a write that is cancelled still arrives, and would be there twice.
            await log.write(*self._waiting.popleft())

    async def beat(self, log: RunLog, down: Iterable[str], *, stopping: bool) -> None:
        values = {STOPPING: float(stopping)} | {DOWN_PREFIX + role: 1.0 for role in down}
        folder = os.fspath(self._recipe.run.folder)
        beat = Metric(
            role=SUPERVISOR, name="heartbeat", values=values, message=folder, process=self._name
        )
        await self.flush(log)
        await log.write(Topic.METRICS, beat)

    async def fail(self, log: RunLog, cause: str) -> None:
        """Stops the run with this cause, unless it has stopped already. A resume lifts that."""
        await self.flush(log)
        if (await read_control(log))[1] is None:
            message = storable(cause, self._recipe)
            await log.write(Topic.CONTROL, Stop(outcome="failed", message=message))
