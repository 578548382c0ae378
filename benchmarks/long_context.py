"""Peak extra memory of engine, masker and trainer, as a conversation grows tenfold.

Each figure comes from a process of its own, on Linux with glibc.
"""

import argparse
import asyncio
import ctypes
import gc
import multiprocessing
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.arguments import at_least
from benchmarks.harness import judge, machine, with_roles_allocator
from benchmarks.shapes import Shape, random_batch
from rollstream.consumers.masker.local_policy import LocalPolicy
from rollstream.engines.interface import Sampling
from rollstream.engines.local import LocalEngine
from rollstream.model.loading import load_model
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Sample, Trajectory
from rollstream.trainer.learner import Learner
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.step import Step, train
from tests.support.architectures import write_model
from tests.support.tiny import VOCAB_SIZE

MODELS = {"llama": {}, "mistral": {"sliding_window": 4096}}
TIMES, TARGET = 10, 12
TURN, REPLY = 200, 20
"""In tokens. The rest of a turn is what the user or a tool says."""

Work = Callable[[Trajectory], object]


def conversation(tokens: int, seed: int) -> Trajectory:
    given = TURN - REPLY
    shape = Shape(given, 0, REPLY, tokens // TURN, given, groups=1, group_size=1)
    return random_batch(shape, VOCAB_SIZE, seed)[0]


def engine(recipe: Recipe) -> Work:
    """Answers the first turn, and then the last, whose prompt so has a cached prefix."""
    model = load_model(Path(recipe.model.path), torch.device("cpu"), torch.float32)
    local = LocalEngine(
        model,
        end_tokens=frozenset(),
        context_length=model.config.max_position_embeddings,
        max_batch=recipe.rollout.max_batch,
    )

    async def answer(rollout: Trajectory) -> None:
        for turns in (rollout.segments[:1], rollout.segments[:-1]):
            await local.generate(np.concatenate([each.tokens for each in turns]), Sampling(REPLY))

    runner = asyncio.Runner()
    return lambda rollout: runner.run(answer(rollout))


def masker(recipe: Recipe) -> Work:
    policy = LocalPolicy(recipe)
    return lambda rollout: asyncio.run(policy.score([rollout]))


def trainer(recipe: Recipe) -> Work:
    learner = Learner(recipe, Path(recipe.model.path), Ranks.join("cpu"))

    def step(rollout: Trajectory) -> object:
        keep = np.ones(rollout.sampled_count, np.bool_)
        sample = Sample(group=rollout.group, trajectories=[rollout], advantages=[1.0], keep=keep)
        return train(learner, Step(recipe, [sample]))

    return step


ROLES = {role.__name__: role for role in (engine, masker, trainer)}


def measure(role: str, folder: Path, tokens: int) -> int:
    """In bytes. A conversation of two turns comes first, so that no set-up counts."""
    recipe = Recipe(run={"name": "long"}, model={"path": str(folder), "device": "cpu"})
    work, rollout = ROLES[role](recipe), conversation(tokens, seed=1)
    work(conversation(2 * TURN, seed=0))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or what start-up has freed would hide a part
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    work(rollout)
    return _resident("VmHWM") - before


def _resident(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def in_a_new_process(role: str, folder: Path, tokens: int) -> int:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([each.__module__ for each in (LocalEngine, Step)])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(measure, role, folder, tokens).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=at_least(TURN), default=6000, help="of the shorter one")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--roles", nargs="+", choices=ROLES, default=list(ROLES))
    options = parser.parse_args()
    with_roles_allocator()
    print(machine())
    lengths, met = (options.tokens, TIMES * options.tokens), []
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            settings = MODELS[name] | {"max_position_embeddings": lengths[1] + TURN}
            folder = write_model(Path(scratch, name), name, **settings)
            for role in options.roles:
                short, long = (in_a_new_process(role, folder, n) for n in lengths)
                what = (
                    f"{name} {role}, {short / 1e6:.0f} MB for {lengths[0]:,} tokens and "
                    f"{long / 1e6:.0f} MB for {lengths[1]:,}, ratio"
                )
                met.append(judge(what, [long / short], TARGET, at_most=True))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
