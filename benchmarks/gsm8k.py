"""Samples a second on GSM8K beside TRL: 4 groups of 8 replies, of up to 128 tokens each."""

import argparse
import sys
from collections import defaultdict

from benchmarks.arguments import at_least, existing_file
from benchmarks.harness import judge, ratios
from benchmarks.runs import WORKLOADS, alternate, run_ours, run_trl

RECIPE = WORKLOADS / "gsm8k.yaml"
# Our pipeline takes steps to fill. TRL has none, and only touches its memory for the first time.
WARM_UP = {"Rollstream": 3, "TRL": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=existing_file, help="GSM8K's train.jsonl")
    parser.add_argument("--rounds", type=at_least(1), default=2)
    parser.add_argument("--steps", type=at_least(1), default=3, help="timed steps in each run")
    options = parser.parse_args()

    def settings(name: str, seed: int) -> list[str]:
        steps = WARM_UP[name] + options.steps
        return [f"data.train={options.file.absolute()}", f"run.seed={seed}", f"train.steps={steps}"]

    sides = {
        "Rollstream": lambda seed: run_ours(RECIPE, settings("Rollstream", seed)),
        "TRL": lambda seed: run_trl(RECIPE, settings("TRL", seed), per_pass=8),
    }
    rates = defaultdict(list)
    for name, run in alternate(options.rounds, sides):
        warm_up = WARM_UP[name]
        rates[name].append(run.rate(run.step_samples, warm_up))
        print(
            f"{rates[name][-1]:.3f} samples/s, {run.rate(run.step_tokens, warm_up):.1f} tokens/s "
            f"({run.finished_per_trained(warm_up):.2f} finished for each trained); "
            f"{run.profile(warm_up)}"
        )
    sys.exit(
        not judge("samples a second, over TRL's", ratios(rates["Rollstream"], rates["TRL"]), 2)
    )


if __name__ == "__main__":
    main()
