"""Runs the reward function in this process, so that a breakpoint in it works."""

import asyncio
import copy
import inspect
import os
import signal
import sys
from bdb import BdbQuit
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from rollstream.producers.rewards.context import ContextSource
from rollstream.producers.rewards.function import (
    Sampled,
    Score,
    Transcript,
    function_name,
    to_score,
)
from rollstream.producers.rewards.styles import load_reward
from rollstream.producers.user_code.loading import Outcome, raised, returned
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.recipe.data import RewardSettings
from rollstream.schemas.records import Task

_RING_AGAIN = 0.5  # for a function that swallows the first alarm
_LONGEST_TIMER = 1e8  # the most that every system's setitimer takes


class _Overdue(BaseException):
    """Not an Exception, which reward functions like to catch."""


class _DebuggerQuit(RollstreamError):
    exit_code = 130

    def __init__(self) -> None:
        super().__init__("the debugger was quit")


class InlineReward:
    """Calls one at a time on the main thread. The caller's event loop stands still meanwhile."""

    def __init__(
        self,
        settings: RewardSettings,
        context: ContextSource | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """`env` holds the variables that the function may see, as in a run."""
        self._withheld = os.environ.keys() - (os.environ if env is None else env).keys()
        self._context = context or ContextSource()
        self._settings = settings
        self._loop = asyncio.new_event_loop()
        self._quit = False

    async def start(self) -> None:
        with _outside_the_event_loop(), _without_variables(self._withheld):
            self._function, self._foreign = load_reward(function_name(self._settings))

    async def score(
        self, task: Task, transcript: Transcript, sampled: Sampled | None = None
    ) -> Score:
        arguments: list[object] = [task.row, transcript]
        if self._foreign:
            arguments.append(await self._context.of(task, transcript, sampled))
        with _outside_the_event_loop(), _without_variables(self._withheld):
            outcome = self._call(arguments)
        return to_score(outcome, self._settings, task)

    async def close(self) -> None:
        self._loop.close()

    def _call(self, arguments: list[object]) -> Outcome:
        if self._quit:  # or each of the other rollouts would stop at the breakpoint too
            raise _DebuggerQuit
        # A child process would get copies too.
        arguments = copy.deepcopy(arguments)
        try:
            with _time_limit(self._settings.timeout):
                result = self._function(*arguments)
                return returned(self._finish(result) if inspect.isawaitable(result) else result)
        except _Overdue:
            return {"timed_out": True}
        except BdbQuit:
            self._quit = True
            raise _DebuggerQuit from None
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return raised(error)

    def _finish(self, awaitable: Awaitable[object]) -> object:
        call = asyncio.ensure_future(awaitable, loop=self._loop)
        try:
            return self._loop.run_until_complete(call)
        finally:
            if call.cancel():
                self._loop.run_until_complete(asyncio.wait([call]))


@contextmanager
def _outside_the_event_loop() -> Iterator[None]:
    """Lets the function call asyncio.run(), as it can in a child process."""
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)


@contextmanager
def _without_variables(names: Iterable[str]) -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    rang = False

    def ring(*_: object) -> None:
        nonlocal rang
        if _debugger_attached():
            signal.setitimer(signal.ITIMER_REAL, 0)
        else:
            rang = True
            raise _Overdue

    old_handler = signal.signal(signal.SIGALRM, ring)
    old_timer = signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_TIMER), _RING_AGAIN)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *old_timer)
        signal.signal(signal.SIGALRM, old_handler)
    if rang:
        raise _Overdue  # the function caught it, and its result is no verdict on the reply


def _debugger_attached() -> bool:
    # Since Python 3.12 a debugger can use sys.monitoring in place of a trace function.
    monitoring = getattr(sys, "monitoring", None)
    return bool(sys.gettrace() or (monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID)))
