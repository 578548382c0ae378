"""Processes that take turns on one GPU, since its memory is too small for all of them at once.

Whoever holds the card's lock may use its memory. A process that wants it holds a second lock while
it waits, which the holder can see, and which keeps the holder from taking the card straight back.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import torch

from rollstream.model.device import card_name, give_back
from rollstream.schemas.recipe import Recipe
from rollstream.store.locks import await_lock, is_locked

TURN_SECONDS = 15.0
"""A process with work keeps the card so long while another waits. A change costs seconds."""
IDLE_SECONDS = 0.2
"""The pause between two pieces of work that still belong to one turn."""
_POLL_SECONDS = 0.05


class Turns:
    """One process's turns. Without `take_turns` around it, it is always this process's turn."""

    def __init__(self) -> None:
        self.wake: Callable[[], Awaitable[None]] | None = None
        self.sleep: Callable[[], Awaitable[None]] | None = None
        self._is_ours, self._wanted = asyncio.Event(), asyncio.Event()
        self._is_ours.set()
        self._wanting = self._holding = 0
        self._last_wanted = 0.0

    @contextmanager
    def wanting(self) -> Iterator[None]:
        """Asks for turns, for work that waits between `sleep` and `wake`."""
        self._wanting += 1
        self._wanted.set()
        try:
            yield
        finally:
            self._wanting -= 1
            self._last_wanted = time.monotonic()
            if not self._wanting:
                self._wanted.clear()

    @asynccontextmanager
    async def holding(self) -> AsyncIterator[None]:
        """Waits for a turn, which lasts at least as long as the block. Blocks may nest."""
        with self.wanting():
            while not (self._holding or self._is_ours.is_set()):
                await self._is_ours.wait()
            self._holding += 1
            try:
                yield
            finally:
                self._holding -= 1

    @asynccontextmanager
    async def sharing(self, lock: Path, device: torch.device) -> AsyncIterator["Turns"]:
        """Takes turns with every process that names the same `lock`."""
        lock.parent.mkdir(parents=True, exist_ok=True)
        self._is_ours.clear()
        async with asyncio.TaskGroup() as tasks:
            alternating = tasks.create_task(self._alternate(lock, device))
            yield self
            await asyncio.to_thread(give_back, device)  # a trainer outlives its last step
            alternating.cancel()

    async def _alternate(self, lock: Path, device: torch.device) -> None:
        queue = lock.with_name(f"{lock.name}.next")
        while True:
            await self._wanted.wait()
            async with AsyncExitStack() as turn:
                async with await_lock(queue):
                    await turn.enter_async_context(await_lock(lock))
                if self.wake:
                    await self.wake()
                self._is_ours.set()
                await self._until_over(queue)
                if self.sleep:
                    await self.sleep()
                await asyncio.to_thread(give_back, device)

    async def _until_over(self, queue: Path) -> None:
        began = time.monotonic()
        while self._is_ours.is_set() or self._holding:
            await asyncio.sleep(_POLL_SECONDS)
            now = time.monotonic()
            is_idle = not self._wanting and now - self._last_wanted > IDLE_SECONDS
            if (is_idle or now - began > TURN_SECONDS) and is_locked(queue):
                self._is_ours.clear()


@asynccontextmanager
async def take_turns(recipe: Recipe, device: torch.device) -> AsyncIterator[Turns]:
    """Takes turns with the run's other processes on that device, if the recipe says so."""
    if recipe.gpus.take_turns and device.type != "cpu":
        lock = recipe.run.folder / "turns" / card_name(device)
        async with Turns().sharing(lock, device) as turns:
            yield turns
    else:
        yield Turns()
