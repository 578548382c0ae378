"""Guessing the proximal log-probs, which saves a step with several minibatches a forward pass."""

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.arrays import Array, library_of, to_device


def approximate_prox(
    method: str, current: Array, behaviour: Array, versions: NDArray[np.int64], version: int
) -> Array:
    """Between the weights that sampled each token and those in training, by the versions' count."""
    if method == "rollout":
        return behaviour
    lag = version - versions
    share: Array = np.where((versions >= 0) & (lag > 0), (lag - 1) / np.maximum(lag, 1), 0)
    if (xp := library_of(current)) is not np:
        share = to_device(share, current.device)
    with np.errstate(over="ignore", invalid="ignore"):  # the masks set such tokens aside
        if method == "loglinear":
            return behaviour + share * (current - behaviour)
        return xp.log((1 - share) * xp.exp(behaviour) + share * xp.exp(current) + 1e-10)
