"""Running coroutines side by side: until one ends, in the background, or from plain code."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from typing import Any, NoReturn, TypeVar

from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.user_functions import first_cause

T = TypeVar("T")

_RETRY_SECONDS = 1


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine to its end from plain code, also where an event loop is running already.

    Ctrl-C cancels the work, and waits for its clean-up.
    """
    loop = asyncio.new_event_loop()
    task, ended = loop.create_task(work), threading.Event()

    def run() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            ended.set()

    threading.Thread(target=run, daemon=True).start()
    try:
        ended.wait()
    except KeyboardInterrupt:
        with suppress(RuntimeError):  # it has just ended
            loop.call_soon_threadsafe(task.cancel)
        ended.wait()
        raise
    return task.result()


class BackgroundLoop:
    """An event loop on a thread of its own, for what plain code keeps open between calls."""

    def __init__(self) -> None:
        self.stack = AsyncExitStack()
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        running = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return running.result()
        finally:
            running.cancel()  # after Ctrl-C

    def enter(self, context: AbstractAsyncContextManager[T]) -> T:
        """Opens it until `close`."""
        return self.call(self.stack.enter_async_context(context))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # the garbage collector runs on any
            self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
            runner.run(self.stack.aclose())


class GracefulStop:
    """Lets work finish what it has begun, before it is cancelled."""

    def __init__(self) -> None:
        self.is_requested = False
        self._may_stop = asyncio.Event()
        self._may_stop.set()

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """Surrounds work that looks at `is_requested`, and then ends by itself."""
        self._may_stop.clear()
        try:
            yield
        finally:
            self._may_stop.set()

    async def request(self, seconds: float) -> None:
        """Waits until nothing postpones the stop, for at most that long."""
        self.is_requested = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._may_stop.wait(), seconds)


async def first_to_end(*work: Coroutine[Any, Any, T]) -> T:
    """The result or error of whichever ends first. The others are cancelled."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    try:
        return next(task for task in tasks if task in done).result()
    except ExceptionGroup as group:
        raise first_cause(group) from None


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """All results in order. At the first error the rest is cancelled, and that error is raised."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


@asynccontextmanager
async def background_tasks(*work: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(repeat_forever(each)) for each in work]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def repeat_forever(work: Callable[[], Awaitable[object]]) -> NoReturn:
    """Does the work again and again, whatever it raises."""
    while True:
        try:
            await work()
        except RollstreamError as error:
            logging.getLogger("background").warning("%s", error)
        except Exception:
            logging.getLogger("background").exception("unexpected error")
        await asyncio.sleep(_RETRY_SECONDS)


@asynccontextmanager
async def timeout_while_running(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but a stall of this process counts as a tenth of it at most.

    An import from a slow disk can hold the event loop for minutes, while the answer waits unread.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def count_down(tenths: int) -> None:
        nonlocal timer
        if tenths:
            timer = loop.call_later(seconds / 10, count_down, tenths - 1)
        else:
            limit.reschedule(loop.time())

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(seconds / 10, count_down, 9)
        try:
            yield
        finally:
            timer.cancel()
