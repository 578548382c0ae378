"""Batches of random tokens with the shapes of real workloads, and what they cost to train on."""

from typing import Any, NamedTuple

import numpy as np

from rollstream.model.tree import pack
from rollstream.schemas.rollouts import Segment, Trajectory


class Shape(NamedTuple):
    """In tokens."""

    system: int
    question: int
    reply: int
    turns: int = 1
    observation: int = 0
    groups: int = 4
    group_size: int = 8

    @property
    def length(self) -> int:
        turns = self.turns * self.reply + (self.turns - 1) * self.observation
        return self.system + self.question + turns


def random_batch(shape: Shape, vocab_size: int, seed: int = 0) -> list[Trajectory]:
    random = np.random.default_rng(seed)

    def tokens(count: int) -> np.ndarray:
        return random.integers(vocab_size, size=count, dtype=np.int32)

    system, batch = tokens(shape.system), []
    for group in range(shape.groups):
        prompt = np.concatenate([system, tokens(shape.question)])
        for slot in range(shape.group_size):
            segments = []
            for turn in range(shape.turns):
                segments.append(Segment(tokens=tokens(shape.observation) if turn else prompt))
                logprobs = -random.exponential(size=shape.reply).astype(np.float32)
                segments.append(Segment(tokens=tokens(shape.reply), logprobs=logprobs, version=0))
            names = {"group": f"g{group}", "rollout": f"g{group}-{slot}"}
            size, reward = shape.group_size, float(slot % 2)
            batch.append(Trajectory(**names, group_size=size, reward=reward, segments=segments))
    return batch


def training_flops(model: Any, batch: list[Trajectory]) -> float:
    """Each shared token counts once, and nothing that is masked or computed again counts."""
    tree, config = pack(batch), model.config
    head = model.get_output_embeddings().weight.numel()
    layers = sum(each.numel() for each in model.base_model.layers.parameters() if each.ndim == 2)
    width = config.num_attention_heads * model.base_model.layers[0].self_attn.head_dim
    pairs = int((tree.positions + 1).sum()) * config.num_hidden_layers
    return 6.0 * (layers * len(tree) + head * len(np.unique(tree.predictors)) + 2 * width * pairs)
