"""How many threads sample on a CPU that other roles use too."""

import os
import sys
import time

import psutil
import torch

_WINDOW_SECONDS = 0.3


class ThreadShare:
    """As many as there are cores that no other process uses, and at least half of those allowed.

    A thread that shares its core holds up the others at the end of every operation.
    """

    def __init__(self) -> None:
        self._most = torch.get_num_threads()
        self._since, self._usable = time.monotonic(), _usable_seconds()

    def adapt(self) -> None:
        """Call it on the thread that uses the model."""
        if (elapsed := time.monotonic() - self._since) < _WINDOW_SECONDS:
            return
        before, self._usable, self._since = self._usable, _usable_seconds(), time.monotonic()
        cores = round((self._usable - before) / elapsed)
        threads = max(min(cores, self._most), self._most // 2, 1)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)


def _usable_seconds() -> float:
    """What this process has used of its cores so far, and what nobody has."""
    cores = psutil.cpu_times(percpu=True)
    own = os.sched_getaffinity(0) if sys.platform == "linux" else range(len(cores))
    return time.process_time() + sum(core.idle for n, core in enumerate(cores) if n in own)
