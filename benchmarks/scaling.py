"""What ten times the length, group, run or data set costs the data plane, in time and memory."""

import argparse
import asyncio
import json
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from benchmarks.arguments import at_least
from benchmarks.harness import QUICKSTART, judge, machine, with_roles_allocator
from benchmarks.pipeline import Load, carry
from benchmarks.shapes import Shape
from rollstream.config.loading import load_recipe
from rollstream.data import training_tasks

LIMIT = 11  # "about ten"
SHORT = Shape(system=900, question=100, reply=600, turns=4, observation=200)
# Ten times the turns too, as with a real agent.
LONG = Shape(system=900, question=100, reply=700, turns=11, observation=130)
LONGER = Shape(system=900, question=330, reply=700, turns=119, observation=131)


def flow(load: Load) -> tuple[float, float]:
    costs = asyncio.run(carry(load))
    return costs.seconds, sum(costs.grown_bytes.values())


def deal(file: Path) -> tuple[float, float]:
    """Reads and checks a data set, and draws the tasks of one epoch."""
    recipe = load_recipe(QUICKSTART, [f"data.train={file}"])
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    tasks = training_tasks(recipe)
    for number in range(len(tasks)):
        tasks.for_ticket(0, number)
    seconds = time.perf_counter() - start
    return seconds, _peak_bytes() - before


def _peak_bytes() -> int:
    """Not `ru_maxrss`, which a new process inherits from its parent."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def data_set(rows: int) -> tuple[float, float]:
    with (
        tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh,
    ):
        for number in range(rows):
            print(json.dumps({"prompt": f"Is {number} odd? " * 30, "answer": number}), file=file)
        file.flush()
        return fresh.submit(deal, Path(file.name)).result()


CASES = {
    f"trajectories of {LONG.length:,} and {LONGER.length:,} tokens": [
        partial(flow, Load(shape, steps=12)) for shape in (LONG, LONGER)
    ],
    "groups of 8 and 80": [
        partial(flow, Load(SHORT._replace(group_size=size), steps=25)) for size in (8, 80)
    ],
    "runs of 40 and 400 steps": [partial(flow, Load(SHORT, steps)) for steps in (40, 400)],
    "data sets of 50,000 and 500,000 rows": [partial(data_set, n) for n in (50_000, 500_000)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=at_least(1), default=3)
    rounds = parser.parse_args().rounds
    with_roles_allocator()
    print(f"{machine()}; memory is the growth of all stages, each at its peak")
    met = []
    for name, (small, large) in CASES.items():
        times, memories = [], []
        for _ in range(rounds):
            (seconds, memory), (more_seconds, more_memory) = small(), large()
            print(
                f"{name}: {seconds:.1f} and {more_seconds:.1f} s, "
                f"{memory / 1e6:.0f} and {more_memory / 1e6:.0f} MB"
            )
            times.append(more_seconds / seconds)
            memories.append(more_memory / memory)
        met.append(judge("  time", times, LIMIT, at_most=True))
        met.append(judge("  memory", memories, LIMIT, at_most=True))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
