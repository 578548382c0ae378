"""The work that goes on behind the gateway's requests."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import NoReturn

from rollstream.schemas.errors import RollstreamError

_RETRY_SECONDS = 1


@asynccontextmanager
async def running_chores(*chores: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(persist(chore)) for chore in chores]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def persist(work: Callable[[], Awaitable[object]]) -> NoReturn:
    """Does the work again and again: nothing behind the gateway may take it down."""
    while True:
        try:
            await work()
        except RollstreamError as error:
            logging.getLogger("gateway").warning("%s", error)
        except Exception:
            logging.getLogger("gateway").exception("unexpected error")
        await asyncio.sleep(_RETRY_SECONDS)
