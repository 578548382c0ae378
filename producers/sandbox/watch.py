"""The limits that hold for all of a sandbox's processes together, which no rlimit does."""

import asyncio
import math
import time
from contextlib import suppress
from pathlib import Path

import psutil

from rollstream.producers.sandbox.folders import MAX_DEPTH, entries
from rollstream.schemas.recipe.environments import SandboxSettings

_LOOK_SECONDS = 0.1
_OWN_PROCESSES = 3  # bubblewrap's two, and a relay
_BYTES_AN_ENTRY = 4096


async def first_excess(pid: int, work: Path, settings: SandboxSettings, disk_before: float) -> str:
    """Returns once a limit is passed, with its name."""
    next_walk = 0.0
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            processes = [root, *root.children(recursive=True)]
            if len(processes) > settings.max_processes + _OWN_PROCESSES:
                return f"it started over {settings.max_processes} processes"
            # Resident sizes count shared pages again, and the exact figure is slow to get.
            limit = settings.memory_mb * 2**20
            if _memory(processes, exact=False) > limit and _memory(processes, exact=True) > limit:
                return f"it took over {settings.memory_mb} MB of memory"
        if (began := time.monotonic()) > next_walk:
            if await asyncio.to_thread(disk_use, work) - disk_before > settings.disk_mb * 2**20:
                return f"it wrote over {settings.disk_mb} MB, or {MAX_DEPTH} folders deep"
            next_walk = began + 20 * (time.monotonic() - began)


def disk_use(folder: Path) -> float:
    """Infinite where it is nested too deep to be measured."""
    total = 0.0
    for entry, depth in entries(folder):
        with suppress(OSError):
            total += max(entry.stat(follow_symlinks=False).st_blocks * 512, _BYTES_AN_ENTRY)
        if depth == MAX_DEPTH:
            return math.inf
    return total


def _memory(processes: list[psutil.Process], *, exact: bool) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            used = process.memory_full_info() if exact else process.memory_info()
            total += getattr(used, "pss", used.rss)
    return total
