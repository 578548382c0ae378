"""CPU time a sampled token: each mask's arithmetic, the masker's scoring and a training step.

python -m benchmarks.mask_cost [MODEL]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks.arguments import add_model
from benchmarks.harness import machine
from rollstream.algorithms.masks import ICEPOP, KPOP, reject
from rollstream.model.loading import load_model
from rollstream.model.scorer import Scorer
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.algorithm import RejectionSampling
from rollstream.schemas.rollouts import Sample, Segment, Trajectory, sampled_logprobs
from rollstream.text.model_files import fetch_model, read_facts
from rollstream.trainer.learner import Learner
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.step import Step, train

REPLIES, PROMPT_TOKENS, REPLY_TOKENS, ROUNDS = 8, 64, 64, 3
TOKENS = REPLIES * REPLY_TOKENS
MASKS = {
    "no mask, the weight alone": None,
    "ratio (IcePop)": ICEPOP,
    "binary_kl (KPop)": KPOP,
    **{name: RejectionSampling(metric=name, upper=2) for name in ("kl_k1", "kl_k2", "kl_k3")},
}


def microseconds_a_token(work: Callable[[], object], calls: int = 1) -> float:
    def timed() -> float:
        start = time.process_time()
        for _ in range(calls):
            work()
        return (time.process_time() - start) / calls

    timed()
    return statistics.median(timed() for _ in range(ROUNDS)) / TOKENS * 1e6


def random_sample(scorer: Scorer, vocab_size: int) -> Sample:
    """Its log-probs are the model's own with a little noise, so that a step keeps its tokens."""
    random = np.random.default_rng(0)
    prompt = Segment(tokens=random.integers(vocab_size, size=PROMPT_TOKENS))
    replies = random.integers(vocab_size, size=(REPLIES, REPLY_TOKENS))

    def rollouts(logprobs: np.ndarray) -> list[Trajectory]:
        return [
            Trajectory(
                group="cost",
                group_size=REPLIES,
                rollout=str(number),
                reward=float(number % 2),
                segments=[prompt, Segment(tokens=reply, logprobs=logprobs[number], version=0)],
            )
            for number, reply in enumerate(replies)
        ]

    own = scorer.score(rollouts(np.zeros(replies.shape)), 2048)
    return Sample(
        group="cost",
        trajectories=rollouts(random.normal(own, 0.1).reshape(replies.shape)),
        advantages=[number % 2 * 2.0 - 1 for number in range(REPLIES)],
        keep=np.ones(TOKENS, np.bool_),
        scored_logprobs=own,
        scored_version=0,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model(parser)
    name = parser.parse_args().model
    torch.set_num_threads(1)
    ranks, folder = Ranks.join("cpu"), fetch_model(name)
    model = {"path": name, "device": "cpu", "dtype": "float32"}
    recipe = Recipe.model_validate({"run": {"name": "cost"}, "model": model})
    scorer = Scorer(load_model(folder, ranks.device, torch.float32))
    sample = random_sample(scorer, read_facts(folder).vocab_size)

    arrays = sample.scored_logprobs, sampled_logprobs(sample.trajectories), [REPLY_TOKENS] * REPLIES
    costs = {
        label: microseconds_a_token(partial(reject, *arrays, settings), calls=500)
        for label, settings in MASKS.items()
    }
    score = partial(scorer.score, sample.trajectories, recipe.train.micro_batch_tokens)
    costs["the masker's scoring pass"] = microseconds_a_token(score)
    learner = Learner(recipe, folder, ranks)
    step = costs["the training step"] = microseconds_a_token(
        partial(train, learner, Step(recipe, [sample]))
    )

    print(f"{machine()}, 1 thread; {name} in float32")
    print(f"{REPLIES} replies of {REPLY_TOKENS} tokens to a prompt of {PROMPT_TOKENS}")
    print("| work | µs a sampled token | of a training step |")
    for label, cost in costs.items():
        share = np.format_float_positional(100 * cost / step, 2, fractional=False, trim="-")
        print(f"| {label} | {cost:,.{2 if cost < 100 else 0}f} | {share}% |")
    ranks.leave()


if __name__ == "__main__":
    main()
