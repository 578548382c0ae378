"""Sharing a rollout's score among its tokens: the KL reward, and GAE over tokens or turns."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from rollstream.algorithms.arrays import Numbers
from rollstream.schemas.recipe.algorithm import AdvantageSettings


def assign_credit(
    scores: Numbers,
    turns: Sequence[int],
    settings: AdvantageSettings,
    kl: Numbers | None = None,
    values: Numbers | None = None,
    bootstrap: float = 0.0,
) -> tuple[Numbers, Numbers]:
    """One rollout's advantages and returns.

    `scores` holds for each token all that is earned from there on, and `turns` counts the tokens
    of each turn. `bootstrap` is the value of the state in which a rollout was cut short.
    """
    undiscounted = settings.discount == settings.gae_lambda == 1
    if undiscounted and kl is None and values is None and not settings.gae_lambda_by_length:
        return scores, scores
    rewards = scores - np.append(scores[1:], 0)
    penalty = 0 if kl is None else settings.kl_ctl * kl
    values = np.zeros_like(scores) if values is None else values
    if settings.gae_timestep_unit == "token":
        return gae(rewards - penalty, values, bootstrap, turns, settings)
    advantages, returns = gae(rewards, values, bootstrap, turns, settings)
    return advantages - penalty, returns


def gae(
    rewards: Numbers,
    values: Numbers,
    bootstrap: float,
    turns: Sequence[int],
    settings: AdvantageSettings,
) -> tuple[Numbers, Numbers]:
    """Advantages and returns for each token. A value is that of the state before its token."""
    by_turn = settings.gae_timestep_unit == "turn"
    steps = np.asarray(turns, np.intp) if by_turn else np.ones(len(rewards), np.intp)
    starts = steps.cumsum() - steps
    before = values[starts]
    after = np.append(before[1:], bootstrap)
    errors = np.add.reduceat(rewards, starts) + settings.discount * after - before
    decay = settings.discount * lambda_for(len(steps), settings)
    backwards = accumulate(errors[::-1].tolist(), lambda later, error: error + decay * later)
    advantages = np.fromiter(backwards, np.float64)[::-1]
    return np.repeat(advantages, steps), np.repeat(advantages + before, steps)


def lambda_for(steps: int, settings: AdvantageSettings) -> float:
    if (parameter := settings.gae_lambda_parameter) is None:
        return settings.gae_lambda
    if settings.gae_lambda_by_length == "vapo":
        return max(0, 1 - 1 / (parameter * steps))
    return float(parameter ** (1 / (steps - 1))) if steps > 1 else 1.0
