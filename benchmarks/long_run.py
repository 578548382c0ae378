"""Memory, disk and restart time early and late in one long run of a tiny model."""

import argparse
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks.arguments import at_least
from benchmarks.harness import machine
from benchmarks.tiny_run import tiny_run

WARM_UP_STEPS, SAMPLE_EVERY, RESUMES = 300, 20, 3
MAX_GROWTH, MAX_DISK_GROWTH, MAX_RESTART_RATIO = 0.10, 0.10, 1.25
# Small, so that retention has to work within the run.
SETTINGS = ["kafka.keep_gb=0.016", "train.lr=1e-6"]


def disk_bytes(folder: Path) -> int:
    total = 0
    for path in folder.glob("**/*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total


def seconds_to_resume(scratch: Path) -> tuple[float, int]:
    """The median time from the command to its first new step. Returns the last such step too."""
    times = []
    for _ in range(RESUMES):
        began = time.monotonic()
        with tiny_run(scratch, SETTINGS) as run:
            run.wait_for(1)
            times.append(time.monotonic() - began)
            version = run.version()
    print(
        f"resumes up to step {version}: {', '.join(f'{each:.1f}' for each in times)} s", flush=True
    )
    return median(times), version


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=at_least(1), default=2000, help="after the warm-up")
    steps = parser.parse_args().steps
    print(machine())
    memory: dict[str, list[int]] = {}
    disk = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        with tiny_run(scratch, SETTINGS) as run:
            run.wait_for(25)
        early = seconds_to_resume(scratch)
        with tiny_run(scratch, SETTINGS) as run:
            for version in range(WARM_UP_STEPS, WARM_UP_STEPS + steps + 1, SAMPLE_EVERY):
                run.wait_for(version)
                for role, (pid,) in run.pids().items():
                    memory.setdefault(role, []).append(psutil.Process(pid).memory_info().rss)
                disk.append(disk_bytes(run.folder))
            restarted = "restarting" in run.output.read_text()
        late = seconds_to_resume(scratch)

    growth = {role: max(sizes) / sizes[0] - 1 for role, sizes in memory.items()}
    for role, sizes in memory.items():
        print(
            f"{role}: {sizes[0] / 1e6:.0f} to {sizes[-1] / 1e6:.0f} MB, {growth[role]:+.1%} at most"
        )
    quarter = len(disk) // 4
    peaks = [max(disk[n * quarter : (n + 1) * quarter + 1]) for n in range(4)]
    print(f"disk at its most, by quarter: {', '.join(f'{peak / 1e6:.1f}' for peak in peaks)} MB")
    print(f"resume: {early[0]:.1f} s at step {early[1]}, {late[0]:.1f} s at step {late[1]}")
    level = peaks[3] <= (1 + MAX_DISK_GROWTH) * max(peaks[:3])
    del growth["broker"]  # no role: the JVM sizes its own heap, up to 512 MB
    steady = max(growth.values()) <= MAX_GROWTH and late[0] <= MAX_RESTART_RATIO * early[0]
    sys.exit("a role was restarted" if restarted else not (level and steady))


if __name__ == "__main__":
    main()
