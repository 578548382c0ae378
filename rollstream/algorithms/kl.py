"""Estimates of KL(policy, reference) from the log-probs of tokens that the policy sampled."""

import math

from rollstream.algorithms.arrays import Array
from rollstream.schemas.recipe.algorithm import KlEstimator

LIMIT = 10.0


def kl_estimate(logprobs: Array, reference: Array, estimator: KlEstimator) -> Array:
    """Each token's estimate, within ±LIMIT."""
    # Far beyond the limit, and short of an overflow that would make the gradient NaN.
    gap = (logprobs - reference).clip(-2 * LIMIT, 2 * LIMIT)
    return unlimited_kl(gap, estimator).clip(-LIMIT, LIMIT)


def unlimited_kl(gap: Array, estimator: KlEstimator) -> Array:
    if estimator == "k1":
        return gap
    return gap**2 / 2 if estimator == "k2" else math.e**-gap - 1 + gap
