"""Seconds from the kill of each process until the run steps again, on a tiny model.

The steps that were already in the pipeline do not count: the clock stops at the first step whose
tickets were all issued after the kill.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.arguments import at_least
from benchmarks.harness import machine
from benchmarks.tiny_run import TinyRun, tiny_run

TARGET_SECONDS = 30
IN_THE_PIPELINE = 3  # run_ahead + 1
ROLES = ["dispatcher", "rollout", "grouper", "masker", "trainer", "broker"]


def seconds_to_recover(run: TinyRun, role: str) -> float:
    os.kill(run.pids()[role][-1], signal.SIGKILL)
    killed = time.monotonic()
    time.sleep(0.5)  # for `up` to print what was committed before
    run.wait_for(run.version() + IN_THE_PIPELINE + 1)
    return time.monotonic() - killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--rounds", type=at_least(1), default=2)
    parser.add_argument("--roles", nargs="+", default=ROLES, choices=ROLES)
    options = parser.parse_args()
    print(machine())
    worst = 0.0
    with (
        tempfile.TemporaryDirectory() as scratch,
        tiny_run(Path(scratch), options.overrides) as run,
    ):
        for role in options.roles:
            times = []
            for _ in range(options.rounds):
                run.wait_for(run.version() + 7)
                times.append(seconds_to_recover(run, role))
            print(f"{role}: {', '.join(f'{each:.1f}' for each in times)} s", flush=True)
            worst = max(worst, *times)
    print(f"worst {worst:.1f} s; target {TARGET_SECONDS}")
    sys.exit(worst > TARGET_SECONDS)


if __name__ == "__main__":
    main()
