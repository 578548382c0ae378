"""A process's own folder among others', which does not pile up after crashes."""

import fcntl
import shutil
import socket
import time
import uuid
import weakref
from pathlib import Path

_LOCK = "lock"
_GRACE_SECONDS = 86_400


class Scratch:
    """It lasts as long as this object. Making one clears away those of processes that have died."""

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
    """A shared disk may not show another host's locks, so its folders get a day's grace."""
    try:
        young = time.time() - folder.stat().st_mtime < _GRACE_SECONDS
        if young and not folder.name.startswith(_kernel()):
            return False
        with (folder / _LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _kernel() -> str:
    """Unlike a host's name, it is the same in all containers that share their locks."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text()[:8] if boot.exists() else socket.gethostname()
