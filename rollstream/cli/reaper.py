"""A script that kills the supervisor's children when the supervisor dies, even by SIGKILL.

It reads `+PID` and `-PID` lines. Its input ends only when the process that writes them is gone.
"""

import os
import signal
import sys
from contextlib import suppress

if __name__ == "__main__":
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
