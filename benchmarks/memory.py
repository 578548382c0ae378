"""Each trainer rank's peak memory over a load, steps and a publish, beside the plan's figure."""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.arguments import add_model, at_least
from benchmarks.harness import judge, machine
from benchmarks.shapes import Shape, random_batch
from rollstream.config.loading import override_recipe
from rollstream.model.precision import pick_dtype
from rollstream.planning.checks.models import skeleton_of
from rollstream.planning.memory.need import GB
from rollstream.planning.memory.sizes import Sizes
from rollstream.planning.memory.trainer import rank_need
from rollstream.planning.placement import place
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import StoredVersion
from rollstream.schemas.rollouts import Sample
from rollstream.store.run_files import RunFiles
from rollstream.text.model_files import fetch_model, read_facts
from rollstream.trainer.learner import Learner
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.step import Step, train

LAYOUTS = ["0:1", "3:1", "3:2", "3:4"]
TOKENS = 128
"""In a pass. Few, so that four ranks fit a small machine."""
STEPS = 3  # ZeRO-3 records its first step, and plans the later ones by it
PHASES = ("start", "load", "steps", "publish")


def peak() -> float:
    """`ru_maxrss` would begin at the parent's."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(float(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def samples(recipe: Recipe, vocab_size: int, seed: int) -> list[Sample]:
    """Two full passes for each share of the batch."""
    shape = Shape(0, TOKENS // 4, 3 * TOKENS // 8, groups=1, group_size=2)
    found = []
    for number in range(2 * recipe.train.data_ranks):
        pair = random_batch(shape, vocab_size, seed=1000 * seed + number)
        keep = np.ones(2 * shape.reply, bool)
        found.append(Sample(group="g0", trajectories=pair, advantages=[-1, 1], keep=keep))
    return found


def be_a_rank(recipe: Recipe, folder: Path) -> None:
    ranks, model = Ranks.join("cpu"), fetch_model(recipe.model.path)
    peaks = [peak()]
    learner = Learner(recipe, model, ranks)
    peaks.append(peak())
    for step in range(STEPS):
        metrics = train(
            learner, Step(recipe, samples(recipe, read_facts(model).vocab_size, step), step)
        )
        assert metrics["grad_norm"] > 0
    peaks.append(peak())
    draft = StoredVersion(type="weights", version=1, uri=str(folder / "version"), checksum="")
    learner.begin_storing(RunFiles(folder), draft).durable()
    (folder / f"{ranks.rank}.json").write_text(json.dumps([*peaks, peak()]))
    ranks.gather(None)


def measure(recipe: Recipe, spare: float) -> list[float] | None:
    """The highest rank's peak by the end of each phase. None if the machine runs short."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        command = [sys.executable, "-m", "benchmarks.memory", "--rank", folder]
        Path(folder, "recipe").write_text(recipe.model_dump_json())
        ranks = [psutil.Popen(command, env=each.env) for each in place("trainer", recipe)]
        stack.callback(end, ranks)
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            if psutil.virtual_memory().available < spare:
                return None
            time.sleep(0.1)
        if any(codes):
            sys.exit(f"a rank of {recipe.train.layout} failed")
        peaks = [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]
    return list(map(max, zip(*peaks, strict=True)))


def end(ranks: list[psutil.Popen]) -> None:
    for rank in ranks:
        if rank.poll() is None:
            rank.kill()
    psutil.wait_procs(ranks)


def planned(recipe: Recipe) -> float:
    width = pick_dtype(recipe, torch.device("cpu")).itemsize
    sizes = Sizes.of(skeleton_of(recipe.model.path), recipe.lora)
    return rank_need([sizes], [], recipe.train, width=width, tokens=TOKENS, on_cpu=True).on_host


def recipe_for(model: str, layout: str, overrides: list[str]) -> Recipe:
    stage, _, ranks = layout.partition(":")
    plain = Recipe(run={"name": "memory"}, model={"path": model}, rejection_sampling=None)
    own = [f"train.zero_stage={stage}", f"train.ranks={ranks}"]
    return override_recipe(plain, [*own, f"train.micro_batch_tokens={TOKENS}", *overrides])


def main() -> None:
    if sys.argv[1:2] == ["--rank"]:
        folder = Path(sys.argv[2])
        recipe = Recipe.model_validate_json((folder / "recipe").read_text())
        with ThreadPoolExecutor(1) as thread:  # off the main thread, as in the trainer
            return thread.submit(be_a_rank, recipe, folder).result()
    parser = argparse.ArgumentParser(description=__doc__)
    add_model(parser)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS, metavar="STAGE:RANKS")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="recipe keys")
    parser.add_argument("--spare-gb", type=at_least(1), default=3, help="to leave to other work")
    options = parser.parse_args()
    try:
        recipes = [recipe_for(options.model, each, options.set) for each in options.layouts]
    except InputError as error:
        parser.error(str(error))
    print(f"{machine()}; {options.model}; {STEPS} steps in passes of {TOKENS} tokens")
    met = []
    for recipe in recipes:
        plan, peaks = planned(recipe), measure(recipe, options.spare_gb * GB)
        print(f"{recipe.train.layout}: {plan / GB:.2f} GB planned for a rank")
        if peaks is None:
            print(f"  ended, since the machine had less than {options.spare_gb} GB left")
            met.append(False)
            continue
        by_phase = (f"{name} {size / GB:.2f}" for name, size in zip(PHASES, peaks, strict=True))
        print(f"  peak in GB by the end of: {', '.join(by_phase)}")
        gap = 100 * abs(peaks[-1] / plan - 1)
        met.append(judge("  measured against planned, gap in %", [gap], 25, at_most=True))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
