"""One training run in one process, in which every batch is a fixed number of versions old."""

import asyncio
import tempfile
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from benchmarks.masks_task import REPLY_TOKENS, Tokens, draw_prompts, expected_reward, right_reply
from rollstream.algorithms.advantages import rollout_scores
from rollstream.consumers.masker.masker import apply_masks
from rollstream.engines.interface import Sampling
from rollstream.engines.local import LocalEngine
from rollstream.model.loading import assign_weights, load_model
from rollstream.model.scorer import Scorer
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import StoredVersion
from rollstream.schemas.rollouts import Group, Sample, Segment, Trajectory
from rollstream.store.tensors import write_tensors
from rollstream.trainer.learner import Learner
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.step import Step
from rollstream.trainer.step import train as train_step
from tests.support.tiny import CONTEXT, END

EVALUATE_EVERY = 10

Weights = dict[str, torch.Tensor]


@dataclass
class Curve:
    rewards: list[float] = field(default_factory=list)
    """Of the trainer's own weights on held-out prompts, every EVALUATE_EVERY steps from 0."""
    metrics: list[dict[str, float]] = field(default_factory=list)


def rounded(weights: Weights, sampler: str) -> Weights:
    """Matrices are rounded, each row on a scale of its own, as quantised inference does."""

    def round_rows(matrix: torch.Tensor) -> torch.Tensor:
        largest = matrix.abs().amax(1, keepdim=True).clamp(min=1e-12)
        if sampler == "int4":
            return (matrix / largest * 7).round() * largest / 7
        return (matrix / largest * 448).to(torch.float8_e4m3fn).float() * largest / 448

    if sampler not in ("float8", "int4"):
        return weights
    return {name: round_rows(each) if each.ndim == 2 else each for name, each in weights.items()}


async def train(recipe: Recipe, ranks: Ranks, lag: int, sampler: str) -> Curve:
    """`sampler` is float32, bfloat16, float8 or int4. The trainer computes in float32."""
    folder = Path(recipe.model.path)
    learner = Learner(recipe, folder, ranks)
    judge = Scorer(load_model(folder, ranks.device, torch.float32))
    engine = LocalEngine(
        load_model(
            folder, ranks.device, torch.bfloat16 if sampler == "bfloat16" else torch.float32
        ),
        end_tokens=frozenset([END]),
        context_length=CONTEXT,
        max_batch=recipe.rollout.max_batch,
    )
    random, curve = np.random.default_rng([recipe.run.seed, 1]), Curve()
    waiting: deque[list[Sample]] = deque()
    for version in range(recipe.train.steps + 1):
        weights = learner.weights()
        assert weights is not None
        if version % EVALUATE_EVERY == 0:
            assign_weights(judge.model, weights)
            curve.rewards.append(expected_reward(judge))
        if version == recipe.train.steps:
            break
        await _publish(engine, rounded(weights, sampler), version)
        while len(waiting) <= lag and version + len(waiting) < recipe.train.steps:
            prompts = draw_prompts(random, recipe.train.groups_per_step)
            groups = [_sample(engine, recipe, p, int(random.integers(2**40))) for p in prompts]
            waiting.append(await asyncio.gather(*groups))
        curve.metrics.append(train_step(learner, Step(recipe, waiting.popleft())))
    await engine.close()
    return curve


async def _publish(engine: LocalEngine, weights: Weights, version: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "weights")
        files = {"uri": str(folder), "checksum": write_tensors(folder, weights)}
        await engine.load(StoredVersion(type="weights", version=version, **files))


async def _sample(engine: LocalEngine, recipe: Recipe, prompt: Tokens, seed: int) -> Sample:
    size, name = recipe.rollout.group_size, str(seed)
    replies = await asyncio.gather(
        *(engine.generate(prompt, Sampling(REPLY_TOKENS, seed=seed + n)) for n in range(size))
    )
    rewards = [float(np.array_equal(r.segments[0].tokens, right_reply(prompt))) for r in replies]
    trajectories = [
        Trajectory(
            group=name,
            group_size=size,
            rollout=str(number),
            reward=rewards[number],
            segments=[Segment(tokens=prompt), *reply.segments],
        )
        for number, reply in enumerate(replies)
    ]
    advantages = rollout_scores(rewards, [size], recipe.advantage).tolist()
    group = Group(group=name, trajectories=trajectories, advantages=advantages)
    # As with masker.score=false: the trainer's mask judges every token, at the full lag.
    sample = apply_masks(group, None, engine.version, recipe.rejection_sampling)
    assert isinstance(sample, Sample)
    return sample
