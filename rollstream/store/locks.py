"""File locks, which the system releases however their holder ends, and locked scratch folders."""

import asyncio
import fcntl
import shutil
import socket
import time
import uuid
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

_POLL_SECONDS = 0.05
_LOCK = "lock"
_GRACE_SECONDS = 86_400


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


class ScratchFolder:
    """A process's own folder, for this object's life. Making one deletes those of dead ones."""

    def __init__(self, root: Path) -> None:
        root.mkdir(0o700, parents=True, exist_ok=True)
        self.path = root / f"{_kernel()}-{uuid.uuid4().hex[:12]}"
        with (root / _LOCK).open("a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            for other in filter(_is_abandoned, root.glob("*/")):
                shutil.rmtree(other, ignore_errors=True)
            self.path.mkdir(0o700)
            lock = (self.path / _LOCK).open("a")
            fcntl.flock(lock, fcntl.LOCK_EX)
        weakref.finalize(self, lock.close)
        self.close = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def _is_abandoned(folder: Path) -> bool:
    """Whether its process has died. Another host's lock may not show, so it gets a day's grace."""
    try:
        young = time.time() - folder.stat().st_mtime < _GRACE_SECONDS
        if young and not folder.name.startswith(_kernel()):
            return False
        return is_free(folder / _LOCK)
    except OSError:
        return False


def _kernel() -> str:
    """An id that, unlike a host's name, is the same in all containers that share their locks."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text()[:8] if boot.exists() else socket.gethostname()
