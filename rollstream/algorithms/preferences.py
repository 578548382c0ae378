"""The losses over pairs. Each argument has a row for each pair: the chosen, then the rejected.

They return a number for each pair under each name, and `loss` carries the gradient.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def bradley_terry(scores: Tensor) -> dict[str, Tensor]:
    chosen, rejected = scores.double().unbind(1)
    return {"loss": -logsigmoid(chosen - rejected)} | _comparison(chosen, rejected)


def dpo(gains: Tensor, lengths: Tensor, beta: float, *, ipo: bool) -> dict[str, Tensor]:
    """`gains` are the replies' log-probs less the reference's, from `reply_gains`."""
    if ipo:
        chosen, rejected = (gains / lengths.clamp(1)).unbind(1)
        loss = (chosen - rejected - 1 / (2 * beta)).square()
    else:
        loss = -logsigmoid(beta * (gains[:, 0] - gains[:, 1]))
    return {"loss": loss} | _comparison(*(beta * gains).unbind(1))


def reply_gains(logprobs: Tensor, reference: Tensor, lengths: Sequence[int]) -> Tensor:
    """In float64: a sum over a long reply would round away the difference between two of them."""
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
