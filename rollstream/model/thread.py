"""The one thread on which a role uses its model, so that heartbeats go on meanwhile."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rollstream.schemas.errors import Hung

T = TypeVar("T")


class ModelThread:
    def __init__(self, name: str, timeout: float) -> None:
        self._pool = ThreadPoolExecutor(1, name)
        self._timeout = timeout

    async def run(self, work: Callable[[], T]) -> T:
        """Runs work on the thread, within a time limit: heartbeats cannot show that it hangs."""
        running = self.run_untimed(work)
        try:
            done, _ = await asyncio.wait([running], timeout=self._timeout)
        finally:
            running.cancel()
        if not done:
            raise Hung(
                f"the model has been at one piece of work for {self._timeout:g} s: "
                "if it needs that long, raise run.work_timeout"
            )
        return running.result()

    def run_untimed(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._pool.submit(work))
