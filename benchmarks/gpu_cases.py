"""The measurements of benchmarks.gpu, which runs each in a process of its own."""

import asyncio
import gc
import math
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import PreTrainedModel

from benchmarks.figures import Figures
from benchmarks.gpu import MISSED, NO_GPU, parser
from benchmarks.gpu_models import random_model
from benchmarks.shapes import Shape, random_batch, training_flops
from rollstream.engines.interface import Sampling
from rollstream.engines.local import LocalEngine, self_check
from rollstream.model.device import memory_of, pick_device
from rollstream.model.loading import load_model
from rollstream.model.precision import pick_dtype
from rollstream.model.scorer import Scorer
from rollstream.model.tree import cut
from rollstream.planning.checks.models import skeleton_of
from rollstream.planning.memory.need import GB
from rollstream.planning.memory.roles import DeviceSpec, RoleMemory
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Sample, Trajectory
from rollstream.text.model_files import read_facts
from rollstream.trainer.learner import Learner
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.step import Step
from rollstream.trainer.step import train as train_step

AGENT = Shape(system=1000, question=14, reply=16, turns=4, observation=18)
GSM8K = Shape(system=24, question=80, reply=256, groups=15)
LONG = Shape(system=0, question=1, reply=16_383, groups=1, group_size=2)
TINY = Shape(system=40, question=6, reply=8, groups=2, group_size=2)
PASS_TOKENS, PADDED_ROWS, NEW_TOKENS = 8192, 8, 64
AIM_PERCENT_OF_PEAK, AIM_OVER_PADDED = 40, 5
# Dense, in 16 bits, by the end of the device's name.
PEAK_TFLOPS = {"H100 80GB HBM3": 989, "H200": 989, "A100-SXM4-80GB": 312, "A100-SXM4-40GB": 312}


@dataclass
class Case:
    """What each measurement needs: a device, models, a clock, and somewhere to put figures."""

    device: torch.device
    models: Path
    options: Namespace
    figures: Figures
    missed: bool = False

    def shape(self, shape: Shape) -> Shape:
        return TINY if self.options.tiny else shape

    def recipe(self, name: str, dtype: str = "auto", **sections: Any) -> Recipe:
        folder = random_model(name, self.options.tiny, self.models, self.device)
        self.forget_peak()
        model = {"path": str(folder), "dtype": dtype, "device": self.device.type}
        return Recipe(run={"name": "gpu"}, model=model, rejection_sampling=None, **sections)

    def load(self, recipe: Recipe) -> PreTrainedModel:
        return load_model(Path(recipe.model.path), self.device, pick_dtype(recipe, self.device))

    def seconds(self, work: Callable[[], object]) -> float:
        self._wait()
        start = time.perf_counter()
        work()
        self._wait()
        return time.perf_counter() - start

    def judge(self, name: str, figure: float, aim: float) -> None:
        met = None if self.options.tiny else figure >= aim
        self.missed |= met is False
        self.figures.add(**{name: figure}, aim=aim, met=met)

    def judge_flops(self, flops_a_second: float) -> None:
        self.figures.add(tflops=flops_a_second / 1e12)
        if self.options.tiny:
            return
        name = torch.get_device_module(self.device).get_device_name(self.device)
        known = (peak for end, peak in PEAK_TFLOPS.items() if name.endswith(end))
        if peak := self.options.peak_tflops or next(known, None):
            self.judge("percent_of_peak", flops_a_second / peak / 1e10, AIM_PERCENT_OF_PEAK)
        else:
            self.figures.add(notice=f"the peak of {name} is not known here: give --peak-tflops")

    def forget_peak(self) -> None:
        gc.collect()
        if self.device.type != "cpu":
            torch.accelerator.empty_cache()
            torch.accelerator.reset_peak_memory_stats()

    def note_memory(self, recipe: Recipe, role: str, length: int) -> None:
        """torch does not count the driver's own memory, so the plan's allowance is left out."""
        if self.device.type != "cpu":
            need = RoleMemory(recipe, length).need(role, DeviceSpec(False, memory_of(self.device)))
            self.figures.add(
                peak_gb=torch.accelerator.max_memory_allocated() / GB,
                reserved_gb=torch.accelerator.max_memory_reserved() / GB,
                planned_gb=(need.on_device - need.device["context"]) / GB,
            )

    def _wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()


def passes(case: Case) -> None:
    """Forward and backward over agents' rollouts, as prefix trees and as padded rows."""
    model = case.load(case.recipe("Qwen2.5-1.5B"))
    scorer, start = Scorer(model), time.perf_counter()
    notice = scorer.self_check(trains=True)
    probes = time.perf_counter() - start
    case.figures.add(dtype=str(model.dtype), form=scorer.form, probes_s=probes, notice=notice)
    batch = random_batch(case.shape(AGENT), model.config.vocab_size)
    sides = partial(_tree_passes, scorer, batch), partial(_padded_passes, model, batch)
    first_tree, first_padded = map(case.seconds, sides)
    case.figures.add(first_round_s=first_tree, padded_first_round_s=first_padded)
    rounds = [list(map(case.seconds, sides)) for _ in range(case.options.rounds)]
    tree, padded = map(statistics.median, zip(*rounds, strict=True))
    case.figures.add(round_s=tree, padded_round_s=padded)
    case.judge_flops(training_flops(model, batch) / tree)
    case.judge("times_padded", padded / tree, AIM_OVER_PADDED)


def _tree_passes(scorer: Scorer, batch: list[Trajectory]) -> None:
    scorer.zero_grad()
    for piece in cut(batch, PASS_TOKENS):
        scorer([batch[index] for index in piece]).mean().backward()


def _padded_passes(model: PreTrainedModel, batch: list[Trajectory]) -> None:
    """A row for each rollout, with logits after the prompt only."""
    model.zero_grad()
    rows = np.stack([np.concatenate([s.tokens for s in t.segments]) for t in batch])
    after_prompt = rows.shape[1] - len(batch[0].segments[0].tokens)
    for tokens in torch.tensor(rows, dtype=torch.long, device=model.device).split(PADDED_ROWS):
        logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=after_prompt).logits
        logits.float().log_softmax(-1).gather(2, tokens[:, -after_prompt:, None]).mean().backward()


def step(case: Case) -> None:
    """The learner's whole step, with the loss and the optimizer, on a batch like GSM8K's."""
    shape = case.shape(GSM8K)
    train = {"micro_batch_tokens": PASS_TOKENS, "gradient_checkpointing": False}
    recipe = case.recipe("Qwen2.5-1.5B", **_batch_of(shape, train))
    batch, seconds = _time_steps(case, recipe, shape)
    case.judge_flops(training_flops(skeleton_of(recipe.model.path), batch) / seconds)


def long_sequences(case: Case, name: str, lora: dict[str, int] | None, quoted: int) -> None:
    """As in prime-rl's BENCHMARKS.md, whose tokens a second on one H100 are `quoted`."""
    shape = case.shape(LONG)
    train = {"micro_batch_tokens": shape.length, "gradient_checkpointing": True}
    recipe = case.recipe(name, "bfloat16", lora=lora, **_batch_of(shape, train))
    batch, seconds = _time_steps(case, recipe, shape)
    case.figures.add(tokens_a_second=len(batch) * shape.length / seconds, prime_rl_quotes=quoted)


def _batch_of(shape: Shape, train: dict[str, Any]) -> dict[str, Any]:
    rollout = {"group_size": shape.group_size}
    return {"train": train | {"groups_per_step": shape.groups}, "rollout": rollout}


def _time_steps(case: Case, recipe: Recipe, shape: Shape) -> tuple[list[Trajectory], float]:
    """The batch, and the median time of a step after the first."""
    ranks, start = Ranks.join(recipe.model.device), time.perf_counter()
    learner = Learner(recipe, Path(recipe.model.path), ranks)
    dtype = str(pick_dtype(recipe, case.device))
    case.figures.add(dtype=dtype, start_s=time.perf_counter() - start, notice=learner.notice)
    samples = _samples(shape, read_facts(Path(recipe.model.path)).vocab_size)

    def train() -> None:
        if not train_step(learner, Step(recipe, samples))["grad_norm"] > 0:
            raise RuntimeError("the step had no gradient, so its time would mean nothing")

    case.figures.add(first_round_s=case.seconds(train))
    seconds = statistics.median(case.seconds(train) for _ in range(case.options.rounds))
    case.figures.add(round_s=seconds)
    case.note_memory(recipe, "trainer", shape.length)
    ranks.leave()
    return [each for sample in samples for each in sample.trajectories], seconds


def _samples(shape: Shape, vocab_size: int) -> list[Sample]:
    """With about a random model's log-probs, so that the loss clips no more than in a real run."""
    batch, size = random_batch(shape, vocab_size), shape.group_size
    for segment in (each for rollout in batch for each in rollout.segments):
        if segment.logprobs is not None:
            segment.logprobs[:] = -math.log(vocab_size)
    advantages = [(-1.0) ** slot for slot in range(size)]
    keep = np.ones(size * batch[0].sampled_count, bool)
    groups = (batch[first : first + size] for first in range(0, len(batch), size))
    return [
        Sample(group=group[0].group, trajectories=group, advantages=advantages, keep=keep)
        for group in groups
    ]


def decode(case: Case) -> None:
    """The local engine's replies to the agents' prompts, with CUDA graphs and without."""
    shape = case.shape(AGENT)
    rollout = {"max_batch": shape.groups * shape.group_size, "max_new_tokens": NEW_TOKENS}
    recipe = case.recipe("Qwen2.5-1.5B", rollout=rollout)
    model = case.load(recipe)
    prompts = [each.segments[0].tokens for each in random_batch(shape, model.config.vocab_size)]
    length = len(prompts[0]) + NEW_TOKENS
    asyncio.run(_time_replies(case, model, prompts, length, graphs=True))
    case.note_memory(recipe, "rollout", length)
    with patch.object(self_check, "recorder_for", lambda _: None):
        asyncio.run(_time_replies(case, model, prompts, length, graphs=False))


async def _time_replies(
    case: Case, model: PreTrainedModel, prompts: list[np.ndarray], length: int, graphs: bool
) -> None:
    start = time.perf_counter()
    engine = LocalEngine(
        model, end_tokens=frozenset(), context_length=length, max_batch=len(prompts)
    )
    case.figures.add(graphs=graphs, probes_s=time.perf_counter() - start, notice=engine.notice)

    async def seconds() -> float:
        start = time.perf_counter()
        asked = (engine.generate(p, Sampling(NEW_TOKENS, seed=n)) for n, p in enumerate(prompts))
        await asyncio.gather(*asked)
        return time.perf_counter() - start

    # The first round records the graphs, and fills the prefix cache.
    case.figures.add(graphs=graphs, first_round_s=await seconds())
    median = statistics.median([await seconds() for _ in range(case.options.rounds)])
    case.figures.add(graphs=graphs, tokens_a_second=len(prompts) * NEW_TOKENS / median)
    await engine.close()


MEASUREMENTS: dict[str, Callable[[Case], None]] = {
    "passes": passes,
    "step": step,
    "decode": decode,
    "qwen3-0.6b": partial(long_sequences, name="Qwen3-0.6B", lora=None, quoted=11_900),
    "qwen3-4b-lora": partial(long_sequences, name="Qwen3-4B", lora={"rank": 16}, quoted=6_230),
}


def measure(name: str, models: Path, options: Namespace) -> int:
    device = pick_device("auto")
    if device.type == "cpu" and not options.tiny:
        print("torch finds no GPU: only --tiny runs without one", file=sys.stderr)
        return NO_GPU
    case = Case(device, models, options, Figures(name, options.figures))
    MEASUREMENTS[name](case)
    return MISSED if case.missed else 0


if __name__ == "__main__":
    name, models, *arguments = sys.argv[1:]
    sys.exit(measure(name, Path(models), parser().parse_args(arguments)))
