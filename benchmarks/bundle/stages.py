"""The commands that run on the host, and running one under a time limit."""

import os
import re
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.bundle import ROOT

SHARES = {"loop": 2, "quickstart": 3, "tests": 3, "benchmark": 4}
"""Of the time that is left, in the order of running. What a stage leaves goes to the later ones."""
GRACE_SECONDS = 8

_VERDICT = re.compile(r"^\[gw\d+\] \[ *\d+%\] (PASSED|FAILED|ERROR|SKIPPED) ", re.MULTILINE)


def limit_of(stages: Sequence[str], seconds_left: float) -> float:
    """For the first of those that are still to run."""
    return seconds_left * SHARES[stages[0]] / sum(SHARES[each] for each in stages)


def files_with_gpu_tests() -> list[str]:
    """Others import clients and frameworks that the host lacks, so they are not collected."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(f.relative_to(ROOT)) for f in files if re.search(r"mark\.gpu\b", f.read_text())]


def pytest_arguments() -> list[str]:
    workers = min(8, max(1, (os.cpu_count() or 1) // 2))
    parallel = [f"--numprocesses={workers}", "--dist=worksteal"]
    output = ["--verbose", "--tb=short", "--color=no", "--durations=15", "-p", "no:cacheprovider"]
    chosen = ["-m", "gpu", "-k", "not real_model"]  # which is a stage of its own
    files = ["--continue-on-collection-errors", *files_with_gpu_tests()]
    return ["pytest", *parallel, *output, *chosen, *files]


def verdicts_in(pytest_log: str) -> dict[str, int]:
    """From each test's own line, since a run that is cut short may have no summary."""
    return dict(Counter(verdict.lower() for verdict in _VERDICT.findall(pytest_log)))


def run_limited(command: Sequence[object], env: Mapping[str, str], log: Path, limit: float) -> str:
    """Returns "passed", "failed" or "out of time". Nothing of its process group outlives it."""
    grace = min(GRACE_SECONDS, limit / 2)
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=ROOT,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        return "failed" if process.wait(limit - grace) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        # Interrupted, pytest and the loop still print why things failed.
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(grace)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def heed_signals() -> None:
    """A shell starts background jobs with SIGINT ignored, which the stages would inherit."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit("interrupted"))
