"""No mask, IcePop and KPop on a tiny model, at a short and a long lag and with noisy samplers.

python -m benchmarks.masks
"""

import argparse
import asyncio
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from benchmarks.arguments import at_least
from benchmarks.harness import machine
from benchmarks.masks_loop import Curve, train
from benchmarks.masks_task import write_starting_model
from rollstream.schemas.recipe import Recipe
from rollstream.trainer.ranks import Ranks

MASKS = {
    "none": None,
    "IcePop": {"metric": "ratio", "lower": 0.5, "upper": 5},
    "KPop": {"metric": "binary_kl", "upper": 2},
}
LAGS = (1, 32)
SAMPLERS = ("float32", "float8", "int4")
LEARNING_RATE = 5e-4  # the best of 2e-4, 5e-4 and 1e-3 on-policy, with no mask and another seed
LAST_EVALUATIONS = 5


def recipe_for(model: Path, seed: int, mask: str, steps: int, lr: float) -> Recipe:
    return Recipe.model_validate(
        {
            "run": {"name": "masks", "seed": seed},
            "model": {"path": str(model), "device": "cpu", "dtype": "float32"},
            "advantage": {"drop_no_signal": False},
            "masker": {"score": False},
            "rejection_sampling": MASKS[mask],
            "train": {"steps": steps, "lr": lr, "groups_per_step": 8, "micro_batch_tokens": 512},
        }
    )


def mean_metric(curves: list[Curve], name: str) -> float:
    return fmean(step[name] for curve in curves for step in curve.metrics)


def collapsed(curve: Curve) -> bool:
    """Whether the reward ever fell below half of its best so far."""
    return bool(np.any(curve.rewards < np.maximum.accumulate(curve.rewards) / 2))


def summary(curves: list[Curve]) -> str:
    ends = [fmean(curve.rewards[-LAST_EVALUATIONS:]) for curve in curves]
    return (
        f"{fmean(ends):.2f} ({min(ends):.2f} to {max(ends):.2f}) | "
        f"{mean_metric(curves, 'masked_share'):.2%} | {mean_metric(curves, 'clamped_share'):.2%} | "
        f"{mean_metric(curves, 'logprob_gap_mean'):.3f} | {sum(map(collapsed, curves))}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=at_least(1), default=3)
    parser.add_argument("--steps", type=at_least(1), default=250)
    options = parser.parse_args()
    torch.set_num_threads(1)
    ranks = Ranks.join("cpu")
    print(f"{machine()}, 1 thread; {options.seeds} seeds of {options.steps} steps")
    with tempfile.TemporaryDirectory() as scratch:
        models = [write_starting_model(Path(scratch, str(n)), n) for n in range(options.seeds)]

        def run_seeds(sampler: str, lag: int, mask: str, steps: int, lr: float) -> list[Curve]:
            recipes = [recipe_for(each, seed, mask, steps, lr) for seed, each in enumerate(models)]
            return [asyncio.run(train(recipe, ranks, lag, sampler)) for recipe in recipes]

        for sampler in ("bfloat16", *SAMPLERS):
            frozen = run_seeds(sampler, 0, "none", steps=5, lr=0)
            gap = mean_metric(frozen, "logprob_gap_mean")
            print(f"a {sampler} sampler's mean gap on the starting weights: {gap:.4f}")
        print(f"starting reward: {fmean(curve.rewards[0] for curve in frozen):.2f}")
        print("| sampler | lag | mask | reward | masked | capped | mean gap | collapses |")
        for sampler, lag, mask in product(SAMPLERS, LAGS, MASKS):
            curves = run_seeds(sampler, lag, mask, options.steps, LEARNING_RATE)
            print(f"| {sampler} | {lag} | {mask} | {summary(curves)} |", flush=True)
    print(f"{time.process_time() / 60:.0f} minutes of CPU time")
    ranks.leave()


if __name__ == "__main__":
    main()
