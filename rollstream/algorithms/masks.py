"""Rejection sampling: which off-policy tokens to train on, and with what importance weight.

Arrays are flat over sampled tokens. The gap is the proximal log-prob less the behaviour one.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollstream.schemas.recipe_algorithm import RejectionSampling

WEIGHT_CEILING = 1e8
"""Bounds the weights that no setting bounds, so that squared gradients still fit in float32."""

_LEAST_PROBABILITY = 1e-8

Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Verdict:
    keep: NDArray[np.bool_]
    weight: Numbers
    """The importance weight of each kept token, and 0 for the others."""
    clamped: int
    """Kept tokens whose weight was changed by a bound."""
    non_finite: int
    """Tokens dropped because one of their log-probs is NaN or infinite."""

    @property
    def filtered(self) -> int:
        """Tokens that were dropped, for any reason, or clamped."""
        return int(np.count_nonzero(~self.keep)) + self.clamped


def reject(
    prox_logprobs: ArrayLike,
    behaviour_logprobs: ArrayLike,
    lengths: ArrayLike,
    settings: RejectionSampling | None,
    among: NDArray[np.bool_] | None = None,
) -> Verdict:
    """Judges the tokens of whole rollouts; `lengths` counts the sampled tokens of each.

    A token that is not `among` them is dropped, and has no part in its rollout's score.
    """
    prox = np.asarray(prox_logprobs, np.float64)
    behaviour = np.asarray(behaviour_logprobs, np.float64)
    counts = np.asarray(lengths, np.intp)
    rollout = np.repeat(np.arange(len(counts)), counts)
    finite = np.isfinite(prox) & np.isfinite(behaviour)
    judged = finite if among is None else finite & among
    chosen = slice(None) if judged.all() else judged  # a slice copies nothing

    # A score that overflows is infinite, and so fails its bound as it should.
    with np.errstate(over="ignore"):
        passed, ratio, bounded = _judge(prox[chosen], behaviour[chosen], rollout[chosen], settings)
    bounded = np.minimum(bounded, WEIGHT_CEILING)

    keep = np.zeros_like(finite)
    keep[chosen] = passed
    weight = np.zeros_like(prox)
    weight[chosen] = np.where(passed, bounded, 0)
    return Verdict(
        keep=keep,
        weight=weight,
        clamped=int(np.count_nonzero(passed & (bounded != ratio))),
        non_finite=int(np.count_nonzero(~finite)),
    )


def m2po_survivors(prox: Numbers, behaviour: Numbers, threshold: float) -> NDArray[np.bool_]:
    """Leaves out the largest squared gaps, until the others' mean is below the threshold."""
    with np.errstate(over="ignore", invalid="ignore"):
        squares = (prox - behaviour) ** 2
        smallest_first = np.argsort(-np.nan_to_num(squares, nan=np.inf), kind="stable")[::-1]
        means = squares[smallest_first].cumsum() / np.arange(1, len(squares) + 1)
    survivors = np.zeros(len(squares), np.bool_)
    survivors[smallest_first[: max(np.count_nonzero(means < threshold), 1)]] = True
    return survivors


def _judge(
    prox: Numbers, behaviour: Numbers, rollout: NDArray[np.intp], settings: RejectionSampling | None
) -> tuple[NDArray[np.bool_], Numbers, Numbers]:
    """Which tokens are kept, and their weights before and after the settings' bounds."""
    gap = prox - behaviour
    ratio = np.exp(gap)
    everything = np.ones(len(gap), np.bool_)
    if settings is None:
        return everything, ratio, ratio

    if settings.metric != "ratio":
        score = _divergence(settings.metric, prox, behaviour)
        if settings.level == "sequence":
            score = _over_rollout(settings.agg, score, rollout)
        return _within(score, settings), ratio, np.minimum(ratio, settings.max_weight)

    score = ratio
    if settings.level == "sequence":
        score = np.exp(_over_rollout(settings.agg, gap, rollout))
        ratio = np.exp(_over_rollout("mean", gap, rollout))
    passed = _within(score, settings)
    if settings.action == "mask":
        return passed, ratio, ratio
    return everything, ratio, np.where(passed, ratio, ratio.clip(settings.lower, settings.upper))


def _within(score: Numbers, settings: RejectionSampling) -> NDArray[np.bool_]:
    lower = -np.inf if settings.lower is None else settings.lower
    return (lower <= score) & (score <= settings.upper)


def _divergence(metric: str, prox: Numbers, behaviour: Numbers) -> Numbers:
    gap = prox - behaviour
    match metric:
        case "kl_k1":
            return gap
        case "kl_k2":
            return gap**2 / 2
        case "kl_k3":
            return np.expm1(-gap) + gap
        case _:
            # In float32 the upper limit would round to 1, and a certain token would score NaN.
            p, q = np.exp([prox, behaviour]).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
            return _larger_bernoulli_kl(p, q)


def _larger_bernoulli_kl(p: Numbers, q: Numbers) -> Numbers:
    """Of the two directions, which share their logarithms."""
    not_p, not_q = 1 - p, 1 - q
    hit, miss = np.log(p / q), np.log(not_p / not_q)
    divergence: Numbers = np.maximum(p * hit + not_p * miss, -(q * hit + not_q * miss))
    return divergence


def _over_rollout(agg: str, values: Numbers, rollout: NDArray[np.intp]) -> Numbers:
    """Replaces each token's value by the sum, mean or max over its rollout."""
    _, starts, counts = np.unique(rollout, return_index=True, return_counts=True)
    totals = (np.maximum if agg == "max" else np.add).reduceat(values, starts)
    return np.repeat(totals / counts if agg == "mean" else totals, counts)
