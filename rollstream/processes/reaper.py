"""A script that kills the supervisor's children when the supervisor dies, even by SIGKILL.

It reads `+PID` and `-PID` lines, and `~PID` for a child that must get to cancel a remote job. Its
input ends only when the process that writes them is gone.
"""

import os
import signal
import sys
from contextlib import suppress

if __name__ == "__main__":
    last_signs = {int(line[1:]): line[0] for line in sys.stdin}
    for group, sign in last_signs.items():
        if sign != "-":
            with suppress(OSError):
                os.killpg(group, signal.SIGTERM if sign == "~" else signal.SIGKILL)
