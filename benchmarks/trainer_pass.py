"""The trainer's forward and backward pass, as a share of this machine's best matrix product."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.arguments import add_model, at_least
from benchmarks.harness import judge, machine, with_roles_allocator
from benchmarks.shapes import Shape, random_batch, training_flops
from rollstream.model.loading import load_model
from rollstream.model.products import product
from rollstream.model.scorer import Scorer
from rollstream.schemas.rollouts import Trajectory
from rollstream.text.model_files import fetch_model

# Each is one pass, of at most the default `train.micro_batch_tokens`.
SHAPES = {
    "quickstart": Shape(system=24, question=14, reply=8),
    "GSM8K": Shape(system=24, question=80, reply=128, groups=1, group_size=15),
    "agent": Shape(system=1000, question=14, reply=16, turns=4, observation=18, groups=1),
}
SIDE = 2048


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def product_rate() -> float:
    """Of the faster library. The median of several, as for the passes."""
    a, b = torch.randn(2, SIDE, SIDE)
    ways = (lambda: a @ b.T, lambda: product(a, b))
    return 2 * SIDE**3 / min(statistics.median(seconds(way) for _ in range(5)) for way in ways)


def train_on(scorer: Scorer, batch: list[Trajectory]) -> None:
    scorer.zero_grad()
    scorer(batch).mean().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model(parser)
    parser.add_argument("--rounds", type=at_least(1), default=3)
    options = parser.parse_args()
    with_roles_allocator()
    model = load_model(fetch_model(options.model), torch.device("cpu"), torch.float32)
    scorer = Scorer(model)
    print(f"{machine()}; {options.model}; {scorer.self_check() or 'block-sparse trees'}")
    met = []
    for name, shape in SHAPES.items():
        batch = random_batch(shape, model.config.vocab_size)
        one_pass, flops = partial(train_on, scorer, batch), training_flops(model, batch)
        one_pass()
        rounds = [(product_rate(), flops / seconds(one_pass)) for _ in range(options.rounds)]
        peak, ours = (statistics.median(side) / 1e9 for side in zip(*rounds, strict=True))
        what = f"{name}, {ours:.0f} of {peak:.0f} GFLOP/s, in %"
        met.append(judge(what, [100 * ours / peak for peak, ours in rounds], 70))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
