"""Guessing the proximal log-probs, which saves a step with several minibatches a forward pass."""

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]


def approximate_prox(
    method: str, current: Numbers, behaviour: Numbers, versions: NDArray[np.int64], version: int
) -> Numbers:
    """Between the weights that sampled each token and those in training, by the versions' count."""
    if method == "rollout":
        return behaviour
    lag = version - versions
    share = np.where((versions >= 0) & (lag > 0), (lag - 1) / np.maximum(lag, 1), 0)
    with np.errstate(over="ignore", invalid="ignore"):  # the masks set such tokens aside
        if method == "loglinear":
            return np.asarray(behaviour + share * (current - behaviour))
        return np.asarray(np.log((1 - share) * np.exp(behaviour) + share * np.exp(current) + 1e-10))
