"""Training and decoding on one GPU, with random weights: no broker and no download.

With --tiny it runs small models on any device, which shows that it works and measures nothing.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.arguments import at_least
from benchmarks.figures import Figures

CASES = ("passes", "step", "decode", "qwen3-0.6b", "qwen3-4b-lora")
"""The most telling come first, in case a time limit ends the rest."""
MISSED, NO_GPU = 3, 4
"""A case's exit codes."""


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=CASES)
    add("--tiny", action="store_true")
    add("--rounds", type=at_least(1), default=3, help="after the first, which is timed apart")
    add("--peak-tflops", type=at_least(1), help="the GPU's, dense and in 16 bits")
    add("--figures", type=Path, metavar="FILE", help="gets each figure as a line of JSON")
    return parser


def main() -> None:
    options = (arguments := parser()).parse_args()
    if options.figures and not options.figures.parent.is_dir():
        arguments.error(f"--figures: there is no folder {options.figures.parent}")
    codes = []
    with tempfile.TemporaryDirectory() as models:
        for case in options.cases:
            # A process each, so that neither memory nor a failure reaches the next.
            command = [sys.executable, "-m", "benchmarks.gpu_cases", case, models, *sys.argv[1:]]
            codes.append(subprocess.run(command).returncode)
            if codes[-1] == NO_GPU:
                break
            if codes[-1] not in (0, MISSED):
                Figures(case, options.figures).add(outcome="failed", exit_code=codes[-1])
    sys.exit(any(codes))


if __name__ == "__main__":
    main()
