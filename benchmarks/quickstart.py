"""Samples a second on the quickstart, beside TRL's GRPOTrainer, in alternating order.

A sample counts when it got a backward pass. Dynamic filtering is off on both sides, the masker
scores, and all of Rollstream's processes share the cores that TRL has to itself.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import QUICKSTART, Measured, machine, measure, read_topic, run_quickstart
from rollstream.cli.launch import ALLOCATOR_SETTINGS
from rollstream.schemas.recipe_file import load_recipe

TARGET = 3.0
# By then our pipeline is full, so the timed steps gain nothing from rollouts made before them.
WARM_UP_STEPS = 4


@dataclass(frozen=True)
class Result:
    run: Measured
    step_ends: list[float]
    step_samples: list[float]
    remark: str = ""

    @property
    def rate(self) -> float:
        seconds = self.step_ends[-1] - self.step_ends[WARM_UP_STEPS - 1]
        return sum(self.step_samples[WARM_UP_STEPS:]) / seconds

    @property
    def overall_rate(self) -> float:
        """From the command to its exit."""
        return sum(self.step_samples) / self.run.seconds

    def __str__(self) -> str:
        return (
            f"{self.rate:.2f} samples/s ({self.overall_rate:.2f} with start-up and exit), first "
            f"step after {self.step_ends[0] - self.run.began:.0f} s, "
            f"peak {self.run.peak_gigabytes:.1f} GB{self.remark}"
        )


def run_ours(scratch: Path, overrides: list[str]) -> Result:
    folder = scratch / "rollstream"
    run = run_quickstart(folder, [*overrides, "advantage.drop_no_signal=false"])
    events = read_topic(folder, "weights")
    ends = [event["time"] for event in events]
    samples = [event["metrics"]["rollouts"] for event in events]
    scored = sum(
        len(sample["trajectories"])
        for sample in read_topic(folder, "samples")
        if "scored_version" in sample and ends[WARM_UP_STEPS - 1] < sample["time"] <= ends[-1]
    )
    remark = f"; the timed steps trained {sum(samples[WARM_UP_STEPS:]):.0f} and scored {scored}"
    return Result(run, ends, samples, remark)


def run_trl(scratch: Path, overrides: list[str]) -> Result:
    times = scratch / "trl.json"
    command = [sys.executable, "-m", "benchmarks.trl_quickstart", str(times), *overrides]
    # The allocator settings that speed up our roles speed up TRL as well.
    env = ALLOCATOR_SETTINGS | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    run = measure(command, scratch / "trl.log", env)
    recipe = load_recipe(QUICKSTART, overrides)
    batch = recipe.train.groups_per_step * recipe.rollout.group_size
    return Result(run, json.loads(times.read_text()), [batch] * recipe.train.steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=12, help="timed steps in each run")
    options = parser.parse_args()
    print(f"{machine()}; torch {version('torch')}, TRL {version('trl')}")

    sides = [("rollstream", run_ours), ("TRL", run_trl)]
    ratios = []
    for seed in range(options.rounds):
        overrides = [f"run.seed={seed}", f"train.steps={WARM_UP_STEPS + options.steps}"]
        results = {}
        for name, run in reversed(sides) if seed % 2 else sides:
            with tempfile.TemporaryDirectory() as scratch:
                results[name] = run(Path(scratch), overrides)
            print(f"seed {seed}, {name}: {results[name]}", flush=True)
        ratios.append(results["rollstream"].rate / results["TRL"].rate)
    ratio = statistics.median(ratios)
    print(f"ratio {ratio:.2f} (from {min(ratios):.2f} to {max(ratios):.2f}); target {TARGET:g}")
    sys.exit(ratio < TARGET)


if __name__ == "__main__":
    main()
