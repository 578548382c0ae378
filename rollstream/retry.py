"""Trying again, and waiting for a condition. To limit the time, use `asyncio.timeout`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


async def retry(
    attempt: Callable[[], Awaitable[T]], *on: type[Exception], pauses: Iterable[float]
) -> T:
    """Calls `attempt` again after each pause, for as long as it raises one of `on`.

    After the last pause its error is raised. With `itertools.repeat(seconds)` there is no last.
    """
    for pause in pauses:
        with suppress(*on):
            return await attempt()
        await asyncio.sleep(pause)
    return await attempt()


async def wait_until(condition: Callable[[], object], every: float = 0.05) -> None:
    """Polls a condition that has no event to wait on."""
    while not condition():
        await asyncio.sleep(every)
