"""The task of the mask comparison: a tiny model, half taught, must learn to sort digits."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from rollstream.model.loading import load_model
from rollstream.model.scorer import Scorer
from rollstream.schemas.rollouts import Segment, Trajectory
from tests.support.tiny import END, SPECIALS, write_tiny_model

DIGITS = 4
REPLY_TOKENS = DIGITS + 1
STARTING_REWARD = 0.2
_ZERO, _ASSISTANT = len(SPECIALS), SPECIALS.index("<assistant>")

Tokens = NDArray[np.int32]


def draw_prompts(random: np.random.Generator, count: int) -> Tokens:
    digits = random.integers(_ZERO, _ZERO + 10, (count, DIGITS))
    return np.column_stack([digits, np.full(count, _ASSISTANT)]).astype(np.int32)


def right_reply(prompt: Tokens) -> Tokens:
    return np.append(np.sort(prompt[:DIGITS]), END).astype(np.int32)


def solved(prompts: Tokens) -> list[Trajectory]:
    unscored = np.zeros(REPLY_TOKENS, np.float32)
    return [
        Trajectory(
            group="solved",
            group_size=1,
            rollout=str(number),
            segments=[
                Segment(tokens=prompt),
                Segment(tokens=right_reply(prompt), logprobs=unscored, version=0),
            ],
        )
        for number, prompt in enumerate(prompts)
    ]


HELD_OUT = solved(draw_prompts(np.random.default_rng(2**31), 128))


def expected_reward(scorer: Scorer) -> float:
    """A prompt has one right reply, so its probability is the reward, with no sampling error."""
    logprobs = scorer.score(HELD_OUT, 256).reshape(-1, REPLY_TOKENS)
    return float(np.exp(logprobs.sum(1)).mean())


def write_starting_model(folder: Path, seed: int) -> Path:
    """Supervised steps give it sure and unsure tokens, which a random model lacks."""
    model = load_model(write_tiny_model(folder, seed), torch.device("cpu"), torch.float32)
    scorer, random = Scorer(model), np.random.default_rng([seed, 0])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    while expected_reward(scorer) < STARTING_REWARD:
        for _ in range(5):
            optimizer.zero_grad()
            scorer(solved(draw_prompts(random, 16))).mean().neg().backward()
            optimizer.step()
    model.save_pretrained(folder)
    return folder
