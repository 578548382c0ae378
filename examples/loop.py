"""The whole algorithm in one process, with no broker:  python examples/loop.py [MODEL]

It teaches a small model to add two digits, by GRPO with the KPop mask. A real run gives the same
parts to separate roles, and its update is trainer/step.py.

Arrays are flat: they have one entry for each sampled token of the batch, rollout after rollout.
"""

import argparse
import asyncio
import random
import re
from statistics import fmean

import numpy as np
import torch

from rollstream.algorithms.advantages import rollout_scores
from rollstream.algorithms.losses import surrogate_loss
from rollstream.algorithms.masks import KPOP, reject
from rollstream.engines import Sampling
from rollstream.engines.local import LocalEngine
from rollstream.model.device import pick_device
from rollstream.model.loading import load_model, named_weights
from rollstream.model.scorer import Scorer
from rollstream.schemas.recipe.algorithm import AdvantageSettings, LossSettings
from rollstream.schemas.rollouts import Segment, Trajectory, sampled_logprobs
from rollstream.text.chat import Chat
from rollstream.text.model_files import fetch_model

GROUPS, GROUP_SIZE, MAX_NEW_TOKENS = 4, 8, 10


def reward(reply: str, answer: int) -> float:
    """1 for the right sum, and a little more the fewer words are around it."""
    is_right = re.findall("[0-9]+", reply)[-1:] == [str(answer)]
    return is_right + 0.2 * sum(map(str.isdigit, reply)) / max(len(reply), 1)


async def roll_out(engine: LocalEngine, chat: Chat, a: int, b: int) -> Trajectory:
    """Samples one reply, with the log-prob of each of its tokens, and rewards it."""
    prompt = chat.prompt_tokens([{"role": "user", "content": f"What is {a} + {b}?"}])
    seed = random.getrandbits(32)
    reply = await engine.generate(prompt, Sampling(MAX_NEW_TOKENS, seed=seed))
    tokens = [t for each in reply.segments for t in each.tokens if t not in chat.end_tokens]
    return Trajectory(
        group=f"{a}-{b}",
        group_size=GROUP_SIZE,
        rollout=str(seed),
        reward=reward(chat.decode(tokens), a + b),
        segments=[Segment(tokens=prompt), *reply.segments],
    )


async def sample_batch(engine: LocalEngine, chat: Chat) -> list[Trajectory]:
    """A group of rollouts for each of a few tasks, one group after another."""
    tasks = [(random.randint(1, 9), random.randint(1, 9)) for _ in range(GROUPS)]
    calls = [roll_out(engine, chat, *task) for task in tasks for _ in range(GROUP_SIZE)]
    return await asyncio.gather(*calls)


def update(scorer: Scorer, optimizer: torch.optim.Optimizer, batch: list[Trajectory]) -> float:
    """Takes one optimizer step, and returns the share of tokens that were masked."""
    lengths = [each.sampled_count for each in batch]

    # Advantages: each reward against the others of its group.
    rewards = [each.reward for each in batch]
    advantages = rollout_scores(rewards, [GROUP_SIZE] * GROUPS, AdvantageSettings())

    # Log-probs under the weights in training. The engine recorded its own, under older ones.
    logprobs = scorer(batch)
    proximal, behaviour = logprobs.detach(), sampled_logprobs(batch)

    # The mask drops tokens on which the two disagree, and weighs the others. Or try ICEPOP.
    mask = reject(proximal.cpu().numpy(), behaviour, lengths, KPOP)

    loss = surrogate_loss(
        logprobs,
        proximal,
        advantages=np.repeat(advantages, lengths),
        keep=mask.keep,
        weight=mask.weight,
        denominator=sum(lengths),
        settings=LossSettings(),
    )
    loss.backward()
    torch.nn.utils.clip_grad_norm_(scorer.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return 1 - mask.keep.mean()


async def main(model: str, steps: int, lr: float) -> None:
    random.seed(0)
    folder, device = fetch_model(model), pick_device("auto")
    chat = Chat(folder)
    sampler, policy = (load_model(folder, device, torch.float32) for _ in range(2))
    engine = LocalEngine(sampler, end_tokens=chat.end_tokens, context_length=128, max_batch=32)
    scorer = Scorer(policy)
    scorer.self_check(trains=True)  # finds the fastest kind of attention that is right for it
    optimizer = torch.optim.AdamW(policy.parameters(), lr, fused=True)

    batch = await sample_batch(engine, chat)
    for step in range(1, steps + 1):
        # Sampling runs a step ahead, as it does beside a trainer, so batches are a version old.
        next_batch = await sample_batch(engine, chat)
        masked = update(scorer, optimizer, batch)
        await engine.load_tensors(named_weights(policy), version=step)
        print(f"step {step:3}  reward {fmean(t.reward for t in batch):.2f}  masked {masked:.1%}")
        batch = next_batch
    await engine.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a model to add, in one process.")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=14)
    parser.add_argument("--lr", type=float, default=1e-5)
    asyncio.run(main(**vars(parser.parse_args())))
