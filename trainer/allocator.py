"""Roles keep freed memory, which spares them page faults. A sharded rank cannot afford to."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


def give_freed_memory_back() -> None:
    """Gathered weights come and go between lasting tensors, and their holes would add up."""
    if platform.libc_ver()[0] == "glibc":
        for setting in (_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX):
            ctypes.CDLL(None).mallopt(setting, 2**20)
