"""The losses over pairs. They return a number for each pair under each name.

Scores, gains and lengths have a row for each pair: the chosen reply's, then the rejected one's.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rollstream.algorithms.arrays import to_device
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Trajectory


def compare_pairs(
    output: Tensor, reference: Tensor | None, trajectories: Sequence[Trajectory], recipe: Recipe
) -> dict[str, Tensor]:
    """Compares consecutive pairs, in either order: by log-probs, or with no reference by scores."""
    rewards = np.array([t.reward for t in trajectories], np.float64).reshape(-1, 2)
    order = np.argsort(-rewards) + 2 * np.arange(len(rewards))[:, None]
    chosen_first = to_device(order, output.device)
    if reference is None:
        return bradley_terry(output[chosen_first])
    counts = [t.sampled_count for t in trajectories]
    gains = reply_gains(output, reference, counts)
    lengths = to_device(counts, gains.device, gains.dtype)[chosen_first]
    return dpo(gains[chosen_first], lengths, recipe.loss.beta, ipo=recipe.algorithm == "ipo")


def bradley_terry(scores: Tensor) -> dict[str, Tensor]:
    chosen, rejected = scores.double().unbind(1)
    return {"loss": -logsigmoid(chosen - rejected)} | _comparison(chosen, rejected)


def dpo(gains: Tensor, lengths: Tensor, beta: float, *, ipo: bool) -> dict[str, Tensor]:
    """DPO's or IPO's loss. `gains` come from `reply_gains`."""
    if ipo:
        chosen, rejected = (gains / lengths.clamp(1)).unbind(1)
        loss = (chosen - rejected - 1 / (2 * beta)).square()
    else:
        loss = -logsigmoid(beta * (gains[:, 0] - gains[:, 1]))
    return {"loss": loss} | _comparison(*(beta * gains).unbind(1))


def reply_gains(logprobs: Tensor, reference: Tensor, lengths: Sequence[int]) -> Tensor:
    """Each reply's log-prob less the reference's, in float64, lest long sums round it away."""
    gaps = logprobs.double() - reference.double()
    sums = [reply.sum() for reply in gaps.split(list(lengths))] if lengths else []
    return torch.stack(sums) if sums else gaps


def _comparison(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    return {
        "chosen_reward": chosen,
        "rejected_reward": rejected,
        "margin": chosen - rejected,
        "accuracy": (chosen > rejected).double(),
    }
