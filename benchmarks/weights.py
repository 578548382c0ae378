"""Deltas beside full weights, over real steps of the learner in bfloat16.

python -m benchmarks.weights [--store URI] [--sglang] [--steps N] [--lr RATE] [MODEL]

Each step trains on fresh replies to the quickstart's tasks, with its reward. Without --store, the
store is a temporary folder. With --sglang, each version is also committed twice, and loaded by a
real server that is idle otherwise: from the store, and from the trainer's memory.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.arguments import add_model, at_least
from benchmarks.harness import QUICKSTART, machine
from benchmarks.serving import sglang_server
from rollstream.config.loading import load_recipe, override_recipe
from rollstream.data import training_tasks
from rollstream.producers.jobs import Job
from rollstream.producers.rollout.single_turn import SingleTurn, open_workflow
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import StoredVersion, Task
from rollstream.schemas.rollouts import Sample, Trajectory
from rollstream.store.client import StoreClient
from rollstream.store.run_files import StoreFiles
from rollstream.store.tensors import read_tensors
from rollstream.trainer.learner import Learner
from rollstream.trainer.step import Step, train
from rollstream.trainer.worker_group import WorkerGroup

T = TypeVar("T")
PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class ProductsInFloat32(TorchDispatchMode):
    """Adds up in float32 and rounds, as bfloat16 hardware does. Many CPUs are far faster so."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS and args[0].dtype == torch.bfloat16 and args[0].is_cpu:
            return func(*(each.float() for each in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


def train_in_float32(learner: Learner, step: Step) -> None:
    with ProductsInFloat32():
        train(learner, step)


def timed(work: Callable[..., T], *arguments: object) -> tuple[T, float]:
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


async def batch_of(
    recipe: Recipe, workflow: SingleTurn, tasks: Iterator[tuple[int, Task]]
) -> list[Sample]:
    """Groups whose rewards differ, as the grouper would pass them on."""
    samples: list[Sample] = []
    size = recipe.rollout.group_size
    while len(samples) < recipe.train.groups_per_step:
        number, task = next(tasks)
        group = f"group-{number}"
        runs = (workflow.run(Job(task, group, size, slot), 3600) for slot in range(size))
        records = [each.record for each in await asyncio.gather(*runs)]
        replies = [each for each in records if isinstance(each, Trajectory)]
        rewards = [each.reward or 0 for each in replies]
        if spread := statistics.stdev(rewards):
            scores = [(each - statistics.fmean(rewards)) / spread for each in rewards]
            keep = [True] * sum(each.sampled_count for each in replies)
            samples.append(Sample(group=group, trajectories=replies, advantages=scores, keep=keep))
    return samples


def same_bits(folder: Path, stored: StoredVersion, weights: dict[str, torch.Tensor]) -> bool:
    read = read_tensors(str(folder), stored.checksum)
    return read.keys() == weights.keys() and all(
        torch.equal(read[name].view(torch.uint8), weight.view(torch.uint8))
        for name, weight in weights.items()
    )


async def measure(recipe: Recipe, steps: int, sglang: bool) -> None:
    run_id = uuid.uuid4().hex
    trainer, follower = StoreFiles(recipe, run_id), StoreFiles(recipe, run_id)
    trainer.prepare()
    tasks = training_tasks(recipe)
    order = enumerate(itertools.cycle(random.Random(0).sample(tasks, len(tasks))))
    workers = await WorkerGroup.start(recipe)
    offer = await workers.execute(Learner.offer_shares, "127.0.0.1:1", run_id) if sglang else None
    # The same weights, in the type that every CPU samples quickly with.
    sampling = override_recipe(recipe, ["model.dtype=float32"])
    async with (
        open_workflow(sampling) as workflow,
        sglang_server(recipe) if sglang else nullcontext() as serve,
    ):
        try:
            for version in range(steps + 1):
                if version:
                    await workers.execute(
                        train_in_float32, Step(recipe, await batch_of(recipe, workflow, order))
                    )
                uri = trainer.weights.new_uri(version)
                draft = StoredVersion(type="weights", version=version, uri=uri, checksum="")
                storing = await workers.execute(Learner.begin_storing, trainer, draft)
                checksum, writing = timed(storing.written)
                stored, sent = draft.model_copy(update={"checksum": checksum}), storing.durable()
                before, fetching = timed(follower.fetch, stored)
                full = sum(file.stat().st_size for file in before.iterdir())
                weights = await workers.execute(Learner.weights)
                assert weights and same_bits(before, stored, weights)
                size = sent["snapshot_bytes"] or sent["delta_bytes"]
                print(
                    f"{f'step {version}' if version else 'whole':8}{size / 1e6:8.2f} MB "
                    f"{full / size:6.0f} times smaller  bit-identical  "
                    f"write and encode {writing:.2f} s  upload {sent['upload_seconds']:.2f} s  "
                    f"fetch, apply and verify {fetching:.2f} s",
                    *([await serve(stored, each) for each in (None, offer)] if serve else []),
                    sep="\n        ",
                    flush=True,
                )
                await workflow.engine.load(stored.model_copy(update={"uri": str(before)}))
        finally:
            StoreClient(recipe.store).delete(trainer.place)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model(parser)
    parser.add_argument("--store")
    parser.add_argument("--sglang", action="store_true")
    parser.add_argument("--steps", type=at_least(1), default=5)
    parser.add_argument("--lr", type=float, default=1e-6)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"model.path={options.model}", "model.dtype=bfloat16", f"train.lr={options.lr}"]
        settings += [f"run.dir={folder}", f"store.uri={options.store or folder}"]
        print(f"{machine()}; {options.model} in bfloat16 at a learning rate of {options.lr:g}")
        recipe = load_recipe(QUICKSTART, [*settings, "store.snapshot_every=1000"])
        asyncio.run(measure(recipe, options.steps, options.sglang))


if __name__ == "__main__":
    main()
