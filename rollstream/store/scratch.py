"""A process's own folder among others', which does not pile up after crashes."""

import fcntl
import shutil
import uuid
import weakref
from pathlib import Path

_LOCK = "lock"


class Scratch:
    """It lasts as long as this object. Making one clears away those of processes that have died."""

    def __init__(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self.path = root / uuid.uuid4().hex[:12]
        with (root / _LOCK).open("a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            for other in filter(_is_abandoned, root.glob("*/")):
                shutil.rmtree(other, ignore_errors=True)
            self.path.mkdir()
            lock = (self.path / _LOCK).open("a")
            fcntl.flock(lock, fcntl.LOCK_EX)
        weakref.finalize(self, lock.close)
        self.close = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def _is_abandoned(folder: Path) -> bool:
    try:
        with (folder / _LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
