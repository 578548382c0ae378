"""File locks, which the system releases however their holder ends."""

import asyncio
import fcntl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path


@contextmanager
def try_lock(path: Path, *, shared: bool = False) -> Iterator[bool]:
    """Yields whether the lock is now held."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            held = True
        except BlockingIOError:
            held = False
        yield held


def is_locked(path: Path) -> bool:
    """Whether anyone holds it alone. Asking takes a shared lock for an instant."""
    with try_lock(path, shared=True) as free:
        return not free


def is_free(path: Path) -> bool:
    """Whether nobody holds it, alone or shared."""
    with try_lock(path) as held:
        return held


@asynccontextmanager
async def await_lock(path: Path) -> AsyncIterator[None]:
    while True:
        with try_lock(path) as held:
            if held:
                yield
                return
        await asyncio.sleep(0.05)
