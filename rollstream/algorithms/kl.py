"""Estimates of KL(policy, reference) from the log-probs of tokens that the policy sampled."""

import math
from typing import Any, TypeVar

from rollstream.schemas.recipe.algorithm import KlEstimator

LIMIT = 10.0

Array = TypeVar("Array", bound=Any)


def kl_estimate(logprobs: Array, reference: Array, estimator: KlEstimator) -> Array:
    """For NumPy arrays and torch tensors alike, within ±LIMIT."""
    # Far beyond the limit, and short of an overflow that would make the gradient NaN.
    gap = (logprobs - reference).clip(-2 * LIMIT, 2 * LIMIT)
    estimate: Array = unlimited_kl(gap, estimator).clip(-LIMIT, LIMIT)
    return estimate


def unlimited_kl(gap: Any, estimator: KlEstimator) -> Any:
    if estimator == "k1":
        return gap
    return gap**2 / 2 if estimator == "k2" else math.e**-gap - 1 + gap
