"""What other users of a machine can see of a command: its arguments, and its output's file."""

import ctypes
import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def show_in_ps(command: Sequence[str]) -> None:
    """Overwrites this process's arguments, as far as there is room. It needs Linux."""
    with suppress(OSError, ValueError):
        fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
        start, end = map(int, fields[45:47])
        title = b"\0".join(map(os.fsencode, command))
        if start:
            ctypes.memmove(start, title[: end - start - 1].ljust(end - start, b"\0"), end - start)


def hide_admin_key() -> None:
    """Takes the value of an override that holds it out of this process's arguments."""
    words = sys.orig_argv
    hidden = [f"{w.partition('=')[0]}=" if "admin_key" in w and "=" in w else w for w in words]
    if hidden != words:
        show_in_ps(hidden)


def close_output() -> None:
    """Takes other users' rights from a file that standard output goes to, such as `nohup.out`."""
    with suppress(OSError, ValueError):
        found = os.fstat(descriptor := sys.stdout.fileno())
        if stat.S_ISREG(found.st_mode):
            os.fchmod(descriptor, found.st_mode & stat.S_IRWXU)
