"""Runs a function of the user's in child processes, where a hang or a crash costs one rollout."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from rollstream.producers.user_code.functions import AGENT, Outcome
from rollstream.producers.user_code.process import CallProcess, UserFunction
from rollstream.schemas.errors import InputError

_TICK = 0.1
_GROW_AFTER = 0.25  # seconds of calls that others queued behind: about the cost of a new process
_BLOCKED_AFTER = 1.0  # seconds past the time-out in which a working event loop reports it itself


@dataclass(frozen=True)
class _Job:
    arguments: list[Any]
    outcome: asyncio.Future[Outcome]


class CallPool:
    """Sync calls queue for a process each. Async calls share the event loop of one process.

    When that shared process blocks or dies, nobody knows which call did it. Its calls then go
    through the queue, alone in a process each, so that only the guilty one fails.
    """

    def __init__(self, function: UserFunction) -> None:
        self._function = function
        self._processes: list[CallProcess] = []
        self._shared: CallProcess | None = None
        self._jobs: asyncio.Queue[_Job] = asyncio.Queue()
        self._workers: list[asyncio.Task[None]] = []
        self._queued_seconds = 0.0
        self._closed = False
        self.foreign = False
        # A reward may as well finish. An agent that nobody waits for would go on calling.
        self._ends_cancelled = function.contract == AGENT

    async def start(self) -> None:
        process = self._spawn()
        try:
            if await process.loaded():
                self._shared = process
            self.foreign = process.foreign
        except BaseException:
            await self.close()
            raise
        self._workers.append(asyncio.create_task(self._work(None if self._shared else process)))

    async def call(self, arguments: list[Any]) -> Outcome:
        outcome = await self._call_shared(arguments)
        if outcome is None:
            outcome = await self._call_alone(arguments)
        return outcome

    async def close(self) -> None:
        """Ends every process. Calls that are still waiting are cancelled."""
        self._closed = True
        for worker in self._workers:
            worker.cancel()
        while not self._jobs.empty():
            self._jobs.get_nowait().outcome.cancel()
        for process in self._processes:
            if process.open_calls:
                process.kill()
        await asyncio.gather(*(process.close() for process in self._processes))

    def _spawn(self) -> CallProcess:
        process = CallProcess(self._function)
        self._processes = [*(other for other in self._processes if not other.ended), process]
        return process

    async def _call_shared(self, arguments: list[Any]) -> Outcome | None:
        """The outcome on the shared event loop, or None if the call has to run alone."""
        if self._shared is None or self._closed:
            return None
        try:
            if not self._shared.alive:
                self._shared = self._spawn()
            process = self._shared
            await process.loaded()
        except (InputError, OSError) as error:
            return _not_restarted(error)
        answer = process.call(arguments)
        try:
            await asyncio.wait([answer], timeout=self._function.timeout)
        except asyncio.CancelledError:
            if self._ends_cancelled:
                process.cancel(answer)
            raise
        await asyncio.wait([answer], timeout=_BLOCKED_AFTER)
        if not answer.done():
            process.kill()
            return {"timed_out": True} if process.open_calls == 1 else None
        return None if answer.result().lost else answer.result().outcome

    async def _call_alone(self, arguments: list[Any]) -> Outcome:
        if self._closed:
            raise asyncio.CancelledError
        job = _Job(arguments, asyncio.get_running_loop().create_future())
        self._jobs.put_nowait(job)
        return await job.outcome

    async def _work(self, process: CallProcess | None) -> None:
        while True:
            job = await self._jobs.get()
            if job.outcome.cancelled():
                continue
            try:
                if process is None or not process.alive:
                    process = self._spawn()
                    await process.loaded()
                outcome = await self._watch(process, job)
            except (InputError, OSError) as error:
                outcome = _not_restarted(error)
            except BaseException:
                job.outcome.cancel()
                raise
            if not job.outcome.cancelled():
                job.outcome.set_result(outcome)

    async def _watch(self, process: CallProcess, job: _Job) -> Outcome:
        answer = process.call(job.arguments)
        deadline = time.monotonic() + self._function.timeout
        while True:
            # Looks once more after the deadline, in case it was this event loop that was late.
            overdue = time.monotonic() > deadline
            await asyncio.wait([answer], timeout=_TICK)
            if answer.done():
                self._grow_if_behind(answer.result().seconds)
                return answer.result().outcome
            if overdue or (self._ends_cancelled and job.outcome.cancelled()):
                process.kill()
                return {"timed_out": True}
            self._grow_if_behind(_TICK)

    def _grow_if_behind(self, seconds: float) -> None:
        self._queued_seconds = 0.0 if self._jobs.empty() else self._queued_seconds + seconds
        if self._queued_seconds > _GROW_AFTER and len(self._workers) < self._function.workers:
            self._queued_seconds = 0.0
            self._workers.append(asyncio.create_task(self._work(None)))


def _not_restarted(error: Exception) -> Outcome:
    return {"error": f"could not be started again: {error}"}
