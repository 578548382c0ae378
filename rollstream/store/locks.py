"""File locks, which the system releases however their holder ends."""

import asyncio
import fcntl
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

_POLL_SECONDS = 0.05


@contextmanager
def try_lock(path: Path, *, shared: bool = False, timeout: float = 0) -> Iterator[bool]:
    """Yields whether the lock is now held. It blocks for up to `timeout` seconds to get it."""
    deadline = time.monotonic() + timeout
    with path.open("a") as file:
        while True:
            try:
                fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                held = True
            except BlockingIOError:
                held = False
            if held or time.monotonic() >= deadline:
                break
            time.sleep(_POLL_SECONDS)
        yield held


@asynccontextmanager
async def await_lock(path: Path, on_busy: Callable[[], None] = lambda: None) -> AsyncIterator[None]:
    """Waits for the lock. `on_busy` is called after each refusal, and may raise to give up."""
    while True:
        with try_lock(path) as held:
            if held:
                yield
                return
        on_busy()
        await asyncio.sleep(_POLL_SECONDS)


def is_locked(path: Path) -> bool:
    """Whether anyone holds it alone. Asking takes a shared lock for an instant."""
    with try_lock(path, shared=True) as free:
        return not free


def is_free(path: Path) -> bool:
    """Whether nobody holds it, alone or shared."""
    with try_lock(path) as held:
        return held
