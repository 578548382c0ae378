"""Rejection sampling: which off-policy tokens to train on, and with what importance weight.

Arrays are flat over sampled tokens. The gap is the proximal log-prob less the behaviour one.
The masker gives NumPy arrays. The trainer gives tensors, and never waits for their values.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollstream.algorithms.arrays import (
    Array,
    Numbers,
    Total,
    count_true,
    library_of,
    over_rollouts,
)
from rollstream.schemas.recipe.algorithm import RejectionSampling

ICEPOP = RejectionSampling(metric="ratio", lower=0.5, upper=5)
KPOP = RejectionSampling(metric="binary_kl", upper=2)

WEIGHT_CEILING = 1e8
"""Bounds the weights that no setting bounds, so that squared gradients still fit in float32."""

_LEAST_PROBABILITY = 1e-8


@dataclass(frozen=True)
class MaskResult:
    keep: Array
    weight: Array
    """The importance weight of each kept token, and 0 for the others."""
    clamped: Array
    """Kept tokens whose weight was changed by a bound."""
    non_finite: Array
    """Tokens dropped because one of their log-probs is NaN or infinite."""

    @property
    def filtered(self) -> Array:
        """Tokens that were dropped, for any reason, or clamped."""
        return count_true(~self.keep) + self.clamped


def reject(
    prox_logprobs: Array,
    behaviour_logprobs: Array,
    lengths: ArrayLike,
    settings: RejectionSampling | None,
    among: Array | None = None,
) -> MaskResult:
    """Judges the tokens of whole rollouts; `lengths` counts the sampled tokens of each.

    A token that is not `among` them is dropped, and has no part in its rollout's score.
    """
    xp = library_of(prox_logprobs)
    prox = xp.asarray(prox_logprobs, dtype=xp.float64)
    behaviour = xp.asarray(behaviour_logprobs, dtype=xp.float64)
    finite = xp.isfinite(prox) & xp.isfinite(behaviour)
    judged = finite if among is None else finite & among

    # A score that overflows is infinite, and so fails its bound as it should.
    with np.errstate(over="ignore", invalid="ignore"):
        keep, ratio, bounded = _judge(prox, behaviour, judged, lengths, settings)
    bounded = bounded.clip(max=WEIGHT_CEILING)
    return MaskResult(
        keep=keep,
        weight=xp.where(keep, bounded, 0),
        clamped=count_true(keep & (bounded != ratio)),
        non_finite=count_true(~finite),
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


def m2po_survivors_of_share(
    prox: Numbers, behaviour: Numbers, threshold: float, total: Total, share: int, shares: int
) -> NDArray[np.bool_]:
    """One share's part of `m2po_survivors` over all shares' tokens, none of which is exchanged.

    The squares are ordered as their bits are, so eight histograms find the cut, a byte at a time.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        squares = np.nan_to_num(np.square(prox - behaviour, dtype=np.float64), nan=np.inf)
        survivors, undecided = np.zeros(len(squares), np.bool_), np.arange(len(squares))
        count = mass = 0.0
        for shift in range(56, -1, -8):
            digits = squares[undecided].view(np.int64) >> shift & 255
            own = [np.bincount(digits, weights, 256) for weights in (None, squares[undecided])]
            counts, sums = total(np.array(own, np.float64))
            means = (mass + sums.cumsum()) / np.maximum(count + counts.cumsum(), 1)
            cut = next(iter(np.flatnonzero((counts > 0) & (means >= threshold))), 256)
            survivors[undecided[digits < cut]] = True
            if cut == 256:
                return survivors
            undecided = undecided[digits == cut]
            count, mass = count + counts[:cut].sum(), mass + sums[:cut].sum()

        # Those that are left are equal. Of them the last ones survive, as many as fit.
        taken = np.arange(1, counts[cut] + 1)
        means = (mass + sums[cut] / counts[cut] * taken) / (count + taken)
    fitting = max(np.count_nonzero(means < threshold), int(not count))
    later = total(len(undecided) * (np.arange(shares) == share))[share + 1 :].sum()
    survivors[undecided[::-1][: max(fitting - later, 0)]] = True
    return survivors


def _judge(
    prox: Array,
    behaviour: Array,
    judged: Array,
    lengths: ArrayLike,
    settings: RejectionSampling | None,
) -> tuple[Array, Array, Array]:
    """Which tokens are kept, and their weights before and after the settings' bounds."""
    xp, gap = library_of(prox), prox - behaviour
    ratio = xp.exp(gap)
    if settings is None:
        return judged, ratio, ratio

    if settings.metric != "ratio":
        score = _divergence(settings.metric, prox, behaviour)
        if settings.level == "sequence":
            score = over_rollouts(settings.agg, score, judged, lengths)
        return judged & _within(score, settings), ratio, ratio.clip(max=settings.max_weight)

    score = ratio
    if settings.level == "sequence":
        score = xp.exp(over_rollouts(settings.agg, gap, judged, lengths))
        ratio = xp.exp(over_rollouts("mean", gap, judged, lengths))
    passed = _within(score, settings)
    if settings.action == "mask":
        return judged & passed, ratio, ratio
    return judged, ratio, xp.where(passed, ratio, ratio.clip(settings.lower, settings.upper))


def _within(score: Array, settings: RejectionSampling) -> Array:
    lower = -np.inf if settings.lower is None else settings.lower
    return (lower <= score) & (score <= settings.upper)


def _divergence(metric: str, prox: Array, behaviour: Array) -> Array:
    xp, gap = library_of(prox), prox - behaviour
    match metric:
        case "kl_k1":
            return gap
        case "kl_k2":
            return gap**2 / 2
        case "kl_k3":
            return xp.expm1(-gap) + gap
        case _:
            # In float32 the upper limit would round to 1, and a certain token would score NaN.
            limits = _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY
            return _larger_bernoulli_kl(xp.exp(prox).clip(*limits), xp.exp(behaviour).clip(*limits))


def _larger_bernoulli_kl(p: Array, q: Array) -> Array:
    """The larger of KL(p, q) and KL(q, p), which share their logarithms."""
    xp, not_p, not_q = library_of(p), 1 - p, 1 - q
    hit, miss = xp.log(p / q), xp.log(not_p / not_q)
    return xp.maximum(p * hit + not_p * miss, -(q * hit + not_q * miss))
