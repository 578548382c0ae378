"""What a container or a scheduler allows this process."""

import math
from contextlib import suppress
from pathlib import Path

import psutil


def container_limit(root: Path = Path("/")) -> float:
    """The least `memory.max` of this process's cgroup and those above it."""
    limits = [math.inf]
    with suppress(OSError):
        own = Path((root / "proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # it has none, or `max`
                limits.append(int((root / "sys/fs/cgroup" / group / "memory.max").read_text()))
    return min(limits)


def spare_memory() -> float:
    """The host's bytes that are clearly free for a copy that the memory plan does not count."""
    return float(min(psutil.virtual_memory().available / 2, container_limit() / 4))
