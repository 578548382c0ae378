"""Running a coroutine so that Ctrl-C and its kin let it clean up."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run_until_interrupted(work: Coroutine[Any, Any, T]) -> T:
    """Runs the work. The first signal cancels it and ends in KeyboardInterrupt; later ones wait."""
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(work)

    def interrupt() -> None:
        if not task.cancelling():
            task.cancel()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    for number in numbers:
        loop.add_signal_handler(number, interrupt)
    try:
        return loop.run_until_complete(task)
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        loop.run_until_complete(loop.shutdown_asyncgens())
        for number in numbers:
            loop.remove_signal_handler(number)


def allow_another_interrupt(task: asyncio.Task[Any] | None = None) -> None:
    """Lets the next signal cancel a clean-up that waits for others, and so may take for ever.

    `task` is the one that signals cancel, if that is not the current one.
    """
    if task := task or asyncio.current_task():
        task.uncancel()
