"""Trained tokens a second beside TRL: 4 groups of 8 rollouts, of 4 turns under one long prompt."""

import argparse
import sys
from collections import defaultdict

from benchmarks.arguments import at_least
from benchmarks.harness import judge, ratios
from benchmarks.runs import WORKLOADS, alternate, run_ours, run_trl

RECIPE = WORKLOADS / "turns.yaml"
WARM_UP = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=at_least(1), default=2)
    parser.add_argument("--steps", type=at_least(1), default=3, help="timed steps of Rollstream's")
    options = parser.parse_args()
    steps = f"train.steps={WARM_UP + options.steps}"
    sides = {
        "Rollstream": lambda seed: run_ours(RECIPE, [f"run.seed={seed}", steps]),
        # A step of TRL's takes minutes on a CPU, and it has no pipeline to fill.
        "TRL": lambda seed: run_trl(RECIPE, [f"run.seed={seed}", "train.steps=2"], per_pass=2),
    }
    rates = defaultdict(list)
    for name, run in alternate(options.rounds, sides):
        warm_up = 1 if name == "TRL" else WARM_UP
        rates[name].append(rate := run.rate(run.step_tokens, warm_up))
        print(
            f"{rate:.2f} tokens/s, {run.step_tokens[-1]:.0f} in the last step "
            f"({run.finished_per_trained(warm_up):.2f} finished for each trained); "
            f"{run.profile(warm_up)}"
        )
    sys.exit(not judge("tokens a second, over TRL's", ratios(rates["Rollstream"], rates["TRL"]), 8))


if __name__ == "__main__":
    main()
