"""Bytes a token on `trajectories`, for real replies to GSM8K of up to 512 tokens."""

import argparse
import asyncio
import sys

import numpy as np

from benchmarks.arguments import at_least, existing_file
from benchmarks.harness import judge
from benchmarks.runs import WORKLOADS
from rollstream.config.loading import load_recipe
from rollstream.data import training_tasks
from rollstream.log.parts import split
from rollstream.producers.jobs import Job
from rollstream.producers.policy.loading import open_policy
from rollstream.producers.rollout.in_process import local_rollouts
from rollstream.schemas import wire
from rollstream.schemas.base import ticket_group
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Trajectory, sampled_logprobs


async def sample(recipe: Recipe, count: int) -> list[Trajectory]:
    """One reply to each task. A record holds its own prompt, whatever the size of its group."""
    tasks, size = training_tasks(recipe), recipe.rollout.group_size
    jobs = [Job(tasks.for_ticket(0, n), ticket_group(n), size, 0) for n in range(count)]
    async with open_policy(recipe) as policy, local_rollouts(recipe, policy) as run:
        return [rollout.record for rollout in await asyncio.gather(*map(run, jobs))]


def size_of(trajectory: Trajectory) -> int:
    """Its key, headers and value."""
    ((value, headers),) = split(trajectory)
    read_back = sampled_logprobs([wire.decode(value)])
    assert np.array_equal(read_back, sampled_logprobs([trajectory]))
    return len(trajectory.key()) + len(value) + sum(len(n) + len(text) for n, text in headers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=existing_file, help="GSM8K's train.jsonl")
    parser.add_argument("--replies", type=at_least(1), default=32)
    options = parser.parse_args()
    overrides = [f"data.train={options.file.absolute()}", "rollout.max_new_tokens=512"]
    recipe = load_recipe(WORKLOADS / "gsm8k.yaml", overrides)
    trajectories = asyncio.run(sample(recipe, options.replies))
    sizes = np.array(list(map(size_of, trajectories)))
    tokens = np.array([each.token_count for each in trajectories])
    sampled = sum(each.sampled_count for each in trajectories)
    print(
        f"{len(sizes)} trajectories of {tokens.mean():.0f} tokens, {sampled / len(sizes):.0f} of "
        f"them sampled; from {min(sizes / tokens):.2f} to {max(sizes / tokens):.2f} bytes a token, "
        f"and {sizes.sum() / sampled:.2f} a sampled token"
    )
    sys.exit(not judge("bytes a token", [sizes.sum() / tokens.sum()], 6, at_most=True))


if __name__ == "__main__":
    main()
